"""Check a config's three batch sizes against one another, the world size and the Trainer's flags."""

import math
from collections.abc import Iterator
from typing import Any

from dsbatch.batch import MAX_SIZE, SizeError, Sizes, data_parallel, divisors, solve
from dsbatch.job_files.deepspeed.norm_group import GROUP_KEY
from dsbatch.job_files.deepspeed.trainer import TrainerFlags, flag_findings
from dsbatch.job_files.findings import GPUS, Finding, Offer
from dsbatch.job_files.layout import PARALLEL_KEYS, Layout, count, stated_parallel_sizes
from dsbatch.job_files.offers import deleting, gpu_counts, nearest_first, resizing, setting
from dsbatch.job_files.sizes import (
    ACCUMULATION_KEY,
    GLOBAL_KEY,
    check_has_a_size,
    first_size_key,
    is_left_to_auto,
    stated_sizes,
)
from dsbatch.job_files.syntax.document import KeyPath, dotted, lookup
from dsbatch.units import counted

STAGES_KEY = ("dsbatch", "stages")
CUTS_KEY = ("dsbatch", "cuts")
_MAX_BUBBLE = 1 / 3
_GOOD_BUBBLE = 1 / 5


def judged_sizes(
    config: dict[str, Any], layout: Layout, flags: TrainerFlags | None
) -> tuple[Sizes | None, list[Finding]]:
    """The sizes that DeepSpeed would run with, if they can be determined, and what is wrong with them."""
    try:
        sizes = _sizes(config, layout, flags)
    except SizeError as error:
        if layout.gpus and layout.gpus % math.prod(layout.splits(config).values()):
            return None, [_world_size_finding(config, layout, layout.gpus, error)]
        return None, [_equation_finding(config, layout, error)]
    if sizes is None:
        return None, []
    return sizes, [
        *(flag_findings(config, flags, sizes.data_parallel) if flags else ()),
        *bubble_findings(config, sizes, layout.splits(config)["pp"], flags),
        *_group_findings(config, sizes, flags),
    ]


def parallel_size_offers(config: dict[str, Any], name: str, sizes: list[int]) -> tuple[Offer, ...]:
    """For each size, the offer that writes it to every key that gives the parallel size `name`."""
    paths = list(stated_parallel_sizes(config, name))
    has_cuts = STAGES_KEY in paths and lookup(config, *CUTS_KEY) is not None
    cuts: Offer = ((dotted(CUTS_KEY), False),) * has_cuts
    return tuple((*((dotted(path), size) for path in paths), *cuts) for size in sizes if paths)


def _sizes(config: dict[str, Any], layout: Layout, flags: TrainerFlags | None) -> Sizes | None:
    stated = stated_sizes(config)
    if layout.gpus is None:
        if not flags:
            check_has_a_size(config)
        if "global_batch" in stated:
            _check_on_any_gpus(stated)
        return None
    parallel = layout.resolved(config)
    ranks = data_parallel(**parallel)
    if flags:
        return Sizes(flags.micro_batch, flags.accumulation, ranks)
    check_has_a_size(config)
    sizes = solve(**parallel, **stated) if stated else None
    return None if is_left_to_auto(config, stated) else sizes


def _check_on_any_gpus(stated: dict[str, int]) -> None:
    per_rank = stated.get("micro_batch", 1) * stated.get("accumulation", 1)
    if stated["global_batch"] % per_rank:
        raise SizeError(
            f"Global batch {stated['global_batch']} is not a multiple of the per-rank batch, {per_rank}, "
            "so no number of GPUs can work.",
            "Give --gpus to see the nearest valid sizes.",
        )


def _world_size_finding(config: dict[str, Any], layout: Layout, gpus: int, error: SizeError) -> Finding:
    splits = layout.splits(config)
    offers = gpu_counts(gpus, math.prod(splits.values()))
    paths: list[KeyPath] = []
    for name in PARALLEL_KEYS:
        paths += (path for path, size in stated_parallel_sizes(config, name).items() if size > 1)
        offers += parallel_size_offers(config, name, nearest_first(divisors(gpus), splits[name]))
    cause = f"{error.cause} The file sets it in {dotted(paths[0])}." if paths else error.cause
    fix = "" if offers else "Lower the parallel sizes."
    return Finding("error", paths[0] if paths else first_size_key(config), cause, fix, offers=offers)


def _equation_finding(config: dict[str, Any], layout: Layout, error: SizeError) -> Finding:
    fix, offers = error.fix, tuple(resizing(config, sizes) for sizes in error.nearest)
    if layout.gpus and error.nearest:
        offers += setting((GPUS,), *_fitting_gpus(config, layout.gpus, error))
    if layout.gpus == 1 and error.fitting_gpus:
        fix += f" If you launched {error.fitting_gpus} but the world size is 1, the launcher is at fault."
    if any(int(value) > MAX_SIZE for offer in offers for _, value in offer):
        fix, offers = f"Give smaller sizes: none may be above {MAX_SIZE:,}.", ()
    return Finding("error", first_size_key(config), error.cause, fix, error.nearest * bool(offers), offers)


def _fitting_gpus(config: dict[str, Any], gpus: int, error: SizeError) -> list[int]:
    """The world sizes that `error` names: the nearest on each side that the file's sizes are valid on."""
    if error.fitting_gpus:
        return [error.fitting_gpus]
    stated, ranks = stated_sizes(config), error.nearest[0].data_parallel
    total = stated["global_batch"]
    most, rest = divmod(total, stated.get("micro_batch", 1) * stated.get("accumulation", 1))
    counts = [] if rest or total % ranks == 0 else [size * gpus // ranks for size in divisors(most)]
    return [size for size in counts if size < gpus][-1:] + [size for size in counts if size > gpus][:1]


def _group_findings(config: dict[str, Any], sizes: Sizes, flags: TrainerFlags | None) -> Iterator[Finding]:
    group = count(lookup(config, *GROUP_KEY))
    if group and sizes.micro_batch % group:
        cause = f"Micro-batch {sizes.micro_batch} is not a multiple of dsbatch.batch_norm_group, {group}."
        multiples = (size for size in divisors(_searched(sizes)) if size % group == 0)
        nearest = nearest_first(multiples, sizes.micro_batch)[:1]
        offers = tuple(_resplit(config, sizes, size, flags) for size in nearest)
        groups = nearest_first((size for size in divisors(sizes.micro_batch) if size > 1), group)
        offers += setting(GROUP_KEY, *groups) or deleting(GROUP_KEY)
        yield Finding("error", GROUP_KEY, cause, "", offers=offers)


def bubble_findings(
    config: dict[str, Any], sizes: Sizes, stages: int, flags: TrainerFlags | None = None
) -> Iterator[Finding]:
    """Warn of a large pipeline bubble: filling and draining take as long as `stages - 1` micro-batches."""
    bubble = _bubble(stages, sizes.accumulation)
    if bubble <= _MAX_BUBBLE:
        return
    state = "take turns" if sizes.accumulation == 1 else "wait for each other"
    cause = (
        f"With {counted(sizes.accumulation, 'micro-batch')} per step, the {stages} stages {state}: "
        f"the pipeline bubble is {bubble:.0%} of the step time."
    )
    path = (ACCUMULATION_KEY,) if ACCUMULATION_KEY in config else first_size_key(config)
    group = count(lookup(config, *GROUP_KEY)) or 1
    better = [
        steps
        for steps in divisors(_searched(sizes))
        if sizes.per_rank % (steps * group) == 0 and _bubble(stages, steps) <= _MAX_BUBBLE
    ]
    if not better:
        fix = "The per-rank batch has too few micro-batches: use fewer stages, or a larger global batch."
        yield Finding("warning", path, cause, fix)
        return
    steps = next((steps for steps in better if _bubble(stages, steps) <= _GOOD_BUBBLE), better[-1])
    micro_batch = sizes.per_rank // steps
    fix = f"Micro-batch {micro_batch} with accumulation {steps} reduces it to {_bubble(stages, steps):.0%}."
    yield Finding("warning", path, cause, fix, offers=(_resplit(config, sizes, micro_batch, flags),))


def _bubble(stages: int, accumulation: int) -> float:
    return (stages - 1) / (accumulation + stages - 1)


def _searched(sizes: Sizes) -> int:
    """The per-rank batch, or a factor of it if its divisors would take too long to list."""
    return sizes.per_rank if sizes.per_rank <= MAX_SIZE else sizes.micro_batch


def _resplit(config: dict[str, Any], sizes: Sizes, micro_batch: int, flags: TrainerFlags | None) -> Offer:
    """The offer that changes the micro-batch and keeps the global batch."""
    new = Sizes(micro_batch, sizes.per_rank // micro_batch, sizes.data_parallel)
    in_file = tuple((key, size) for key, size in resizing(config, new) if key != GLOBAL_KEY)
    return in_file + (TrainerFlags(new.micro_batch, new.accumulation).as_offer() if flags else ())
