"""AutoEP: the sizes in `expert_parallel`, and the other kinds of parallelism that they combine with."""

from collections.abc import Iterator

from dsbatch.batch import divisors
from dsbatch.job_files.deepspeed.startup.launch import ZERO, Launch, finding
from dsbatch.job_files.deepspeed.startup.parallelism import DEEPCOMPILE_KEY
from dsbatch.job_files.deepspeed.startup.zero import HPZ_KEY, QUANTIZED_GRADIENTS_KEY
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.layout import AUTOTP_KEY
from dsbatch.job_files.offers import deleting, gpu_counts, nearest_first, setting
from dsbatch.job_files.syntax.document import KeyPath, dotted, lookup
from dsbatch.units import counted

_SECTION = "expert_parallel"
_ENABLED = (_SECTION, "enabled")
_SIZE = (_SECTION, "autoep_size")
_EXPERT_TP = (_SECTION, "expert_tensor_parallel_size")
_GROUPS = (_SECTION, "num_expert_groups")
_LIMITED_GROUPS = (_SECTION, "num_limited_groups")
_FLUSH_PERIOD = (_SECTION, "deferred_dw_flush_period")
_STAGED_ROWS = (_SECTION, "deferred_dw_rows_per_expert")
_MAX_TOKENS = (_SECTION, "comm_max_tokens_per_rank")
_LEAST_IN_NEWEST = {
    _FLUSH_PERIOD: 1,
    _STAGED_ROWS: 0,
    _MAX_TOKENS: 0,
    (_SECTION, "comm_num_sm"): 1,
    (_SECTION, "comm_qp_margin"): 0,
}
"""The counts that the oldest release does not read, each with its smallest valid value."""
_NEEDING_DISPATCH = {
    "overlap_weight_grad": (True,),
    "skip_recompute_combine": (True,),
    "row_weighting_impl": ("fused", "activation"),
}
"""The values that change DeepEP's dispatch, which does not run when every rank has all the experts."""


def expert_findings(launch: Launch) -> Iterator[Finding]:
    if launch.value(*_ENABLED) is not True:
        return
    yield from _count_findings(launch)
    yield from _dispatch_findings(launch)
    size, gpus, stages = launch.number(*_SIZE) or 1, launch.gpus, launch.splits["pp"]
    if size > 1 and gpus and gpus % stages == 0 and (ranks := gpus // stages) % size:
        cause = f"autoep_size {size} does not divide {counted(ranks, 'GPU')}{' per stage' * (stages > 1)}."
        sizes = setting(_SIZE, *nearest_first(divisors(ranks), size))
        yield finding("error", _SIZE, cause, sizes, gpu_counts(gpus, size * stages))
    if launch.splits["tp"] > 1:
        cause = f"AutoEP refuses an mpu with tensor parallelism, and its size is {launch.splits['tp']}."
        yield finding("error", _ENABLED, cause, deleting(_ENABLED))
    if launch.autotp > 1:
        yield from _autotp_findings(launch)
    if launch.stage == 3:
        for path, is_set in (
            (HPZ_KEY, (launch.number(*HPZ_KEY) or 1) > 1),
            (QUANTIZED_GRADIENTS_KEY, launch.value(*QUANTIZED_GRADIENTS_KEY) is True),
            (("sequence_parallel_size",), (launch.number("sequence_parallel_size") or 1) > 1),
        ):
            if is_set:
                cause = f"At ZeRO stage 3, AutoEP refuses {path[-1]} if the model has MoE layers."
                yield finding("warning", path, cause, deleting(path))


def _count_findings(launch: Launch) -> Iterator[Finding]:
    for path in (_SIZE, _GROUPS, _LIMITED_GROUPS):
        value = launch.value(*path, default=1)
        # The numbers of groups are only compared, so DeepSpeed takes a float there.
        if not isinstance(value, int if path == _SIZE else int | float) or value < 1:
            cause = f"{dotted(path)} must be a whole number from 1, with no quotes."
            yield finding("error", path, cause, deleting(path))
    if launch.value(*_EXPERT_TP, default=1) != 1:
        cause = "AutoEP accepts no expert_tensor_parallel_size other than 1."
        yield finding("error", _EXPERT_TP, cause, deleting(_EXPERT_TP))
    groups, limited = launch.number(*_GROUPS), launch.number(*_LIMITED_GROUPS)
    if groups and limited and limited > groups > 0:
        cause = f"num_limited_groups {limited} is above num_expert_groups {groups}."
        yield finding("error", _LIMITED_GROUPS, cause, setting(_LIMITED_GROUPS, groups))


def _dispatch_findings(launch: Launch) -> Iterator[Finding]:
    """The counts of the token dispatch and of deferred weight gradients."""
    level = launch.level_in_newest
    for path, least in _LEAST_IN_NEWEST.items():
        if not isinstance(value := launch.value(*path, default=least), int) or value < least:
            cause = f"{dotted(path)} must be a whole number from {least}, with no quotes."
            yield finding(level, path, cause, deleting(path))
    if launch.value(_SECTION, "comm_backend") == "deepep" and not lookup(launch.config, *_MAX_TOKENS):
        cause = 'comm_backend "deepep" needs comm_max_tokens_per_rank.'
        yield Finding(level, _MAX_TOKENS, cause, "Set it to the micro-batch × the longest padded sequence.")
    if (launch.number(*_STAGED_ROWS) or 0) > 0 and lookup(launch.config, *_FLUSH_PERIOD, default=1) == 1:
        cause = "deferred_dw_rows_per_expert needs a deferred_dw_flush_period above 1."
        yield finding(level, _STAGED_ROWS, cause, deleting(_STAGED_ROWS))
    for key, values in _NEEDING_DISPATCH.items():
        if launch.value(_SECTION, key) in values and lookup(launch.config, *_SIZE, default=1) == 1:
            cause = f"{key} works on DeepEP's dispatch, and needs an autoep_size above 1."
            yield finding(level, (_SECTION, key), cause, deleting((_SECTION, key)))
    for path, is_set in (
        (_FLUSH_PERIOD, (launch.number(*_FLUSH_PERIOD) or 1) > 1),
        ((_SECTION, "async_split_plan"), launch.value(_SECTION, "async_split_plan") is True),
    ):
        if is_set and launch.autotp > 1:
            cause = f"AutoEP refuses {path[-1]} with an autotp_size above 1."
            yield finding(level, path, cause, deleting(path), deleting(AUTOTP_KEY))


def _autotp_findings(launch: Launch) -> Iterator[Finding]:
    optimizer = launch.offload_device("offload_optimizer")
    conflicts: list[tuple[bool, KeyPath, str]] = [
        (lookup(launch.config, *_SIZE, default=1) == 1, _SIZE, "autoep_size 1"),
        (launch.splits["pp"] > 1, AUTOTP_KEY, "a pipeline"),
        (launch.value(*DEEPCOMPILE_KEY) is True, DEEPCOMPILE_KEY, "DeepCompile"),
        (bool(launch.offload_device("offload_param")), (ZERO, "offload_param"), "parameter offload"),
        (
            optimizer == "nvme" or (optimizer == "cpu" and launch.stage in (0, 1, 2)),
            (ZERO, "offload_optimizer"),
            "optimizer offload, except to the CPU at ZeRO stage 3",
        ),
    ]
    for has_conflict, path, what in conflicts:
        if has_conflict:
            cause = f"AutoEP together with AutoTP cannot run with {what}."
            offers = (deleting(each) for each in dict.fromkeys((path, AUTOTP_KEY)) if each != _SIZE)
            yield finding("error", path, cause, *offers)
    if launch.splits["cp"] > 1:
        cause = "AutoEP together with AutoTP stops if the script sets up sequence parallelism."
        yield finding("warning", AUTOTP_KEY, cause, deleting(AUTOTP_KEY))


RULES = (expert_findings,)
