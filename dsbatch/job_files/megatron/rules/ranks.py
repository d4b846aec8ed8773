"""Rules on the process groups, and on features that need or rule out a kind of parallelism."""

import math
from collections.abc import Iterator

from dsbatch.batch import SizeError, data_parallel
from dsbatch.job_files.findings import GPUS, Finding, error
from dsbatch.job_files.megatron.arguments import CP, EP, EXPERT_TP, PP, SEQUENCE_PARALLEL, TP, Arguments
from dsbatch.job_files.megatron.rules.proposals import Offers, dividing, dropping, multiples, to_divisors
from dsbatch.job_files.offers import setting
from dsbatch.job_files.syntax.values import size_of

_NAMES = {TP: "tensor", PP: "pipeline", EP: "expert"}
_NEEDS = (
    ("distribute-saved-activations", TP),
    ("defer-embedding-wgrad-compute", PP),
    ("overlap-moe-expert-parallel-comm", EP),
)
_RULES_OUT = (
    ("use-torch-fsdp2", PP),
    ("use-torch-fsdp2", EP),
    ("hybrid-context-parallel", PP),
    ("cpu-offloading-num-layers", PP),
)


def _refitted(gpus: int, factors: dict[str, int]) -> Offers:
    """Proposals under which the product of these sizes divides the world size."""
    product = math.prod(factors.values())
    offers = setting(GPUS, *multiples(product, gpus)[:2])
    for flag, size in factors.items():
        if size > 1 and not gpus % (others := product // size):
            offers += to_divisors(flag, size, gpus // others)[:3]
    return offers + setting(GPUS, *multiples(product, gpus)[2:])


def _world_size(arguments: Arguments) -> Iterator[Finding]:
    for flag, size in ((TP, arguments.tp), (PP, arguments.pp)):
        if size < arguments.number(flag, 1):
            cause = (
                f"Megatron-DeepSpeed will silently lower --{flag} from {arguments.number(flag)} to {size}."
            )
            yield Finding("warning", (flag,), cause, f"Write {size}, or use more GPUs.")
    try:
        data_parallel(**arguments.parallel)
    except SizeError as failure:
        factors = {TP: arguments.tp, PP: arguments.pp, arguments.cp_flag: arguments.cp}
        flag = next((flag for flag, size in factors.items() if size > 1), TP)
        offers = _refitted(arguments.number(GPUS), factors)
        yield error(flag, failure.cause, offers, fix="Change the number of GPUs, or the parallel sizes.")


def _expert_replica(arguments: Arguments) -> dict[str, int]:
    return {EP: arguments.number(EP, 1), EXPERT_TP: arguments.expert_tp, PP: arguments.pp}


def _expert_ranks(arguments: Arguments) -> Iterator[Finding]:
    if arguments.is_deepspeed:
        return
    data_parallel(**arguments.parallel)
    factors, gpus = _expert_replica(arguments), arguments.number(GPUS)
    if gpus % (product := math.prod(factors.values())):
        cause = (
            f"One replica of the experts takes {product} GPUs (expert-parallel {factors[EP]} × expert "
            f"tensor-parallel {factors[EXPERT_TP]} × pipeline-parallel {factors[PP]}), "
            f"which does not divide the world size, {gpus}."
        )
        fix = f"Use a multiple of {product} GPUs, or change the parallel sizes."
        yield error(EP, cause, _refitted(gpus, factors), fix=fix)


def _optimizer_instances(arguments: Arguments) -> Iterator[Finding]:
    flag = "num-distributed-optimizer-instances"
    count, ranks = arguments.needed(flag), data_parallel(**arguments.parallel) * arguments.cp
    expert_ranks, rest = divmod(arguments.number(GPUS), math.prod(_expert_replica(arguments).values()))
    if ranks % count:
        yield from dividing(flag, count, ranks, "the data- and context-parallel ranks")
    elif not rest:
        yield from dividing(flag, count, expert_ranks, "the data-parallel size of the experts")


def _weight_shards(arguments: Arguments) -> Iterator[Finding]:
    flag = "tensor-parallel-num-weight-shards"
    shards, tp = arguments.needed(flag), arguments.tp
    ranks = data_parallel(**arguments.parallel) * tp
    if shards % tp or ranks % shards:
        cause = f"--{flag} {shards} must be a multiple of TP, {tp}, and divide TP × data-parallel, {ranks}."
        yield error(flag, cause, to_divisors(flag, shards, ranks), setting(flag, tp), fix="Change it.")


def _context_hierarchy(arguments: Arguments) -> Iterator[Finding]:
    flag = "hierarchical-context-parallel-sizes"
    product = math.prod(size_of(word) or 0 for word in (arguments.words(flag) or ("",))[:8])
    if product and product != arguments.cp:
        cause = f"The product of --{flag} is {product}, but --{CP} is {arguments.cp}."
        yield error(flag, cause, setting(CP, product), fix="Make them agree.")


def _features(arguments: Arguments) -> Iterator[Finding]:
    if arguments.has("tp-comm-overlap") and not (arguments.tp > 1 and arguments.has(SEQUENCE_PARALLEL)):
        cause = f"--tp-comm-overlap needs tensor parallelism with --{SEQUENCE_PARALLEL}."
        offers = setting(SEQUENCE_PARALLEL, True), dropping("tp-comm-overlap")
        yield error("tp-comm-overlap", cause, *offers, fix="Use both, or drop it.")
    for flag, split in _NEEDS:
        if arguments.has(flag) and (arguments.tp if split == TP else arguments.number(split, 1)) == 1:
            yield error(split, f"--{flag} needs {_NAMES[split]} parallelism.", dropping(flag), fix="Drop it.")
    for flag, split in _RULES_OUT:
        if arguments.has(flag) and arguments.word(flag) != "0" and arguments.number(split, 1) > 1:
            cause = f"--{flag} does not work with {_NAMES[split]} parallelism."
            yield error(split, cause, setting(split, 1), dropping(flag), fix="Use one of the two.")


LAYOUT_RULES = (
    _world_size,
    _expert_ranks,
    _optimizer_instances,
    _weight_shards,
    _context_hierarchy,
    _features,
)
