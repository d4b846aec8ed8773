"""Keep the fixes that pass a second check, and word each finding in the fork's own spelling."""

import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from dsbatch.job_files.findings import GPUS, Finding, Offer, Setting
from dsbatch.job_files.megatron.advice import ADVICE_RULES
from dsbatch.job_files.megatron.arguments import EP, GLOBAL, LAYERS, MICRO, PP, TP, Arguments
from dsbatch.job_files.megatron.rules import LAYOUT_RULES, MODEL_RULES, applied
from dsbatch.job_files.megatron.rules.batches import global_batch_of
from dsbatch.job_files.offers import Judge, described, with_working_offers
from dsbatch.job_files.syntax.values import UnknownError

_MOST_NAMED = 4


def findings_of(arguments: Arguments) -> list[Finding]:
    """What every rule finds. An offer's keys are `GPUS`, and flags as the script would spell them."""
    rules = (*LAYOUT_RULES, *arguments.fork.rules, *MODEL_RULES, *ADVICE_RULES)

    @cache
    def judge(offer: Offer) -> list[Finding]:
        return applied(rules, arguments.changed(dict(offer)))

    return [respelled(_verified(each, judge, arguments), arguments) for each in judge(())]


def _verified(finding: Finding, judge: Judge, arguments: Arguments) -> Finding:
    if not finding.offers:
        return finding
    offers = _working(finding, judge, arguments)
    if finding.level != "error":
        fix = finding.fix if offers == finding.offers else _described(offers, arguments)
        return replace(finding, fix=fix, offers=offers)
    resized = [arguments.changed(dict(offer)) for offer in offers if dict(offer).keys() <= {MICRO, GLOBAL}]
    pairs = {(each.number(MICRO), global_batch_of(each)) for each in resized if finding.nearest}
    nearest = tuple(sizes for sizes in finding.nearest if (sizes.micro_batch, sizes.global_batch) in pairs)
    fix = _described(offers, arguments) or f"{finding.fix} Other sizes must change with it."
    return replace(finding, fix=fix, nearest=nearest, offers=offers)


def _working(finding: Finding, judge: Judge, arguments: Arguments) -> tuple[Offer, ...]:
    """The offers that stay on the same GPUs come first. They are searched apart, so that others hide none."""

    def among(changes_gpus: bool) -> tuple[Offer, ...]:
        proposed = tuple(offer for offer in finding.offers if (GPUS in dict(offer)) == changes_gpus)
        safe = tuple(offer for offer in proposed if not _is_risky(offer, arguments))
        tried = (replace(finding, fix="", offers=offers) for offers in dict.fromkeys((safe, proposed)))
        return next(filter(None, (with_working_offers(each, judge).offers for each in tried)), ())

    return (*among(changes_gpus=False)[:_MOST_NAMED], *among(changes_gpus=True))


def _is_risky(offer: Offer, arguments: Arguments) -> bool:
    """True if it more than doubles a rank's part of the model, or may not divide a model that is unknown."""
    with suppress(UnknownError):
        sizes = [(arguments.number(flag, 1), int(value)) for flag, value in offer if flag in (TP, PP, EP)]
        return any(2 * new < old or (old % new and arguments.is_from_model(LAYERS)) for old, new in sizes)
    return True


def _described(offers: Iterable[Offer], arguments: Arguments) -> str:
    text = described(offers, lambda flag, values: _phrase(flag, values, arguments))
    return re.sub(r"([Aa]dd --\S+ \w+ and) add", r"\1", text)


def _phrase(flag: str, values: Sequence[Setting], arguments: Arguments) -> str:
    if values[0] is False:
        return f"drop --{flag}"
    if values[0] is True:
        word = arguments.fork.written(flag, True, {})
        return f"add --{flag}" if word is True else f"set --{flag} to {word}"
    shown = " or ".join(shlex.quote(str(value)) for value in sorted(values))
    return f"set --{flag} to {shown}" if flag in arguments.values else f"add --{flag} {shown}"


def respelled(finding: Finding, arguments: Arguments) -> Finding:
    fork = arguments.fork
    cause, fix = (
        re.sub(r"(?<![\w-])--([a-z][a-z0-9-]*)", lambda match: fork.spelled(match[1]), text)
        for text in (finding.cause, finding.fix)
    )
    offers = tuple(
        tuple((flag if flag == GPUS else fork.spelled(flag), value) for flag, value in offer)
        for offer in finding.offers
    )
    return replace(finding, cause=cause, fix=fix, offers=offers)
