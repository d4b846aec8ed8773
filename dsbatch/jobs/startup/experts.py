"""AutoEP: the sizes in `expert_parallel`, and the other kinds of parallelism that they combine with."""

from collections.abc import Iterator

from dsbatch.batch import divisors
from dsbatch.jobs.config_offers import deleting, gpu_counts, nearest_first, setting
from dsbatch.jobs.document import KeyPath, dotted
from dsbatch.jobs.findings import Finding
from dsbatch.jobs.layout import AUTOTP_KEY
from dsbatch.jobs.startup.launch import ZERO, Launch, finding
from dsbatch.jobs.startup.parallelism import DEEPCOMPILE_KEY
from dsbatch.jobs.startup.zero import HPZ_KEY, QUANTIZED_GRADIENTS_KEY
from dsbatch.units import counted

_SECTION = "expert_parallel"
_ENABLED, _SIZE, _EXPERT_TP, _GROUPS, _LIMITED_GROUPS = (
    (_SECTION, key)
    for key in (
        "enabled",
        "autoep_size",
        "expert_tensor_parallel_size",
        "num_expert_groups",
        "num_limited_groups",
    )
)


def expert_findings(launch: Launch) -> Iterator[Finding]:
    if launch.value(*_ENABLED) is not True:
        return
    yield from _count_findings(launch)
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
    tokens = (_SECTION, "comm_max_tokens_per_rank")
    if launch.value(_SECTION, "comm_backend") == "deepep" and not launch.config[_SECTION].get(tokens[1]):
        cause = 'comm_backend "deepep" needs comm_max_tokens_per_rank.'
        fix = "Set it to the micro-batch × the longest padded sequence."
        yield Finding(launch.level_in_newest, tokens, cause, fix)


def _autotp_findings(launch: Launch) -> Iterator[Finding]:
    optimizer = launch.offload_device("offload_optimizer")
    conflicts: list[tuple[bool, KeyPath, str]] = [
        (launch.value(*_SIZE, default=1) == 1, _SIZE, "autoep_size 1"),
        (launch.splits["pp"] > 1, AUTOTP_KEY, "a pipeline"),
        ((launch.number("sequence_parallel_size") or 1) > 1, AUTOTP_KEY, "sequence parallelism"),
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


RULES = (expert_findings,)
