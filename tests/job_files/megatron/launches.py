"""Launch scripts built from flags, and what `check` says of them."""

import shlex

from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.job_file import check
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.megatron.script_file import MegatronFile

MEGATRON = "CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nproc_per_node {} pretrain_gpt.py"
SWIFT = "NPROC_PER_NODE={} megatron rlhf --model some-org/model"
SLIME = "CUDA_DEVICE_MAX_CONNECTIONS=1 python3 train.py --actor-num-gpus-per-node {}"


def text_of(launch, flags):
    """`flags` has the form of an offer: `gpus`, and flags with their dashes. False leaves a flag out."""
    words = [launch.format(flags[GPUS])]
    for flag, value in flags.items():
        if flag != GPUS and value is not False:
            words += [flag] if value is True else [flag, shlex.quote(str(value))]
    return " ".join(words)


def checked(text, **environment):
    return check(MegatronFile(parse_script("run.sh", text, environment)), Layout(None))


def messages(text, level="error", **environment):
    return [each.message for each, _ in checked(text, **environment).findings if each.level == level]
