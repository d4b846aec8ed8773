"""Megatron's own trainer on one GPU, from micro-batch 1 with full recomputation, monitored and unmodified.

Each run is `python -m dsbatch.gpu_check.megatron RECORDS FLAGS...`, where RECORDS is "-" for no monitor.
"""

import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from statistics import median

import dsbatch
from dsbatch.errors import DsbatchError
from dsbatch.gpu_check.megatron_import import import_trainer
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.launching.launcher import free_port
from dsbatch.records.step_log import read_steps

WITHOUT_EXTENSIONS = """
    --transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
    --no-persist-layer-norm --no-bias-gelu-fusion --no-one-logger --tokenizer-type NullTokenizer --mock-data
"""
"""With these flags Megatron needs no Transformer Engine, no Apex and no files."""
_JOB = """
    --micro-batch-size 1 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
    --lr 1e-4 --lr-decay-style constant --hidden-dropout 0 --attention-dropout 0 --eod-mask-loss
    --num-workers 0 --log-interval 1 --eval-iters 0 --eval-interval 1000
"""
_SMALL = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --vocab-size 127 --global-batch-size 4
"""
_FULL = """
    --num-layers 12 --hidden-size 1024 --num-attention-heads 16 --seq-length 512 --max-position-embeddings 512
    --vocab-size 32767 --global-batch-size 32 --bf16
"""
_ITERATION = re.compile(r"elapsed time per iteration \(ms\): ([\d.]+).*? lm loss: (\S+)")
_TIMED_STEPS = 5


def pretrain(setup: CheckSetup) -> CheckResult:
    package = find_spec("megatron")
    if not (package and PathFinder.find_spec("training", package.submodule_search_locations)):
        return CheckResult("skipped", "it needs a megatron-core that has megatron.training, such as 0.21")
    if not setup.is_cuda:
        return CheckResult("skipped", "Megatron's trainer needs a GPU")
    records = setup.folder / "megatron"
    plain = _iterations(setup, "-", 6 if setup.is_small else 15)
    monitored = _iterations(setup, str(records), 6 if setup.is_small else 70)
    error = max(abs(ours / theirs - 1) for (_, ours), (_, theirs) in zip(monitored, plain, strict=False))
    if not error <= 0.01:
        return CheckResult("failed", f"the losses differ from the unmodified job's by {error:.1%}")
    plain_ms, monitored_ms = (median(ms for ms, _ in run[-_TIMED_STEPS:]) for run in (plain, monitored))
    steps = read_steps(records)
    return CheckResult.against_target(
        setup,
        plain_ms / monitored_ms >= 1.5,
        f"{plain_ms / monitored_ms:.2f} times the unmodified job's speed",
        "1.5",
        loss_error=error,
        micro_batches=[step.micro_batch for step in steps],
        checkpointed_layers=[step.checkpointed_layers for step in steps],
    )


def _iterations(setup: CheckSetup, records: str, count: int) -> list[tuple[float, float]]:
    """Each iteration's milliseconds and loss, from Megatron's log."""
    flags = f"{WITHOUT_EXTENSIONS} {_JOB} {_SMALL if setup.is_small else _FULL} --train-iters {count}"
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    if setup.is_small:
        variables["TORCHDYNAMO_DISABLE"] = "1"
    command = [sys.executable, "-m", __name__, records, *flags.split()]
    ended = subprocess.run(
        command, env=os.environ | variables, cwd=setup.folder, stdout=subprocess.PIPE, text=True
    )
    iterations = [(float(ms), float(loss)) for ms, loss in _ITERATION.findall(ended.stdout)]
    if ended.returncode or len(iterations) != count:
        raise DsbatchError(f"Megatron exited {ended.returncode} after {len(iterations)} iterations.")
    return iterations


if __name__ == "__main__":
    import_trainer()
    if (output_dir := sys.argv.pop(1)) != "-":
        dsbatch.attach_pretrain(output_dir=output_dir)
    import_module("dsbatch.gpu_check.pretrain_job").train()
