"""AutoTP, sequence parallelism, the pipeline engine and the hybrid engine."""

from collections.abc import Iterator

from dsbatch.batch import divisors
from dsbatch.job_files.deepspeed.batch_rules import parallel_size_offers
from dsbatch.job_files.deepspeed.startup.launch import NEWEST, OLDEST, STAGE_KEY, Launch, finding
from dsbatch.job_files.findings import Finding, Level
from dsbatch.job_files.layout import AUTOTP_KEY, count
from dsbatch.job_files.offers import deleting, gpu_counts, nearest_first, setting
from dsbatch.job_files.syntax.document import dotted, lookup
from dsbatch.units import counted

SEQUENCE_KEY = ("sequence_parallel_size",)
DEEPCOMPILE_KEY = ("compile", "deepcompile")
_MESH_KEY = ("data_parallel_size",)


def has_mesh(launch: Launch) -> bool:
    """True if `deepspeed.initialize` builds a data × sequence-parallel device mesh from the config."""
    return {*SEQUENCE_KEY, *_MESH_KEY} <= launch.config.keys() or _has_autosp(launch)


def _has_autosp(launch: Launch) -> bool:
    passes = launch.value("compile", "passes")
    return isinstance(passes, list) and "autosp" in passes and (launch.number(*SEQUENCE_KEY) or 1) > 1


def mesh_findings(launch: Launch) -> Iterator[Finding]:
    size, gpus, cp = count(launch.value(*_MESH_KEY)), launch.gpus, launch.splits["cp"]
    if size and gpus and SEQUENCE_KEY[0] in launch.config and size * cp != gpus:
        cause = f"data_parallel_size {size} × sequence_parallel_size {cp} is not {gpus} GPUs."
        yield finding("error", _MESH_KEY, cause, setting(_MESH_KEY, max(1, gpus // cp)), deleting(_MESH_KEY))


def autosp_findings(launch: Launch) -> Iterator[Finding]:
    if not _has_autosp(launch):
        return
    if lookup(launch.config, *DEEPCOMPILE_KEY, default=False) is False:
        cause = 'The "autosp" pass needs compile.deepcompile, which is off.'
        yield finding(launch.level_in_newest, DEEPCOMPILE_KEY, cause, setting(DEEPCOMPILE_KEY, True))
    if launch.stage in (2, 3):
        cause = f'The "autosp" pass cannot run at ZeRO stage {launch.stage}.'
        yield finding(launch.level_in_newest, STAGE_KEY, cause, setting(STAGE_KEY, 1, 0))


def autotp_findings(launch: Launch) -> Iterator[Finding]:
    size, gpus = launch.autotp, launch.gpus
    if size == 1:
        return
    if gpus and gpus % size:
        cause = f"autotp_size {size} does not divide {counted(gpus, 'GPU')}."
        sizes = setting(AUTOTP_KEY, *nearest_first(divisors(gpus), size))
        yield finding("error", AUTOTP_KEY, cause, gpu_counts(gpus, size), sizes)
    elif gpus and launch.splits["tp"] == 1:
        cause = (
            f"With autotp_size {size}, DeepSpeed still counts every rank as data-parallel, although "
            f"each group of {size} ranks gets the same samples: a step sees 1/{size} of train_batch_size."
        )
        yield Finding("note", AUTOTP_KEY, cause, f"If your script passes DeepSpeed an mpu, add --tp {size}.")
    for path in (("tensor_parallel", name, "tp_size") for name in ("tp", "tensor_parallel")):
        if (other := launch.number(*path)) not in (None, 1, size):
            cause = f"{dotted(path)} is {other}, which is not the autotp_size."
            yield finding("error", path, cause, deleting(path))
    # Only the plain engine is given the mesh.
    is_plain = launch.splits["pp"] == 1 and not launch.value("hybrid_engine", "enabled")
    if has_mesh(launch) and is_plain:
        cause = "AutoTP cannot run on the device mesh that DeepSpeed builds for sequence_parallel_size."
        offers = deleting(AUTOTP_KEY), deleting(_MESH_KEY), deleting(SEQUENCE_KEY)
        yield finding(launch.level_in_newest, SEQUENCE_KEY, cause, *offers)
    if launch.stage == 3 and launch.release < NEWEST:
        level: Level = "error" if launch.release <= OLDEST else "warning"
        cause = "DeepSpeed 0.19.3 refuses AutoTP at ZeRO stage 3, which 0.20.3 accepts."
        yield finding(level, STAGE_KEY, cause, setting(STAGE_KEY, 2), deleting(AUTOTP_KEY))


def pipeline_findings(launch: Launch) -> Iterator[Finding]:
    stages = launch.splits["pp"]
    if stages == 1:
        return
    if launch.stage in (2, 3):
        cause = f"ZeRO stage {launch.stage} cannot run on a pipeline of {stages} stages."
        no_pipeline = parallel_size_offers(launch.config, "pp", [1])
        yield finding("error", STAGE_KEY, cause, setting(STAGE_KEY, 0, 1), no_pipeline)
    if launch.value(key := "managed_gradient_accumulation") is False:
        cause = f"The pipeline engine does the accumulation itself, and refuses {key} false."
        yield finding(launch.level_in_newest, (key,), cause, deleting((key,)))
    is_neox = {"pipe-parallel-size", "pipe_parallel_size"} & launch.config.keys()  # It has its own default.
    is_timed = launch.value("wall_clock_breakdown") is True
    if is_timed and lookup(launch.config, key := "steps_per_print") is None and not is_neox:
        cause = f"With wall_clock_breakdown and no {key}, the pipeline engine stops in its first step."
        yield finding("warning", ("wall_clock_breakdown",), cause, setting((key,), 10))
    section = launch.value("pipeline")
    for key, kinds, wanted in (
        ("activation_checkpoint_interval", (int, bool), "a whole number"),
        ("pipe_partitioned", (bool,), "true or false"),
        ("grad_partitioned", (bool,), "true or false"),
    ):
        if isinstance(section, dict) and type(value := section.get(key, False)) not in kinds:
            is_harmless = value == "auto" or (int in kinds and type(value) is float and value <= 0)
            if not is_harmless:
                cause = f"pipeline.{key} must be {wanted}, with no quotes."
                yield finding("error", ("pipeline", key), cause, deleting(("pipeline", key)))


def hybrid_engine_findings(launch: Launch) -> Iterator[Finding]:
    path = ("hybrid_engine", "max_out_tokens")
    if (tokens := launch.number(*path)) is not None and tokens < 1:
        cause = f"hybrid_engine.max_out_tokens is {tokens}, and must be 1 or more."
        yield finding(launch.level_in_newest, path, cause, deleting(path))
    path = ("hybrid_engine", "inference_tp_size")
    size, gpus = launch.number(*path) or 1, launch.gpus
    if launch.value("hybrid_engine", "enabled") is True and gpus and size > 1 and gpus % size:
        cause = (
            f"inference_tp_size {size} does not divide {counted(gpus, 'GPU')}. Unless the script passes an "
            "mpu, the ranks left over stop at start-up on any model that the hybrid engine supports."
        )
        sizes = setting(path, *nearest_first(divisors(gpus), size))
        yield finding("warning", path, cause, sizes, gpu_counts(gpus, size))


RULES = (mesh_findings, autosp_findings, autotp_findings, pipeline_findings, hybrid_engine_findings)
