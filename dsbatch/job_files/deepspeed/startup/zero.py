"""ZeRO's buckets and reductions, ZeRO++, and the buffers of NVMe offload."""

from collections.abc import Iterator

from dsbatch.job_files.deepspeed.startup.launch import ZERO, Launch, divisor_findings, finding
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.offers import deleting, setting
from dsbatch.units import counted

HPZ_KEY = (ZERO, "zero_hpz_partition_size")
QUANTIZED_GRADIENTS_KEY = (ZERO, "zero_quantized_gradients")
_REDUCE_SCATTER_KEY = (ZERO, "reduce_scatter")
_ADAM_BUFFERS = 4
"""A sub-group's weights, its gradients and Adam's two moments are each swapped into a buffer of their own."""


def hpz_findings(launch: Launch) -> Iterator[Finding]:
    # DeepSpeed lowers a size that is above the world size to the world size.
    if launch.stage == 3 and launch.gpus and (launch.number(*HPZ_KEY) or 1) < launch.gpus:
        yield from divisor_findings(launch, HPZ_KEY)


def quantized_gradient_findings(launch: Launch) -> Iterator[Finding]:
    path = QUANTIZED_GRADIENTS_KEY
    if launch.stage == 3 and launch.value(*path) is True and launch.value(*_REDUCE_SCATTER_KEY) is False:
        cause = "zero_quantized_gradients needs reduce_scatter, which is off."
        yield finding("error", _REDUCE_SCATTER_KEY, cause, setting(_REDUCE_SCATTER_KEY, True), deleting(path))


def bucket_findings(launch: Launch) -> Iterator[Finding]:
    path = (ZERO, "allgather_bucket_size")
    size = launch.number(*path) or 0
    # With fp32 accumulation, stage 1 may run on the bf16 optimizer, which takes any size.
    is_exempt = (
        launch.stage == 1
        and launch.value("data_types", "grad_accum_dtype")
        and not launch.offload_device("offload_optimizer")
    )
    if launch.stage in (1, 2) and size > 0 and size % 2 and not is_exempt:
        cause = f"allgather_bucket_size is {size}, and ZeRO stage {launch.stage} needs an even number."
        yield finding("error", path, cause, setting(path, size + 1))


def reduction_findings(launch: Launch) -> Iterator[Finding]:
    is_summed = str(launch.value("gradient_allreduce_op")).lower() == "sum"
    if launch.stage not in (2, 3) or launch.value(*_REDUCE_SCATTER_KEY) is False or is_summed:
        return
    factor = launch.value("gradient_predivide_factor", default=1)
    for key, is_set in (
        ("prescale_gradients", launch.value("prescale_gradients") is True),
        ("gradient_predivide_factor", type(factor) in (int, float) and factor != 1),
    ):
        if is_set:
            cause = f"ZeRO stage {launch.stage} refuses {key} unless reduce_scatter is off."
            yield finding("error", (key,), cause, deleting((key,)))


def nvme_findings(launch: Launch) -> Iterator[Finding]:
    swapped = [key for key in ("offload_optimizer", "offload_param") if launch.offload_device(key) == "nvme"]
    if launch.stage != 3 or not swapped:
        return
    if "offload_optimizer" in swapped:
        yield from _optimizer_buffer_findings(launch)
    for key in ("buffer_count", "buffer_size") if "offload_param" in swapped else ():
        if launch.number(*(path := (ZERO, "offload_param", key))) == 0:
            cause = f"offload_param.{key} is 0, so the job stops at the first parameter that goes to NVMe."
            yield finding("warning", path, cause, deleting(path))


def _optimizer_buffer_findings(launch: Launch) -> Iterator[Finding]:
    section = (ZERO, "offload_optimizer")
    path = (*section, "buffer_count")
    own = launch.number(*path)
    buffers = _ADAM_BUFFERS if own is None else own
    pipelined = [key for key in ("pipeline_read", "pipeline_write") if launch.value(*section, key) is True]
    needed = _ADAM_BUFFERS * (1 + len(pipelined))
    is_adam = "adam" in str(launch.value("optimizer", "type", default="Adam")).lower()
    if buffers == 0:
        cause = "offload_optimizer.buffer_count is 0, and NVMe offload cannot start without a buffer."
        yield finding("error", path, cause, setting(path, needed))
    elif is_adam and 0 < buffers < needed:
        when = f"with {' and '.join(pipelined)} and several sub-groups" if pipelined else "on NVMe"
        cause = (
            f"offload_optimizer has {counted(buffers, 'buffer')}, and Adam needs up to {needed} {when}: "
            "the job stops in an optimizer step when it runs out."
        )
        yield finding("warning", path, cause, setting(path, needed))


RULES = (hpz_findings, quantized_gradient_findings, bucket_findings, reduction_findings, nvme_findings)
