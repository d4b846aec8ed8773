"""Plans for Megatron scripts, from the script's text to the report and the best script."""

import json

import pytest
from rich.console import Console

from dsbatch.cost_model.grid import Lists
from dsbatch.fit.megatron import best_script
from dsbatch.fit.megatron.best_script import script_at
from dsbatch.fit.megatron.estimate import estimate
from dsbatch.fit.megatron.layouts import recommended
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.job_file import check
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.megatron.script_file import MegatronFile
from dsbatch.records.candidates import read_candidates
from dsbatch.reports.layouts import LayoutReport
from dsbatch.units import GIB

LAUNCH = """#!/bin/bash
export CUDA_DEVICE_MAX_CONNECTIONS=1
torchrun --nnodes 1 --nproc_per_node 8 pretrain_gpt.py \\
  --hidden-size 2048 --num-attention-heads 16 --vocab-size 32000 --bf16 --global-batch-size 64 \\
  --use-distributed-optimizer --overlap-grad-reduce \\
"""
SHORT = "--seq-length 4096 --max-position-embeddings 4096"
MOE = f"""{LAUNCH} {SHORT} --num-layers 24 --swiglu --micro-batch-size 4 \\
  --num-experts 32 --moe-ffn-hidden-size 1024 --moe-router-topk 8 --expert-model-parallel-size 8"""
DENSE = f"{LAUNCH} {SHORT} --num-layers 32 --micro-batch-size 1"
PIPELINE = f"{DENSE} --pipeline-model-parallel-size 4"
LONG = f"""{LAUNCH} --num-layers 32 --micro-batch-size 1 --seq-length 65536 --max-position-embeddings 65536 \\
  --position-embedding-type rope --no-create-attention-mask-in-dataloader"""
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def plan(text, gib, assumed=None, **lists):
    return estimate(parse_script("run.sh", text, {}), None, gib * GIB, Lists(**lists), assumed or {})


def at(work, **sizes):
    sizes = {"tensor_parallel": 1, "context_parallel": 1} | sizes
    [found] = [each for each in work.candidates if sizes.items() <= each.as_dict().items()]
    return found


def printed(candidates, about, width=400):
    console = Console(width=width)
    with console.capture() as output:
        for part in LayoutReport.of(None, candidates, about).render(width):
            console.print(part)
    return output.get()


@pytest.mark.parametrize(
    ("flags", "activations", "micro_batch"),
    [
        ("", 29.3, 2),
        ("--recompute-granularity selective --recompute-modules moe layernorm", 8.4, 8),
        ("--moe-layer-recompute", 9.2, 8),
    ],
)
def test_recomputing_the_experts_lets_a_larger_micro_batch_fit(flags, activations, micro_batch):
    work = plan(f"{MOE} {flags}", 60, stages=[1])
    assert at(work, micro_batch=2).parts_bytes["activations"] / GIB == pytest.approx(activations, abs=0.06)
    assert recommended(work.candidates).micro_batch == micro_batch


def test_the_command_counts_recomputed_modules(cli, write):
    write(f"{MOE} --recompute-granularity selective --recompute-modules moe layernorm", "run.sh")
    result = cli("plan", "--config", "run.sh", "--memory", "60GiB", "--stages", 1, "--json")
    found = json.loads(result.stdout)
    best = found["recommended"]
    assert (result.returncode, best["micro_batch"], found["notes"]) == (0, 8, [])
    assert max(best["peak_bytes"]) / GIB == pytest.approx(51.0, abs=0.06)


@pytest.mark.parametrize(
    "split",
    ["--pipeline-model-parallel-layout 'Et*20|t*4|t*4|t*4L'", "--decoder-first-pipeline-num-layers 20"],
)
def test_both_spellings_of_an_uneven_split_need_the_same_memory(cli, write, split):
    write(f"{PIPELINE} {split}", "run.sh")
    result = cli("plan", "--config", "run.sh", "--memory", "24GiB", "--stages", 4, "--micro-batches", 1)
    rows = [line.split()[1:] for line in result.stdout.splitlines()]
    assert ["1", "4", "1", "2", "1", "32", "9%", "6.0", "6.0", "21.2", "36.4", "over"] in rows
    assert result.returncode == 1 and "None fits" in result.stdout and "ignore" not in result.stdout


def test_context_parallelism_is_found_and_written(cli, write, tmp_path):
    write(LONG, "run.sh")
    result = cli("plan", "--config", "run.sh", "--memory", "56GiB", "-o", "p", "--json")
    best = json.loads(result.stdout)["recommended"]
    assert (best["tensor_parallel"], best["stages"], best["context_parallel"]) == (1, 1, 4)
    assert "--context-parallel-size 4" in (tmp_path / "p/best.sh").read_text()
    [file] = json.loads(cli("check", "p/best.sh", "--json").stdout)["files"]
    assert file["ok"] and file["sizes"]["data_parallel"] == 2
    assert "TP 1, PP 1, CP 4, micro-batch 1" in printed(*read_candidates(tmp_path / "p"))


@pytest.mark.parametrize(
    ("text", "assumed", "sizes"),
    [
        (LONG, {}, {1, 2, 4, 8}),
        (DENSE, {}, {1, 2, 4}),
        (f"{DENSE} --context-parallel-size 8", {}, {1, 2, 4, 8}),
        (f"{LONG} --transformer-impl local", {}, {1}),
        (f"{LONG} --context-parallel-size 2 --cp-comm-type a2a", {}, {2}),
        (LONG.replace("pretrain_gpt", "pretrain_bert"), {}, {1}),
        (LONG, {"context-parallel-size": "2"}, {2}),
    ],
)
def test_the_context_parallel_sizes_that_are_tried(text, assumed, sizes):
    assert {each.context_parallel for each in plan(text, 80, assumed).candidates} == sizes


def test_a_flag_that_could_raise_the_peak_rules_out_a_recommendation(cli, write, tmp_path):
    write(f"{DENSE} --fp8-format hybrid", "run.sh")
    command = ("plan", "--config", "run.sh", "--memory", "80GiB", "--json")
    result = cli(*command, "-o", "p")
    found = json.loads(result.stdout)
    assert (result.returncode, found["recommended"], found["uncounted_flags"]) == (1, None, ["fp8-format"])
    assert not (tmp_path / "p/best.sh").exists()
    text = printed(*read_candidates(tmp_path / "p"))
    assert "does not count --fp8-format" in text and "--set fp8-format=false" in text
    assert "Recommended" not in text and "None fits" not in text
    result = cli(*command, "--set", "fp8-format=false")
    assert result.returncode == 0 and "--set changes --fp8-format only in the estimates" in result.stdout


def test_a_flag_that_can_only_lower_the_peak_gets_a_note():
    work = plan(f"{DENSE} --use-precision-aware-optimizer", 80)
    assert (
        recommended(work.candidates) and "--use-precision-aware-optimizer may save" in work.about["notes"][0]
    )


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (DENSE, {FULL, "--sequence-parallel"}),
        (
            f"{DENSE} --sequence-parallel --recompute-activations",
            {"full recomputation in place of selective"},
        ),
        (f"{DENSE} --sequence-parallel {FULL}", set()),
    ],
)
def test_only_flags_that_the_script_lacks_are_advised(text, advice):
    work = plan(text, 2, stages=[1])
    assert set(work.about["savings"]) == advice
    said = printed(work.candidates, work.about).partition("None fits")[2]
    assert "Use more GPUs" in said and not [word for word in text.split() if "--" in word and word in said]


@pytest.mark.parametrize(
    "text",
    [
        LONG,
        f"{LONG} --context-parallel-size 8 --sequence-parallel",
        f"{MOE} --sequence-parallel --moe-layer-recompute",
        f"{PIPELINE} --pipeline-model-parallel-layout 'Et*11|(t*3|)*6t*3L'",
        f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 2",
    ],
)
def test_each_recommended_script_passes_check(text):
    found = [(work, recommended(work.candidates)) for work in (plan(text, gib) for gib in (20, 32, 56, 200))]
    assert found[-1][1]
    for work, best in (each for each in found if each[1]):
        verdict = check(MegatronFile(script_at(work.script, 8, best)[0]), Layout(None))
        assert not verdict.errors and verdict.sizes.data_parallel == best.data_parallel
        arguments = verdict.job.source.arguments
        assert (arguments.tp, arguments.cp) == (best.tensor_parallel, best.context_parallel)


def test_a_script_that_fails_check_at_any_layout_is_not_recommended():
    work = plan(f"{DENSE} --fp16", 80, stages=[1])
    assert not recommended(work.candidates)
    assert "--fp16 and --bf16 are mutually exclusive" in printed(work.candidates, work.about)


def test_a_layout_that_is_valid_only_with_set_is_passed_over():
    work = plan(DENSE.replace("--num-layers 32", "--num-layers 30"), 200, {"num-layers": "32"}, stages=[4])
    assert not recommended(work.candidates) and "dsbatch check" in at(work, micro_batch=1).excluded


def test_the_next_layout_is_recommended_if_check_fails_the_first(monkeypatch):
    def errors(script, gpus, candidate):
        return [Finding("error", ("x",), "Cause.", "Fix.")] * (candidate.data_parallel == 8)

    monkeypatch.setattr(best_script, "_errors_once_edited", errors)
    assert recommended(plan(DENSE, 80).candidates).data_parallel == 4


def test_a_record_without_the_newer_fields_opens(write, tmp_path):
    old = {"stages": 2, "micro_batch": 1, "global_batch": 8, "data_parallel": 1, "accumulation": 8}
    old |= {"tensor_parallel": 1, "idle_share": 0.1, "peak_bytes": [GIB] * 2, "budget_bytes": [2 * GIB] * 2}
    write(
        {"format": 1, "kind": "estimate", "script": "a.sh", "gpus": 2, "candidates": [old]}, "candidates.json"
    )
    text = printed(*read_candidates(tmp_path))
    assert "Recommended: TP 1, PP 2, micro-batch 1" in text and "CP" not in text
