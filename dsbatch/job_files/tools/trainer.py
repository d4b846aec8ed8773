"""Hugging Face's Trainer and TRL. Other tools that are built on the Trainer extend this one."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from dsbatch.batch import divisors
from dsbatch.job_files.deepspeed.trainer import TrainerFlags, completed_file_sizes, disagreement
from dsbatch.job_files.findings import GPUS, Finding, Setting, error, within
from dsbatch.job_files.offers import gpu_counts, nearest_first, setting
from dsbatch.job_files.scripts.launcher import Role, Way, on_nodes
from dsbatch.job_files.shell import slurm
from dsbatch.job_files.shell.state import Call
from dsbatch.job_files.shell.text import Text
from dsbatch.job_files.sizes import stated_sizes
from dsbatch.job_files.tools import grpo, start_up
from dsbatch.job_files.tools.base import Rule, Tool
from dsbatch.job_files.tools.options import ACCELERATE, DEEPSPEED, Options, as_size
from dsbatch.job_files.tools.shared_values import shared_value_findings

MICRO, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
AUTOTP = f"{DEEPSPEED}.tensor_parallel.autotp_size"
_MESH = {
    name: f"{ACCELERATE}.parallelism_config.parallelism_config_{name}_size"
    for name in ("dp_replicate", "dp_shard", "tp", "cp", "sp")
}


class Trainer(Tool):
    name: ClassVar[str] = "the Hugging Face Trainer"
    program: ClassVar[str] = r"(^|/)trl (sft|dpo|grpo|kto|reward|rloo)$"
    batch_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "micro_batch": (MICRO,),
        "accumulation": (ACCUMULATION,),
    }
    defaults: ClassVar[Mapping[str, int]] = {"micro_batch": 8, "accumulation": 1}
    split_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {"tp": (AUTOTP,), "cp": (_MESH["sp"],)}
    other_sizes: ClassVar[tuple[str, ...]] = grpo.KEYS
    dependent_keys: ClassVar[tuple[str, ...]] = (grpo.STEPS, grpo.EVAL_BATCH)
    world_keys: ClassVar[tuple[str, ...]] = ("num_processes",)
    default_eval_batch: ClassVar[int] = 8

    def claims(self, options: Options) -> bool:
        has_others = options.has("learning_rate") or options.has(ACCUMULATION)
        return MICRO in options.data or (
            has_others and options.has("model_name_or_path") and options.has("output_dir")
        )

    def refusal(self, options: Options) -> str | None:
        if (as_size(options.value(f"{DEEPSPEED}.sequence_parallel_size")) or 1) > 1 and not any(
            map(options.has, self.split_keys["cp"])
        ):
            return (
                "has sequence_parallel_size only in its DeepSpeed config, so its global batch depends on how "
                "the program shards the data. Check the DeepSpeed config instead."
            )
        return super().refusal(options)

    def own_ways(self, call: Call, words: Sequence[Text]) -> Sequence[Way]:
        if total := slurm.option(words, "--num_processes"):
            return [{Role.TOTAL: total}]
        per_node = slurm.option(words, "--nproc_per_node", "--nproc-per-node")
        return [on_nodes(slurm.option(words, "--nnodes"), per_node)] if per_node else ()

    def preset(self, section: str, name: str) -> dict[str, object] | None:
        if section != ACCELERATE or not re.fullmatch(r"zero[123]|fsdp[12]|multi_gpu", name):
            return None
        settings: dict[str, object] = {"num_processes": 8}
        if name.startswith("zero"):
            settings |= {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": int(name[4])}}
        return settings

    def splits(self, options: Options) -> dict[str, int]:
        own = super().splits(options)
        tp, cp, sp = (options.split(_MESH[name]) for name in ("tp", "cp", "sp"))
        return {"tp": max(own.get("tp", 1), tp), "cp": max(own.get("cp", 1), cp * sp)}

    def rules(self) -> Sequence[Rule]:
        return (
            self.deepspeed_findings,
            shared_value_findings,
            self.generation_findings,
            self.evaluation_findings,
            vllm_findings,
            mesh_findings,
        )

    def start_up_rules(self) -> Sequence[Rule]:
        return (start_up.trainer_findings,)

    def dependent_changes(self, old: Options, new: Options) -> dict[str, Setting]:
        steps = self.stated(new)["accumulation"]
        changes = (
            grpo.scaled_steps(old, self.stated(old)["accumulation"], steps) if old.has(grpo.STEPS) else {}
        )
        if self.is_grpo(new) and self.evaluates(new):
            size = self._grpo(new).valid_eval_batch(self.default_eval_batch)
            if size != new.size(grpo.EVAL_BATCH, self.default_eval_batch):
                changes[grpo.EVAL_BATCH] = size
        return changes

    def is_grpo(self, options: Options) -> bool:
        is_named = re.search(r"(^|[ /])(grpo|rloo)(\.py)?$", options.program)
        return bool(is_named) or any(map(options.has, (grpo.GROUP, "reward_funcs")))

    def evaluates(self, options: Options) -> bool:
        return options.value("eval_strategy") in ("steps", "epoch")

    def generation_findings(self, options: Options) -> Iterator[Finding]:
        if not self.is_grpo(options):
            return
        if options.has(grpo.GENERATION_BATCH) and options.has(grpo.STEPS):
            cause = f"TRL takes {grpo.GENERATION_BATCH} or {grpo.STEPS}, but not both."
            yield error(grpo.STEPS, cause, setting(grpo.STEPS, False), setting(grpo.GENERATION_BATCH, False))
        elif self._grpo(options).group < 2 and "rloo" not in options.program:
            yield grpo.small_group_error(grpo.GROUP)
        else:
            yield from self._grpo(options).batch_findings()

    def evaluation_findings(self, options: Options) -> Iterator[Finding]:
        if self.is_grpo(options) and self.evaluates(options):
            yield from self._grpo(options).eval_findings(self.default_eval_batch)

    def _grpo(self, options: Options) -> grpo.Grpo:
        return grpo.Grpo(options, **self.stated(options), default_group=2 if "rloo" in options.program else 8)

    def deepspeed_findings(self, options: Options) -> Iterator[Finding]:
        """Compare the DeepSpeed config's sizes with the job's. Its global batch must count every rank."""
        if not isinstance(config := options.value(DEEPSPEED), dict):
            return
        flags = TrainerFlags(**self.stated(options))
        if not (finding := disagreement(config, flags, options.gpus, "the job gives")):
            return
        stated = stated_sizes(config)
        can_match = finding.path[0] in config and (options.gpus or "global_batch" not in stated)
        finding = within(DEEPSPEED, finding)
        if can_match and (sizes := completed_file_sizes(stated, flags, options.gpus or 1)):
            matching = tuple(self.batch_changes(options, sizes).items())
            finding = replace(finding, offers=(*finding.offers, matching))
        yield finding


def vllm_findings(options: Options) -> Iterator[Finding]:
    if options.value("use_vllm") is True and options.value("vllm_mode") == "colocate":
        gpus = options.size(GPUS)
        size = options.split(grpo.VLLM_TP)
        if gpus % size:
            cause = f"{grpo.VLLM_TP} is {size}, which does not divide the world size, {gpus}."
            sizes = setting(grpo.VLLM_TP, *nearest_first(divisors(gpus), size))
            yield error(grpo.VLLM_TP, cause, sizes, gpu_counts(gpus, size))


def mesh_findings(options: Options) -> Iterator[Finding]:
    """accelerate's device mesh must cover the world size. DeepSpeed's Ulysses builds its own groups."""
    sizes = {key: options.split(key) for key in _MESH.values()}
    total = math.prod(sizes.values())
    if total > 1 and sizes[_MESH["sp"]] == 1 and total != (gpus := options.size(GPUS)):
        key = max(sizes, key=lambda each: (each == _MESH["dp_shard"] and sizes[each] > 1, sizes[each]))
        cause = f"The sizes in parallelism_config multiply to {total}, not to the world size, {gpus}."
        fitting = [gpus * sizes[key] // total] * (gpus * sizes[key] % total == 0)
        yield error(key, cause, setting(key, *fitting), setting(GPUS, total))
