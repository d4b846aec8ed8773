"""The settings other than sizes that the Trainer and a DeepSpeed config both have, and that must agree."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dsbatch.job_files.findings import Finding, error
from dsbatch.job_files.offers import setting
from dsbatch.job_files.tools.options import DEEPSPEED, Options, as_size

_TRAINERS_KEYS = {
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
}


def shared_value_findings(options: Options) -> Iterator[Finding]:
    """Only values that the job states are compared, as each tool has its own defaults."""
    for path, key, own in _stated_values(options):
        theirs = options.value(f"{DEEPSPEED}.{path}")
        is_comparable = isinstance(theirs, list if isinstance(own, list) else int | float) and own is not None
        if is_comparable and theirs != own and not options.has(f"{key}_full_eval"):
            cause = (
                f"The DeepSpeed config says {path} {json.dumps(theirs)}, but the job gives {key} "
                f"{json.dumps(own)}. The Trainer stops when they differ."
            )
            yield error(f"{DEEPSPEED}.{path}", cause, setting(f"{DEEPSPEED}.{path}", "auto"))


def _stated_values(options: Options) -> Iterator[tuple[str, str, Any]]:
    """A path in the config, what the job calls it, and the value that the Trainer expects there or None."""
    for path, key in _TRAINERS_KEYS.items():
        yield path, key, _constant(options.value(key))
    betas = [_constant(options.value(f"adam_beta{number}")) for number in (1, 2)]
    yield "optimizer.params.betas", "adam_beta1 and adam_beta2", None if None in betas else betas
    steps = as_size(options.value("max_steps"))
    yield "scheduler.params.total_num_steps", "max_steps", steps
    key = "warmup_steps" if _constant(options.value("warmup_steps")) else "warmup_ratio"
    warmup = _constant(options.value(key))
    if warmup and 1 <= warmup < math.inf and key == "warmup_steps":
        yield "scheduler.params.warmup_num_steps", key, int(warmup)
    elif warmup and 0 < warmup < 1 and steps:
        yield "scheduler.params.warmup_num_steps", f"{key} {warmup}, which is", math.ceil(steps * warmup)


def with_precision(config: dict[str, Any], options: Options) -> dict[str, Any]:
    """The config with an "auto" for fp16 replaced, if the job says which precision it uses."""
    is_fp16 = False if options.value("bf16") is True else options.value("fp16")
    section = config.get("fp16")
    if isinstance(is_fp16, bool) and isinstance(section, dict) and section.get("enabled") == "auto":
        return config | {"fp16": section | {"enabled": is_fp16}}
    return config


def _constant(value: Any) -> float | None:
    """YAML reads 1e-4 as text, and the Trainer converts it."""
    with suppress(TypeError, ValueError):
        return value if isinstance(value, int) else float(value)
    return None
