"""The flags of a launch, from the words that bash would pass."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.text import GAP, Gap, Mark, Text, either, joined

_MAX_NAME_CHARS = 200
_FLAG = rf"--([A-Za-z][\w.-]{{0,{_MAX_NAME_CHARS}}})"
_SWITCH = re.compile(
    r"(no|use|disable|enable|overlap|untie|override|deepspeed-act).*|.*-(parallel|activations|tensorboard)"
    r"|[fb][pf]16|swiglu|deepspeed|finetune|mock-data|group-query-attention|do-(train|eval)"
)
_BEGINNING = re.compile(r"\.py$|^(sft|pt|rlhf|train)$|[-_](size|layers|length)\b")
"""A word after which the flags are the program's, and no longer a launcher's."""
_FOR_FLAGS = re.compile(r"arg|opt|param|flag|extra|@", re.IGNORECASE)


@dataclass(frozen=True)
class Flag:
    name: Text
    """The flag's name as it is written, with its dashes."""
    words: list[Text] = field(default_factory=list)
    doubt: Mark | None = None
    """Set if it is unknown whether the flag is passed at all. The mark holds the reason."""

    @property
    def value(self) -> Text:
        return joined(self.words[:1])

    @property
    def gap(self) -> Mark | None:
        return self.doubt or next(iter(self.value.gaps), None)

    @property
    def mark(self) -> Mark:
        """The position where the flag's value is defined."""
        return self.gap or (self.value or self.name).marks[0]


@dataclass(frozen=True)
class Flags:
    given: dict[str, Flag]
    unknown_words: list[Mark]
    """Unknown words that may hold more flags."""


def flags_of(launches: Sequence[Sequence[Text]], budget: WorkBudget) -> Flags:
    """The flags of all launches, merged. A flag that differs between them is unknown."""
    return reduce(partial(_merged, budget=budget), (_read(words, budget) for words in launches))


def _read(words: Sequence[Text], budget: WorkBudget) -> Flags:
    given: dict[str, Flag] = {}
    unknown_words, name, has_begun = [], "", False
    for word in words:
        match = re.match(rf"{_FLAG}(=|$)", word.chars)
        gap, gaps = word.marks[0].gap if word else None, word.gaps
        budget.spend(sum(4 * len(mark.gap.options) for mark in gaps if mark.gap))
        if match:
            name = match[1].replace("_", "-")
            given[name] = Flag(word[: match.end(1)], [word[match.end() :]] if match[2] else [])
        elif gap and len(word) == 1 and has_begun and _may_hold_flags(gap, name, given.get(name)):
            unknown_words += [word.marks[0]] if gap.kind != "either" else []
            name = ""
        elif word.chars.startswith("--"):
            name = ""
            given |= {maybe: Flag(word, doubt=gaps[0]) for maybe in _completions(word)}
            unknown_words += [mark for mark in gaps[:1] if mark.gap and mark.gap.kind != "either"]
        elif name:
            given[name].words.append(word)
        has_begun |= bool(_BEGINNING.search(word.chars))
        for mark in gaps:
            for maybe in re.findall(
                rf"(?<![\w-]){_FLAG}(?![\w{GAP}-])", mark.gap.options if mark.gap else ""
            ):
                known = given.get(maybe := maybe.replace("_", "-"))
                if not known or known.words or maybe == name:  # A boolean flag that is set stays set.
                    given[maybe] = Flag(word, doubt=mark)
    return Flags(given, unknown_words)


def _completions(word: Text) -> list[str]:
    """The flags that a word such as `--$PRECISION` may be."""
    gap = word.gaps[0].gap if word.gaps else None
    start = word.chars[: 2 * _MAX_NAME_CHARS]
    names = (start.replace(GAP, option, 1) for option in (gap.options.split() if gap else ()))
    return [match[1].replace("_", "-") for name in names if (match := re.match(_FLAG, name))]


def _may_hold_flags(gap: Gap, name: str, last: Flag | None) -> bool:
    """True if an unknown word may expand to more flags, rather than to the value of the flag before it."""
    if gap.why.endswith("the output of `seq`"):
        return False
    if last is None or _SWITCH.fullmatch(name):
        return True
    if gap.name.upper().endswith("_ARGS") and not name.endswith("args"):
        return True
    is_list = name.endswith(("path", "paths", "rampup-batch-size"))
    return bool(last.words) and (not is_list or bool(_FOR_FLAGS.search(gap.name)))


def _merged(first: Flags, second: Flags, budget: WorkBudget) -> Flags:
    given = {}
    for name, flag in (second.given | first.given).items():
        budget.spend(30)
        budget.spend_on(flag.words, each=10)
        other = second.given.get(name) if name in first.given else None
        if other and [word.key for word in flag.words] == [word.key for word in other.words]:
            words = [
                either(a, b, budget.mark, budget.spend) for a, b in zip(flag.words, other.words, strict=True)
            ]
            given[name] = Flag(flag.name, words, flag.doubt or other.doubt)
        else:
            gap = Gap("either", "it differs between the script's launches")
            given[name] = Flag(flag.name, doubt=flag.gap or flag.mark._replace(gap=gap))
    return Flags(given, first.unknown_words + second.unknown_words)
