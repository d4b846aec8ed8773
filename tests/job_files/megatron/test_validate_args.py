"""`check` against `validate_args` of a current megatron-core, on launches that are drawn from a seed."""

import json
import os
import random
import shlex
import subprocess
import sys

import pytest

from dsbatch.job_files.findings import GPUS
from tests.job_files.megatron.launches import MEGATRON, messages, text_of
from tests.launched.harness import ROOT, current_megatron

LAUNCHES = int(os.environ.get("DSBATCH_TEST_SCRIPTS", 600))
BASE = {
    GPUS: 8,
    "--num-layers": 12,
    "--hidden-size": 96,
    "--num-attention-heads": 12,
    "--seq-length": 48,
    "--max-position-embeddings": 48,
    "--micro-batch-size": 1,
    "--global-batch-size": 96,
    "--train-iters": 10,
    "--lr": 0.1,
    "--mock-data": True,
    "--tokenizer-type": "NullTokenizer",
    "--vocab-size": 128,
    "--bf16": True,
    "--no-gradient-accumulation-fusion": True,
}
CHANGES = [
    {GPUS: [1, 2, 4, 6, 16, 24]},
    *[{"--tensor-model-parallel-size": [2, 2, 3, 4, 8]}] * 3,
    *[{"--pipeline-model-parallel-size": [2, 2, 3, 4, 8]}] * 4,
    {"--context-parallel-size": [2, 3, 4]},
    {"--micro-batch-size": [2, 3, 5], "--global-batch-size": [24, 30, 96, 120]},
    {"--eval-micro-batch-size": [1, 2, 5], "--eval-global-batch-size": [False, 24, 30]},
    {"--num-layers": [4, 10, 14, 16, 22]},
    {"--num-attention-heads": [2, 6, 8, 10]},
    {"--ffn-hidden-size": [96, 192]},
    {"--group-query-attention": [True], "--num-query-groups": [1, 2, 3, 4, 5]},
    {"--seq-length": [30, 36, 64]},
    {"--sequence-parallel": [True]},
    {"--num-layers-per-virtual-pipeline-stage": [1, 2, 3]},
    {"--num-virtual-stages-per-pipeline-rank": [1, 2, 3]},
    {"--no-overlap-p2p-communication": [True]},
    {
        "--decoder-first-pipeline-num-layers": [False, 2, 3],
        "--decoder-last-pipeline-num-layers": [False, 2, 6],
    },
    {
        "--account-for-embedding-in-pipeline-split": [True, False],
        "--account-for-loss-in-pipeline-split": [True],
    },
    {"--pipeline-model-parallel-layout": ["Et*6|t*6L", "E(t*3|)*3t*3L", "Et|t*10L", "E|t*6|t*6|L"]},
    {
        "--recompute-granularity": ["full", "full", "selective"],
        "--recompute-method": [False, "uniform", "block"],
        "--recompute-num-layers": [False, 1, 1, 2, 5],
    },
    {"--distribute-saved-activations": [True]},
    *[
        {
            "--num-experts": [2, 4, 6],
            "--expert-model-parallel-size": [1, 2, 4],
            "--expert-tensor-parallel-size": [False, 1, 2],
            "--disable-bias-linear": [True, True, False],
            "--sequence-parallel": [True, True, False],
        }
    ]
    * 2,
    {"--use-distributed-optimizer": [True, False], "--num-distributed-optimizer-instances": [1, 2, 3]},
    {
        "--use-distributed-optimizer": [True, False],
        "--overlap-grad-reduce": [True, False],
        "--overlap-param-gather": [True],
    },
]
NOT_AT_START = (
    "--num-distributed-optimizer-instances",  # It fails while the process groups are made.
    "Experts train under tensor parallelism only",  # It fails in the first forward pass.
    "for -1 other stages",  # With one stage, Megatron builds another number of layers than --num-layers.
    "megatron-core 0.16 indexes past the last layer",  # A script does not tell its version.
)


def drawn(generator):
    flags = dict(BASE)
    for change in generator.sample(CHANGES, generator.randint(1, 4)):
        flags |= {flag: generator.choice(values) for flag, values in change.items()}
    return flags


@pytest.mark.launches
def test_check_refuses_what_megatron_does():
    generator = random.Random(int(os.environ.get("DSBATCH_TEST_SEED", 0)))
    launches = [drawn(generator) for _ in range(LAUNCHES)]
    given = [(flags[GPUS], shlex.split(text_of("", flags))) for flags in launches]
    result = subprocess.run(
        [sys.executable, "-m", "tests.job_files.megatron.validated"],
        input=json.dumps(given),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*current_megatron(), ROOT]))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    refusals = json.loads(result.stdout.splitlines()[-1])
    assert 0.2 < refusals.count(None) / LAUNCHES < 0.8
    differences = []
    for flags, refusal in zip(launches, refusals, strict=True):
        errors = messages(text_of(MEGATRON, flags))
        is_early = any(not any(words in error for words in NOT_AT_START) for error in errors)
        if (refusal and not errors) or (is_early and not refusal):
            changed = {flag: value for flag, value in flags.items() if value not in (BASE.get(flag), False)}
            differences.append((refusal, errors, changed))
    assert not differences
