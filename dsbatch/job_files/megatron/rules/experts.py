"""Rules on mixture-of-experts layers and their routers."""

from collections.abc import Iterator

from dsbatch.job_files.findings import Finding, error
from dsbatch.job_files.megatron.arguments import EP, EXPERT_TP, EXPERTS, SEQUENCE_PARALLEL, TP, Arguments
from dsbatch.job_files.megatron.rules.proposals import dividing, to_divisors
from dsbatch.job_files.offers import setting

_TOP_K, _GROUPS, _TOP_GROUPS = "moe-router-topk", "moe-router-num-groups", "moe-router-group-topk"
_DISPATCHER, _NO_BIAS = "moe-token-dispatcher-type", "disable-bias-linear"
_DEFAULT_TOP_K = 2


def _has_experts(arguments: Arguments) -> bool:
    """Expert parallelism implies experts where their number comes from the model."""
    if arguments.is_deepspeed:
        return False
    is_implied = arguments.is_from_model(EXPERTS) and arguments.number(EP, 1) > 1
    return is_implied or bool(arguments.number(EXPERTS))


def _expert_count(arguments: Arguments) -> Iterator[Finding]:
    flag, ep = arguments.ep_flag, arguments.number(arguments.ep_flag, 1)
    experts = arguments.number(EXPERTS)
    if arguments.is_deepspeed and experts <= 1:
        return
    if ep > 1 and not experts:
        cause = f"--{flag} {ep} is set, but the model has no experts."
        yield error(flag, cause, setting(flag, 1), fix=f"Add --{EXPERTS}, or drop it.")
    yield from dividing(flag, ep, experts, "the experts")


def _sequence_parallelism(arguments: Arguments) -> Iterator[Finding]:
    if _has_experts(arguments) and arguments.tp > 1 and not arguments.has(SEQUENCE_PARALLEL):
        cause = f"Experts train under tensor parallelism only with --{SEQUENCE_PARALLEL}."
        yield error(TP, cause, setting(SEQUENCE_PARALLEL, True), setting(TP, 1), fix="Add it.")


def _biases(arguments: Arguments) -> Iterator[Finding]:
    is_split = _has_experts(arguments) and arguments.expert_tp > 1
    if is_split and not arguments.is_from_model(EXPERTS) and not arguments.has(_NO_BIAS):
        cause = f"Experts with biases cannot be split over {arguments.expert_tp} tensor-parallel ranks."
        yield error(
            EXPERT_TP, cause, setting(EXPERT_TP, 1), setting(_NO_BIAS, True), fix=f"Add --{_NO_BIAS}."
        )


def _widths(arguments: Arguments) -> Iterator[Finding]:
    if not _has_experts(arguments):
        return
    if shared := arguments.number(flag := "moe-shared-expert-intermediate-size"):
        yield from dividing(TP, arguments.tp, shared, f"--{flag}")
    width, size = arguments.number("moe-ffn-hidden-size") or arguments.ffn_hidden_size, arguments.expert_tp
    if width % size:
        cause = f"The expert tensor-parallel size, {size}, does not divide the width of an expert, {width}."
        yield error(EXPERT_TP, cause, to_divisors(EXPERT_TP, size, width), fix=f"Change --{EXPERT_TP}.")


def _dispatcher(arguments: Arguments) -> Iterator[Finding]:
    is_flex = arguments.word(_DISPATCHER) == "flex" and _has_experts(arguments)
    if is_flex and arguments.expert_tp * arguments.number(EP, 1) == 1:
        cause = "The flex token dispatcher needs the experts to be split over more than one rank."
        yield error(
            _DISPATCHER,
            cause,
            setting(_DISPATCHER, "alltoall"),
            setting(EP, 2),
            fix="Use another dispatcher.",
        )


def _router(arguments: Arguments) -> Iterator[Finding]:
    if not _has_experts(arguments):
        return
    experts, top_k = arguments.needed(EXPERTS), arguments.number(_TOP_K, _DEFAULT_TOP_K)
    if top_k > experts:
        cause = f"The router picks {top_k} experts for each token, but there are only {experts}."
        yield error(_TOP_K, cause, setting(_TOP_K, experts), fix=f"Lower --{_TOP_K}.")
    elif top_groups := arguments.number(_TOP_GROUPS):
        groups = arguments.number(_GROUPS)
        if not groups:
            yield error(_TOP_GROUPS, f"--{_TOP_GROUPS} needs --{_GROUPS}.", fix="Add it, or drop both.")
        elif experts % groups:
            yield from dividing(_GROUPS, groups, experts, "the experts")
        elif top_groups > groups:
            cause = f"--{_TOP_GROUPS} {top_groups} is more than the number of groups, {groups}."
            yield error(_TOP_GROUPS, cause, setting(_TOP_GROUPS, groups), fix="Lower it.")
        elif top_k // top_groups > (size := experts // groups):
            cause = f"The router scores the top {top_k // top_groups} experts of a group, which has {size}."
            yield error(_TOP_GROUPS, cause, setting(_TOP_GROUPS, -(-top_k // size)), fix="Raise it.")


LAYOUT_RULES = (_expert_count, _sequence_parallelism, _biases, _widths, _dispatcher)
MODEL_RULES = (_router,)
