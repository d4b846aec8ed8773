"""LLaMA-Factory, whose settings are the Trainer's arguments and its own."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from dsbatch.job_files.scripts.launcher import Role, Way, on_nodes, visible_devices
from dsbatch.job_files.shell.state import Call
from dsbatch.job_files.shell.text import Text
from dsbatch.job_files.tools import start_up
from dsbatch.job_files.tools.base import Rule
from dsbatch.job_files.tools.options import Options
from dsbatch.job_files.tools.trainer import AUTOTP, MICRO, Trainer

_MEGATRON_KEYS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")


class LlamaFactory(Trainer):
    name = "LLaMA-Factory"
    program = r"(^|/)(llamafactory-cli|lmf|llamafactory\.cli) train$|llamafactory[./]launcher(\.py)? "
    split_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {"tp": (AUTOTP,), "cp": ("hyper_parallel_cp_size",)}
    other_sizes = ()
    world_keys = ("ray_num_workers",)
    converts_text = False

    def claims(self, options: Options) -> bool:
        has_own_key = any(map(options.has, ("stage", "finetuning_type", "template")))
        return has_own_key and options.has("model_name_or_path")

    def refusal(self, options: Options) -> str | None:
        is_for_training = any(map(options.has, ("stage", "do_train", "dataset", MICRO))) or options.is_open
        if not is_for_training or options.has("export_dir"):
            return "is for inference or export with LLaMA-Factory, and has no batch. Give a training job."
        is_forced = any(options.environment.get(name) for name in ("USE_MCA", "USE_MEGATRON_BRIDGE"))
        if is_forced or any(map(options.has, _MEGATRON_KEYS)):
            return (
                "is for LLaMA-Factory's Megatron backend, whose rules dsbatch does not know. Edit it by hand."
            )
        return super().refusal(options)

    def start_up_rules(self) -> Sequence[Rule]:
        return *super().start_up_rules(), start_up.llamafactory_findings

    def own_ways(self, call: Call, words: Sequence[Text]) -> Sequence[Way]:
        nodes, per_node = call.environment.get("NNODES"), call.environment.get("NPROC_PER_NODE")
        if not per_node and (devices := visible_devices(call)):
            return [on_nodes(nodes, devices, Role.DEVICES)]
        return [on_nodes(nodes, per_node or call.environment.get("SLURM_GPUS_ON_NODE"))]

    def is_grpo(self, options: Options) -> bool:
        return False
