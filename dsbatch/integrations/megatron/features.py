"""What a Megatron job's settings rule out: other sizes, other recomputation, or a replay."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dsbatch.policy.loss_kinds import APPROXIMATE

_FIXING = (
    *("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph", "fp8", "fp4", "quant_recipe"),
    *("use_kitchen", "use_megatron_fsdp", "use_torch_fsdp2", "overlap_moe_expert_parallel_comm"),
    *("cpu_offloading", "fine_grained_activation_offloading", "moe_paged_stash", "perform_rl_step"),
    *("tensor_parallel_num_weight_shards", "expert_tensor_parallel_num_weight_shards", "modelopt_enabled"),
)
"""With any of these, dsbatch only measures."""
_OF_ONE_SHAPE = (
    *("tp_comm_overlap", "symmetric_ar_type", "moe_enable_routing_replay", "variable_seq_lengths"),
    *("sft", "sequence_packing_scheduler", "use_varlen_dataset", "dataloader_inter_document_masking"),
    *("dynamic_context_parallel", "hybrid_context_parallel", "check_for_spiky_loss"),
    *("logits_save_dir", "logits_save_directory", "logits_load_dir", "logits_load_directory"),
    *("save_activations_interval", "save_dgrads_interval", "save_tokens_per_expert_interval"),
    *("tensor_metrics", "moe_routing_trace_path"),
)
_OF_A_MICRO_BATCH = "moe_expert_capacity_factor", "moe_expert_rank_capacity_factor"
_OF_A_MICRO_BATCH_IN_ANY_MODEL = "mtp_num_layers", "dsa_indexer_loss_coeff"
_BY_SAMPLE_OR_TOKEN = "none", "seq_aux_loss"
_ONLY_LOSSES = "aux_loss", "global_aux_loss"
"""These ways to balance the experts do nothing at a coefficient of 0."""
_OWN_RECOMPUTATION = (
    *("mtp_num_layers", "moe_layer_recompute", "moe_shortcut_connection", "moe_enable_routing_replay"),
    *("enable_mhc_connections", "wide_residual", "experimental_attention_variant", "delay_wgrad_compute"),
    *("num_microbatches_with_partial_activation_checkpoints", "save_activations_interval"),
    *("save_dgrads_interval", "save_tokens_per_expert_interval", "logits_save_dir", "logits_save_directory"),
    "moe_routing_trace_path",
)
_NO_REPLAY_ABOVE_ONE = (
    *("pipeline_model_parallel_size", "context_parallel_size", "expert_model_parallel_size"),
    "num_distributed_optimizer_instances",
)
"""No rank can complete a send or an all-to-all for another."""
_NO_REPLAY = (
    *_OF_ONE_SHAPE,
    *("moe_shared_expert_overlap", "delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad"),
    *("defer_embedding_wgrad_compute", "nccl_ub", "ddp_reduce_scatter_with_fp32_accumulation"),
    *("reduce_scatter_with_fp32_accumulation", "mtp_num_layers", "dsa_indexer_loss_coeff"),
    *("qk_clip", "log_max_attention_logit"),
)
_FLAGS = {
    "fp8": "--fp8-format",
    "fp4": "--fp4-format",
    "quant_recipe": "--te-precision-config-file",
    "cpu_offloading": "--cpu-offloading-num-layers",
    "modelopt_enabled": "ModelOpt",
    "nccl_ub": "--use-nccl-ub",
}


class Features(NamedTuple):
    is_fixed: bool
    """True if dsbatch may only measure."""
    obstacle: str | None
    """Why the micro-batch must stay, and the way out."""
    keeps_recomputation: bool
    no_replay: str | None
    """The flag with which an OOM cannot be replayed."""


class JobSettings:
    """A job's settings, from the first of its configs and parsed flags that has each."""

    def __init__(self, *owners: Any) -> None:
        self._owners = owners

    def __getitem__(self, name: str) -> Any:
        values = (getattr(owner, name, None) for owner in self._owners)
        return next((value for value in values if value is not None), None)

    def first_on(self, names: Sequence[str]) -> str | None:
        """The flag of the first that is turned on."""
        return next((flag_of(name) for name in names if self._is_on(name)), None)

    def _is_on(self, name: str) -> bool:
        value = self[name]
        if name.endswith("weight_shards"):  # By default there is one for each tensor-parallel rank.
            return (self["gtp_weight_remat_size"] or 1) * (self["expert_gtp_weight_remat_size"] or 1) > 1
        if name == "tensor_metrics":  # Those of the weights and their gradients are taken after the passes.
            return any("-param-" not in metric and "-wgrad-" not in metric for metric in value or ())
        return bool(value) and value != "none"


def flag_of(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def only_measured(cause: str) -> Features:
    return Features(
        is_fixed=True,
        obstacle=f"it only measures a job with {cause}.",
        keeps_recomputation=True,
        no_replay=cause,
    )


def features_of(settings: JobSettings, loss_kind: str) -> Features:
    if flag := settings.first_on(_FIXING):
        return only_measured(flag)
    has_experts = bool(settings["num_moe_experts"])
    flex = (
        "--moe-token-dispatcher-type flex"
        if has_experts and settings["moe_token_dispatcher_type"] == "flex"
        else None
    )
    is_chunkwise = settings["linear_cp_mode"] == "chunkwise" and (settings["context_parallel_size"] or 1) > 1
    chunkwise = "--linear-cp-mode chunkwise" if is_chunkwise else None
    obstacle = None
    if flag := settings.first_on(_OF_ONE_SHAPE) or flex or chunkwise:
        obstacle = f"{flag} needs the micro-batches as they were loaded."
    elif loss_kind != "approximate" and (flag := next(_mixing_flags(settings), None)):
        obstacle = f"{flag} makes the gradient depend on the micro-batch. {APPROXIMATE}"
    keeps_recomputation = (
        bool(settings.first_on(_OWN_RECOMPUTATION))
        or settings["recompute_granularity"] == "selective"  # It is fixed when the layers are built.
        or (has_experts and "quantile_balancing" in _listed(settings["moe_router_load_balancing_type"]))
    )
    return Features(False, obstacle, keeps_recomputation, flex or _without_replay(settings))


def _mixing_flags(settings: JobSettings) -> Iterator[str]:
    if flag := settings.first_on(_OF_A_MICRO_BATCH_IN_ANY_MODEL):
        yield flag
    if not settings["num_moe_experts"]:
        return
    if flag := settings.first_on(_OF_A_MICRO_BATCH):
        yield flag
    has_coefficient = any(_listed(settings["moe_aux_loss_coeff"]))
    for kind in _listed(settings["moe_router_load_balancing_type"]):
        if kind not in _BY_SAMPLE_OR_TOKEN and (has_coefficient or kind not in _ONLY_LOSSES):
            yield f"--moe-router-load-balancing-type {kind}"


def _without_replay(settings: JobSettings) -> str | None:
    for name in _NO_REPLAY_ABOVE_ONE:
        if (settings[name] or 1) > 1:
            return f"{flag_of(name)} {settings[name]}"
    if settings["overlap_param_gather"] and not settings["use_distributed_optimizer"]:
        return "--overlap-param-gather and a layer-wise optimizer"
    return settings.first_on(_NO_REPLAY)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
