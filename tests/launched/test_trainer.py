"""What `check` and `generate` say of Hugging Face jobs, against a real Trainer on two ranks."""

import json
import re

import pytest

from dsbatch.job_files.deepspeed.checking import check
from dsbatch.job_files.deepspeed.trainer import TrainerFlags
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.syntax.document import Document
from tests.launched.harness import Cases
from tests.oracle import triple

G, M, A = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
REST = {
    "zero_optimization": {"stage": 1},
    "gradient_clipping": "auto",
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
}
AUTO = {G: "auto", M: "auto", A: "auto"}
# Each was written for 8 GPUs with micro-batch 3 and accumulation 1.
GENERATED = {
    "auto": (AUTO, ["--from-gpus", "8", "--per_device_train_batch_size", "3"]),
    "resolved": (AUTO, ["--global-batch", "24", "--max-micro-batch", "3", "--resolve-auto"]),
    "numbers": ({G: 24, M: 3, A: 1}, []),
    "no accumulation": ({G: "auto", M: "auto"}, ["--global-batch", "24", "--max-micro-batch", "3"]),
}
CHECKED = {"differing": {G: 8, M: "auto", A: "auto"}, "unsaid": {M: "auto"}}
FLAGS = TrainerFlags(2, 4)


def trained(file, flags):
    (file.parent / "flags.json").write_text(json.dumps(["--deepspeed", str(file), *str(flags).split()]))
    return Cases("trainer", file.parent)["train"]


def verdict(config, flags=FLAGS):
    return check(Document("", json.dumps(config), config), Layout(2), flags)


@pytest.mark.parametrize("name", GENERATED)
def test_the_trainer_runs_the_generated_file_with_the_printed_flags(cli, write, name):
    sizes, arguments = GENERATED[name]
    file = write(sizes | REST)
    printed = cli("generate", "--base", file, "--gpus", 2, "--in-place", *arguments).stdout
    flags = re.search("Trainer, pass (.*)", printed)[1]
    assert trained(file, flags) == {"sizes": [24, 3, 4], "samples_on_this_rank": 24}


def test_the_trainer_stops_where_check_says_it_will(write):
    assert verdict(CHECKED["differing"] | REST).errors
    assert "train_batch_size=8" in trained(write(CHECKED["differing"] | REST), FLAGS)["error"]


def test_a_file_with_no_accumulation_gets_what_check_warns_of(write):
    assert any(
        "tells DeepSpeed 1, not 4" in each.cause for each in verdict(CHECKED["unsaid"] | REST).findings
    )
    assert trained(write(CHECKED["unsaid"] | REST), FLAGS)["sizes"][2] == 1


def test_autotp_ranks_count_as_they_do_in_a_real_engine(tmp_path):
    config, sizes = Cases("trainer", tmp_path)["autotp"]
    assert list(triple(verdict(config, None).sizes)) == sizes
