"""Rules on how the layers are split over pipeline stages and virtual stages."""

from collections.abc import Iterator
from contextlib import suppress

from dsbatch.job_files.findings import Finding, error
from dsbatch.job_files.megatron.arguments import (
    END_LAYERS,
    GLOBAL,
    LAYERS,
    LAYERS_PER_VIRTUAL,
    LAYOUT,
    MICRO,
    MICRO_BATCH_GROUP,
    MTP_LAYERS,
    PP,
    VIRTUAL_STAGES,
    Arguments,
)
from dsbatch.job_files.megatron.pipeline_layout import LayoutError, parse_layout
from dsbatch.job_files.megatron.rules.batches import sizes_of
from dsbatch.job_files.megatron.rules.partitions import even_layouts, uneven_ends
from dsbatch.job_files.megatron.rules.proposals import dividing, dropping, multiples, to_divisors
from dsbatch.job_files.offers import setting
from dsbatch.job_files.syntax.values import UnknownError
from dsbatch.units import counted

_NO_OVERLAP = "no-overlap-p2p-communication"


def _stages(arguments: Arguments) -> Iterator[Finding]:
    pp = arguments.pp
    if arguments.is_deepspeed:
        if arguments.has(flag := "no-pipeline-parallel") and pp > 1:
            cause = f"--{flag} rules out {pp} stages."
            yield error(PP, cause, setting(PP, 1), fix="Drop it, or use one stage.")
        elif not arguments.has_deepspeeds_pipeline and pp > (
            own := arguments.has("standalone-embedding-stage")
        ):
            yield from dividing(PP, pp - own, arguments.needed(LAYERS), "the layers")
    elif arguments.has(LAYOUT) or arguments.segments > 1:
        if arguments.segments % pp:
            what = "the stages in the layout or pattern"
            yield from dividing(PP, pp, arguments.segments, what, even_layouts(arguments))
    elif any(map(arguments.has, END_LAYERS)):
        yield from _uneven_stages(arguments)
    elif not arguments.segments:
        layers = arguments.layers_to_partition
        what = "the layers" if layers == arguments.number(LAYERS) else "the layers with the embedding or loss"
        if layers % pp:
            yield from dividing(PP, pp, layers, what, uneven_ends(arguments))
            return
        for flag in (LAYERS_PER_VIRTUAL, VIRTUAL_STAGES):
            yield from dividing(flag, arguments.number(flag, 1), layers // pp, "a stage's layers")


def _uneven_stages(arguments: Arguments) -> Iterator[Finding]:
    ends = [size for size in map(arguments.number, END_LAYERS) if size]
    stages, virtual = arguments.pp - len(ends), arguments.number(VIRTUAL_STAGES, 1)
    sizes = set(ends)
    with suppress(UnknownError):  # Without the layer count, the end stages can still be checked.
        layers = arguments.needed(LAYERS) - sum(ends)
        if layers < 0 or stages < 0 or bool(layers) != bool(stages) or (stages and layers % stages):
            cause = (
                f"The first and last stages leave {counted(layers, 'layer')} "
                f"for {counted(stages, 'other stage')}."
            )
            fix = "Change their layer counts so that the remaining layers divide evenly."
            yield error(
                PP, cause, dropping(*filter(arguments.has, END_LAYERS)), uneven_ends(arguments), fix=fix
            )
            return
        sizes |= {layers // stages} if stages else set()
    for size in sorted(size for size in sizes if size % virtual)[:1]:
        yield from dividing(VIRTUAL_STAGES, virtual, size, "a stage's layers", uneven_ends(arguments))


def end_stages_need_a_pipeline(arguments: Arguments) -> Iterator[Finding]:
    """A rule of some forks. Megatron-LM accepts one stage that is given all of the layers."""
    if arguments.pp == 1 and (given := [*filter(arguments.has, END_LAYERS)]):
        cause = f"--{given[0]} needs more than one pipeline stage."
        yield error(given[0], cause, dropping(*given), fix="Drop it.")


def _interleaving(arguments: Arguments) -> Iterator[Finding]:
    flag = next(
        (each for each in (LAYERS_PER_VIRTUAL, VIRTUAL_STAGES, LAYOUT) if each in arguments.values), PP
    )
    if arguments.is_deepspeed:
        if not arguments.has(LAYERS_PER_VIRTUAL):
            return
        yield from dividing(flag, arguments.number(flag), arguments.needed(LAYERS), "the layers")
    elif arguments.virtual_stages == 1:
        return
    min_stages = 3 if arguments.is_deepspeed or arguments.has(_NO_OVERLAP) else 2
    if arguments.pp < min_stages:
        cause = f"Virtual stages need a pipeline of {min_stages} stages or more."
        offers = () if flag == PP else dropping(flag)
        yield error(flag, cause, offers, setting(PP, 2, 4), fix="Use more stages, or no virtual ones.")
    elif not arguments.has_deepspeeds_pipeline:
        yield from _micro_batch_groups(arguments)


def _micro_batch_groups(arguments: Arguments) -> Iterator[Finding]:
    pp, sizes = arguments.pp, sizes_of(arguments)
    count, group = sizes.accumulation, arguments.number(MICRO_BATCH_GROUP, pp)
    if not pp <= group <= count or (0 < count % group < pp and not arguments.fork.packs_by_tokens(arguments)):
        cause = (
            f"With virtual stages on {pp} ranks, "
            f"{counted(count, 'micro-batch')} per step cannot be scheduled in groups of {group}."
        )
        unit = sizes.micro_batch * sizes.data_parallel * max(group, pp)
        yield error(
            GLOBAL,
            cause,
            dropping(MICRO_BATCH_GROUP) if group != pp else (),
            () if sizes.per_rank % group else to_divisors(MICRO, sizes.micro_batch, sizes.per_rank // group),
            setting(GLOBAL, *multiples(unit, sizes.global_batch)),
            fix=f"Choose sizes that give a multiple of {max(group, pp)}.",
        )


def _features_of_virtual_stages(arguments: Arguments) -> Iterator[Finding]:
    flags = ["overlap-param-gather-with-optimizer-step"]
    flags += ["overlap-moe-expert-parallel-comm"] * (arguments.pp > 1)
    for flag in filter(arguments.has, flags):
        if arguments.virtual_stages == 1:
            cause = f"--{flag} needs virtual pipeline stages."
            yield error(flag, cause, setting(VIRTUAL_STAGES, 2), dropping(flag), fix="Add them, or drop it.")


def _layers_in_bf16(arguments: Arguments) -> Iterator[Finding]:
    if arguments.has("first-last-layers-bf16") and arguments.has("fp8-format"):
        most = arguments.needed(LAYERS) // arguments.pp
        for flag in ("num-layers-at-start-in-bf16", "num-layers-at-end-in-bf16"):
            if (count := arguments.number(flag, 1)) > most:
                cause = f"--{flag} {count} is more than a stage's layers, {most}."
                yield error(flag, cause, setting(flag, most), fix="Lower it.")


def _mtp_placement(arguments: Arguments) -> Iterator[Finding]:
    with suppress(LayoutError):  # `_layout` reports it.
        ranks = parse_layout(arguments.layout).by_rank(arguments.pp) if arguments.has(LAYOUT) else []
        is_early = any(segment.mtp for segments in ranks for segment in segments[:-1])
        if is_early or sum(bool(segments[-1].mtp) for segments in ranks) > 1:
            cause = "The layout's MTP layers are not all in the last virtual stage of one rank."
            yield error(
                LAYOUT, cause, even_layouts(arguments), fix="Put them together, just before the loss."
            )


def _layout(arguments: Arguments) -> Iterator[Finding]:
    if not arguments.has(LAYOUT):
        return
    try:
        layout = parse_layout(arguments.layout)
    except LayoutError as failure:
        yield error(LAYOUT, str(failure), even_layouts(arguments), fix="Write it like Et*3|t*4|t*3L.")
        return
    order, total = layout.symbols.replace("|", ""), layout.total
    if (order[:1], order[-1:], total.embedding, total.loss) != ("E", "L", 1, 1) or "mt" in order:
        cause = "The layout must have one E first, then its t layers, then any m layers, and one L last."
        yield error(LAYOUT, cause, even_layouts(arguments), fix="Put them in that order.")
    elif total.mtp != arguments.mtp_layers:
        cause = (
            f"The layout has {counted(total.mtp, 'MTP layer')}, but --{MTP_LAYERS} is {arguments.mtp_layers}."
        )
        offers = even_layouts(arguments), setting(MTP_LAYERS, total.mtp or False)
        yield error(LAYOUT, cause, *offers, fix="Make them agree.")
    elif total.decoder != (layers := arguments.needed(LAYERS)):
        cause = f"The layout has {counted(total.decoder, 'decoder layer')}, but --{LAYERS} is {layers}."
        offers = even_layouts(arguments), setting(LAYERS, total.decoder) if total.decoder else ()
        yield error(LAYOUT, cause, *offers, fix="Make them agree.")


LAYOUT_RULES = (_stages, _interleaving, _features_of_virtual_stages, _layers_in_bf16, _mtp_placement)
MODEL_RULES = (_layout,)
