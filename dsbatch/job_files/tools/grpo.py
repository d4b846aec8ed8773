"""GRPO samples `num_generations` completions for a prompt, and keeps them in one generation batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dsbatch.batch import SizeError, divisors
from dsbatch.job_files.findings import GPUS, Finding, Setting, error
from dsbatch.job_files.offers import nearest_first, setting
from dsbatch.job_files.tools.options import Options
from dsbatch.units import counted

GROUP, GENERATION_BATCH, STEPS = "num_generations", "generation_batch_size", "steps_per_generation"
EVAL_GROUP, EVAL_BATCH = "num_generations_eval", "per_device_eval_batch_size"
VLLM_TP = "vllm_tensor_parallel_size"
KEYS = (GROUP, GENERATION_BATCH, STEPS, EVAL_GROUP, EVAL_BATCH, VLLM_TP)
_ACCUMULATION = "gradient_accumulation_steps"


@dataclass(frozen=True)
class Grpo:
    """The values that TRL's `GRPOConfig` and ms-swift's copy of it check."""

    options: Options
    micro_batch: int
    accumulation: int
    default_group: int = 8

    @property
    def group(self) -> int:
        return self.options.size(GROUP, self.default_group)

    def batch_findings(self) -> Iterator[Finding]:
        options, group = self.options, self.group
        gpus = options.size(GPUS)
        unit = self.micro_batch * gpus
        ranks = f"micro-batch {self.micro_batch} × {counted(gpus, 'rank')}"
        if options.has(GENERATION_BATCH):
            key, total, how = GENERATION_BATCH, options.size(GENERATION_BATCH), ""
            better = _next_multiple(total, math.lcm(unit, group))
            if total % unit:
                yield error(
                    key, f"{key} {total} is not a multiple of {ranks} ({unit}).", setting(key, better)
                )
                return
            if options.has(STEPS) and total != unit * options.size(STEPS):
                cause = f"{key} {total} is not {ranks} × {STEPS} {options.size(STEPS)}."
                yield error(STEPS, cause, setting(STEPS, False, total // unit))
        else:
            key = STEPS if options.has(STEPS) else _ACCUMULATION
            steps = options.size(STEPS) if key == STEPS else self.accumulation
            total, how = unit * steps, f" = {ranks} × {key} {steps}"
            better = _next_multiple(steps, group // math.gcd(unit, group))
        if total % group:
            cause = f"The generation batch, {total}{how}, is not a multiple of {GROUP} {group}."
            groups = nearest_first(divisors(total)[1:], group)[:1]
            fix = f"Set {key} to {better}" + f", for a generation batch of {unit * better}" * bool(how)
            fix += "".join(f", or set {GROUP} to {size}" for size in groups)
            yield error(GROUP, cause, setting(key, better), setting(GROUP, *groups), fix=f"{fix}.")

    def eval_findings(self, default_batch: int) -> Iterator[Finding]:
        if (better := self.valid_eval_batch(default_batch)) != self.options.size(EVAL_BATCH, default_batch):
            key = EVAL_GROUP if self.options.has(EVAL_GROUP) else GROUP
            cause = (
                f"The evaluation batch, {EVAL_BATCH} {self.options.size(EVAL_BATCH, default_batch)} × "
                f"{counted(self.options.size(GPUS), 'rank')}, is not a multiple of {key} {self._eval_group}."
            )
            yield error(EVAL_BATCH, cause, setting(EVAL_BATCH, better))

    def valid_eval_batch(self, default_batch: int) -> int:
        """The smallest valid per-device evaluation batch that is no smaller than the job's."""
        unit = self._eval_group // math.gcd(self.options.size(GPUS), self._eval_group)
        return _next_multiple(self.options.size(EVAL_BATCH, default_batch), unit)

    @property
    def _eval_group(self) -> int:
        return self.options.size(EVAL_GROUP) if self.options.has(EVAL_GROUP) else self.group


def small_group_error(key: str) -> Finding:
    return error(key, "GRPO compares the completions of a prompt, so it needs at least 2.", setting(key, 2))


def scaled_steps(options: Options, old_accumulation: int, accumulation: int) -> dict[str, Setting]:
    """`steps_per_generation` counts micro-batches, so it must follow the accumulation."""
    steps, rest = divmod(options.size(STEPS) * accumulation, old_accumulation)
    if rest:
        raise SizeError(
            f"At accumulation {accumulation}, no {STEPS} keeps the generation batch.",
            f"Choose other sizes, or change {STEPS} first.",
        )
    return {} if steps == options.size(STEPS) else {STEPS: steps}


def _next_multiple(number: int, unit: int) -> int:
    return -(-number // unit) * unit
