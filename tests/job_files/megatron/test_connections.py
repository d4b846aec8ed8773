import pytest

from tests.job_files.megatron.launches import checked

NAME = "CUDA_DEVICE_MAX_CONNECTIONS"
RUN = "torchrun --nproc_per_node 8 pretrain_gpt.py --micro-batch-size 1"
SPLIT = f"{RUN} --tensor-model-parallel-size 2"
SWIFT = "NPROC_PER_NODE=8 megatron sft --tensor_model_parallel_size 2"
SLIME = "python train.py --rollout-batch-size 8 --context-parallel-size 2"


def levels(text, **environment):
    return [each.level for each, _ in checked(text, **environment).findings if NAME in each.cause]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (RUN, []),
        (SPLIT, ["warning"]),
        (f"{RUN} --context-parallel-size 2", ["warning"]),
        (f"export {NAME}=1\n{SPLIT}", []),
        (f"{NAME}=1\n{SPLIT}", ["warning"]),
        (f"export {NAME}=8\n{SPLIT}", ["warning"]),
        (f"export {NAME}=$1\n{SPLIT}", []),
        (f"{SPLIT} --use-megatron-fsdp", []),
        (f"export {NAME}=1\n{RUN} --use-torch-fsdp2", ["error"]),
        (SWIFT, []),
        (f"{SWIFT} --use_megatron_fsdp true", ["warning"]),
        (f"ray job submit --runtime-env-json='{{}}' -- {SLIME}", ["warning"]),
        (f"""ray job submit --runtime-env-json='{{"env_vars": {{"{NAME}": "1"}}}}' -- {SLIME}""", []),
    ],
)
def test_the_variable_is_an_error_only_where_no_gpu_would_start(text, expected):
    assert levels(text) == expected


def test_the_callers_environment_can_supply_it():
    assert not levels(SPLIT, **{NAME: "1"})
