"""The names that DeepSpeed reads outside the sections that the schema describes key by key."""

from dsbatch.job_files.syntax.document import KeyPath

SETTINGS = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("managed_gradient_accumulation", "steps_per_print", "dump_state", "disable_python_gc"),
    *("disable_allgather", "communication_data_type", "seq_parallel_communication_data_type"),
    *("prescale_gradients", "gradient_predivide_factor", "gradient_allreduce_op", "gradient_clipping"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "wall_clock_breakdown"),
    *("memory_breakdown", "use_data_before_expert_parallelism", "dataloader_drop_last", "log_level"),
    *("deterministic_mode", "vocabulary_size", "sequence_parallel_size", "data_parallel_size"),
)
"""The top-level keys that hold one value."""
SECTIONS = (
    *("optimizer", "scheduler", "zero_optimization", "fp16", "bf16", "bfloat16", "torch_autocast"),
    *("activation_checkpointing", "comms_logger", "tensorboard", "wandb", "csv_monitor", "comet"),
    *("flops_profiler", "autotuning", "hybrid_engine", "pipeline", "low_precision", "quantization"),
    *("hifloat8", "data_efficiency", "checkpoint", "data_types", "aio", "datastates_ckpt", "compile"),
    *("weight_quantization", "timers", "tensor_parallel", "expert_parallel", "dsbatch"),
)
LENIENT_SECTIONS: dict[KeyPath, tuple[str, ...]] = {
    ("optimizer",): ("type", "params", "legacy_fusion"),
    ("scheduler",): ("type", "params"),
    ("torch_autocast",): ("enabled", "dtype", "lower_precision_safe_modules"),
    ("activation_checkpointing",): (
        *("partition_activations", "contiguous_memory_optimization", "cpu_checkpointing"),
        *("number_checkpoints", "profile", "synchronize_checkpoint_boundary"),
    ),
    ("flops_profiler",): (
        *("enabled", "recompute_fwd_factor", "profile_step", "module_depth", "top_modules", "detailed"),
        "output_file",
    ),
    ("pipeline",): (
        *("stages", "partition", "seed_layers", "activation_checkpoint_interval", "pipe_partitioned"),
        *("grad_partitioned", "use_reentrant"),
    ),
    ("data_efficiency",): ("enabled", "seed", "data_sampling", "data_routing"),
    ("checkpoint",): (
        *("tag_validation", "load_universal", "universal_skip_expert_fp32", "use_node_local_storage"),
        *("parallel_write", "checkpoint_serialization", "writer"),
    ),
    ("data_types",): ("grad_accum_dtype", "param_dtype", "buffer_dtype", "keep_in_fp32_modules"),
    ("aio",): (
        *("block_size", "queue_depth", "intra_op_parallelism", "single_submit", "overlap_events"),
        "use_gds",
    ),
    ("timers",): ("throughput",),
}
"""The keys of the sections in which DeepSpeed ignores any other key."""
STRICT_SECTIONS: dict[KeyPath, tuple[str, ...]] = {
    ("comms_logger",): ("enabled", "prof_all", "prof_ops", "verbose", "debug"),
    ("hybrid_engine",): (
        *("enabled", "max_out_tokens", "inference_tp_size", "release_inference_cache", "pin_parameters"),
        *("tp_gather_partition_size", "enable_graph_capture", "enable_cuda_graph"),
    ),
    ("timers", "throughput"): ("enabled", "synchronized"),
}
"""The keys of the sections in which DeepSpeed refuses any other key."""

OWN_OPTIMIZERS = ("Adam", "AdamW", "Adagrad", "Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD")
"""DeepSpeed takes these in upper or lower case, and PyTorch's only as they are spelled."""
REMOVED_OPTIMIZERS = ("OneBitAdam", "ZeroOneAdam", "OneBitLamb")
TORCH_OPTIMIZERS = (
    *("SGD", "ASGD", "Adadelta", "Adafactor", "Adamax", "LBFGS", "NAdam", "RAdam", "RMSprop", "Rprop"),
    "SparseAdam",
)
OPTIMIZER_PARAMS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "torch_adam"),
    *("adam_w_mode", "adamw_mode", "bias_correction", "max_coeff", "min_coeff", "fused", "foreach"),
)
"""The common ones. Each optimizer has others of its own."""

_WARMUP = ("warmup_num_steps", "warmup_type", "last_batch_iteration")
OWN_SCHEDULERS = {
    "WarmupLR": ("warmup_min_lr", "warmup_max_lr", *_WARMUP),
    "WarmupDecayLR": ("total_num_steps", "warmup_min_lr", "warmup_max_lr", *_WARMUP),
    "WarmupCosineLR": ("total_num_steps", "warmup_min_ratio", "cos_min_ratio", *_WARMUP),
    "OneCycle": (
        *("cycle_min_lr", "cycle_max_lr", "decay_lr_rate", "cycle_first_step_size", "cycle_second_step_size"),
        *("cycle_first_stair_count", "cycle_second_stair_count", "decay_step_size", "cycle_momentum"),
        *("cycle_min_mom", "cycle_max_mom", "decay_mom_rate", "last_batch_iteration"),
    ),
    "LRRangeTest": (
        *("lr_range_test_min_lr", "lr_range_test_step_size", "lr_range_test_step_rate"),
        *("lr_range_test_staircase", "last_batch_iteration"),
    ),
}
"""DeepSpeed's schedulers, with all their parameters."""
TORCH_SCHEDULERS = (
    *("LambdaLR", "MultiplicativeLR", "StepLR", "MultiStepLR", "ConstantLR", "LinearLR", "ExponentialLR"),
    *("SequentialLR", "PolynomialLR", "CosineAnnealingLR", "ChainedScheduler", "ReduceLROnPlateau"),
    *("CyclicLR", "CosineAnnealingWarmRestarts", "OneCycleLR"),
)
WARMUP_TYPES = ("log", "linear")
COMMUNICATION_TYPES = ("fp32", "fp16", "bf16")
