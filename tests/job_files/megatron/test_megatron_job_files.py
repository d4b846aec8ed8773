"""The commands on small Megatron scripts of the kinds that people launch."""

import json
from pathlib import Path

from dsbatch.job_files.megatron.arguments import LAYOUT
from tests.job_files.megatron.launches import checked

CASES = Path(__file__).parent / "job-files"


def error_of(case):
    [(error, _)] = checked((CASES / case / "run.sh").read_text()).errors
    return error


def test_a_layout_with_too_few_layers():
    error = error_of("megatron-layout-count")
    assert error.cause == "The layout has 12 decoder layers, but --num-layers is 13."
    assert error.offers == (((f"--{LAYOUT}", "Et*3|t*4|t*3|t*3L"),), (("--num-layers", 12),))


def test_recomputation_groups_that_do_not_divide_a_stage(cli, tmp_path):
    assert error_of("megatron-recompute-layers").fix == "Set --recompute-num-layers to 2 or 5."
    good = CASES / "megatron-recompute-layers/good.sh"
    assert not checked(good.read_text()).errors
    result = cli("generate", "--base", good, "--pp", 4, "-o", "new.sh")
    assert result.returncode == 1 and "--recompute-num-layers to 2 or 3" in " ".join(result.stderr.split())
    assert not (tmp_path / "new.sh").exists()


def test_only_stages_that_fit_the_gpus_are_offered():
    assert error_of("megatron-unusable-fix").fix.startswith(
        "Set --pipeline-model-parallel-size to 2, or add --decoder-last-pipeline-num-layers 6, or"
    )


def test_experts_in_ms_swift(cli):
    result = cli("check", CASES / "swift-megatron-moe/run.sh", "--json")
    [file] = json.loads(result.stdout)["files"]
    assert result.returncode == 0 and file["megatron"] == "ms-swift"
    assert file["sizes"] == {"global_batch": 16, "micro_batch": 1, "accumulation": 4, "data_parallel": 4}
    assert file["values"]["--num-experts"]["state"] == "unknown"
