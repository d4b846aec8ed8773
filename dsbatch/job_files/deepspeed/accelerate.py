"""The DeepSpeed config that a Hugging Face accelerate config contains or links to."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsbatch.errors import DsbatchError
from dsbatch.job_files.deepspeed.rules import UNSCALED_FP16, has_unscaled_fp16
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.layout import count
from dsbatch.job_files.sizes import ACCUMULATION_KEY, GLOBAL_KEY, MICRO_KEY
from dsbatch.job_files.syntax.document import Document, KeyPath, dotted, lookup, set_value

SECTION, FILE_KEY = "deepspeed_config", "deepspeed_config_file"
_REFUSED_BESIDE_FILE = (
    ACCUMULATION_KEY,
    "gradient_clipping",
    "zero_stage",
    "offload_optimizer_device",
    "offload_param_device",
    "offload_optimizer_nvme_path",
    "offload_param_nvme_path",
    "zero3_save_16bit_model",
    "mixed_precision",
)

# accelerate's own keys, and the paths that they get in the DeepSpeed config that it builds.
_RENAMED = {
    "zero_stage": ("zero_optimization", "stage"),
    "offload_optimizer_device": ("zero_optimization", "offload_optimizer", "device"),
    "offload_param_device": ("zero_optimization", "offload_param", "device"),
}


def root_of(document: Document) -> KeyPath:
    """The key path of the DeepSpeed config within the file. It is empty unless the file is accelerate's."""
    return (SECTION,) if isinstance(document.data.get(SECTION), dict) else ()


def deepspeed_part(document: Document) -> Document:
    """The config that DeepSpeed would receive, with each key's position in the original file."""
    if not root_of(document):
        return document
    data = dict(document.data[SECTION])
    spans = {path[1:]: span for path, span in document.spans.items() if path[0] == SECTION and path[1:]}
    if "zero_optimization" not in data:
        for name, path in _RENAMED.items():
            if name in data:
                set_value(data, path, data.pop(name))
                spans |= {path: spans[name,]} if (name,) in spans else {}
    if GLOBAL_KEY not in data and MICRO_KEY not in data:  # accelerate takes them from the data loader.
        data = {GLOBAL_KEY: "auto", MICRO_KEY: "auto", ACCUMULATION_KEY: "auto"} | data
    duplicates = [(path[1:], span) for path, span in document.duplicates if path[0] == SECTION and path[1:]]
    return replace(document, data=data, spans=spans, duplicates=duplicates)


def built_config(section: Any) -> dict[str, Any]:
    """The sizes and the ZeRO settings of the config that accelerate builds where it is given no file."""
    devices = {path[1]: lookup(section, name) for name, path in _RENAMED.items() if path[-1] == "device"}
    offloads = {key: {"device": device} for key, device in devices.items() if device in ("cpu", "nvme")}
    return {
        GLOBAL_KEY: "auto",
        MICRO_KEY: "auto",
        ACCUMULATION_KEY: lookup(section, ACCUMULATION_KEY, default="auto"),
        "zero_optimization": {"stage": lookup(section, "zero_stage", default=2), **offloads},
    }


def path_of_flag(flag: str) -> KeyPath:
    """The key that a flag of `accelerate launch` overrides. Empty if dsbatch has no use for it."""
    if flag.startswith("parallelism_config_"):
        return "parallelism_config", flag
    if flag in (FILE_KEY, ACCUMULATION_KEY, *_RENAMED):
        return SECTION, flag
    return {"use_deepspeed": ("distributed_type",), "mixed_precision": (flag,)}.get(flag, ())


def processes(document: Document) -> int | None:
    """The world size that accelerate would launch, if the file is accelerate's and gives one."""
    return count(document.data.get("num_processes")) if root_of(document) else None


def world_size_changes(document: Document, gpus: int) -> dict[KeyPath, int]:
    """The keys that make accelerate launch `gpus` ranks. A job on several machines keeps their size."""
    old = processes(document)
    if old is None or old == gpus:
        return {}
    changes: dict[KeyPath, int] = {("num_processes",): gpus}
    if (machines := count(document.data.get("num_machines")) or 1) > 1:
        per_machine = max(1, old // machines)
        if gpus > per_machine and gpus % per_machine:
            raise DsbatchError(
                f"{document.name}:{document.line(('num_machines',))}: {gpus} ranks do not fill machines of "
                f"{per_machine}. Set num_machines and num_processes first, and add --from-gpus {old}."
            )
        changes["num_machines",] = max(1, gpus // per_machine)
    return changes


def linked_file(document: Document) -> str | None:
    """The path in `deepspeed_config_file`, if there is one.

    As in accelerate, it is relative to the working directory. If no file is there, one next to the accelerate
    config is used.
    """
    name = lookup(document.data, SECTION, FILE_KEY)
    if not isinstance(name, str) or name == "none":
        return None
    try:
        beside = Path(document.name).parent / name
        return str(beside) if beside.is_file() and not Path(name).is_file() else name
    except OSError:
        return name


def asks_for_fp16(document: Document) -> bool:
    return bool(root_of(document)) and document.data.get("mixed_precision") == "fp16"


def accelerate_findings(document: Document) -> Iterator[Finding]:
    config = deepspeed_part(document).data
    # Where the file gives no stage, accelerate takes 2.
    states_stage = lookup(config, "zero_optimization", "stage") is not None and "fp16" not in config
    if states_stage and has_unscaled_fp16(config, is_asked_for=asks_for_fp16(document)):
        yield Finding("warning", ("zero_optimization", "stage"), UNSCALED_FP16, "Use zero_stage 1, or bf16.")
    for key in (GLOBAL_KEY, MICRO_KEY):
        if lookup(document.data, SECTION, key, default="auto") != "auto":
            cause = f"accelerate ignores {key} in this file, and takes the size from the data loader."
            yield Finding("warning", (key,), cause, "Keep the two equal, or use deepspeed_config_file.")


def refused_key_findings(document: Document, flags: Collection[str] = ()) -> Iterator[Finding]:
    """The keys that accelerate refuses beside a config file. `flags` are those of `accelerate launch`."""
    if not linked_file(document) or document.data.get("distributed_type", "DEEPSPEED") != "DEEPSPEED":
        return
    paths: list[KeyPath] = [(SECTION, key) for key in document.data[SECTION] if key in _REFUSED_BESIDE_FILE]
    if document.data.get("mixed_precision") is not None and "mixed_precision" not in flags:
        paths.append(("mixed_precision",))
    if paths:
        cause = f"accelerate refuses {', '.join(path[-1] for path in paths)} beside {FILE_KEY}."
        fix = f"Move {'them' if paths[1:] else 'it'} to the DeepSpeed config."
        yield Finding("error", paths[0], cause, fix, offers=(tuple((dotted(path), False) for path in paths),))
