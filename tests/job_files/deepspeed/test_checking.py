import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.errors import UnreadableError
from dsbatch.job_files.deepspeed.checking import check
from dsbatch.job_files.deepspeed.trainer import TrainerFlags, auto_paths
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.syntax.hjson_syntax import parse_hjson
from dsbatch.job_files.syntax.reading import read_document
from tests.oracle import deepspeed_sizes, triple

G, M, A = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def verdict(config, gpus, flags=None, **splits):
    text = config if isinstance(config, str) else json.dumps(config, indent=2)
    return check(parse_hjson("ds.json", text), Layout(gpus, **splits), flags)


def said(result, level):
    return " | ".join(finding.message for finding in result.findings if finding.level == level)


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


@given(
    st.fixed_dictionaries(
        {}, optional={G: st.sampled_from([8, 24, 64, 96]), M: st.integers(0, 8), A: st.integers(0, 4)}
    ),
    st.integers(1, 8),
    st.sampled_from([{}, {"pp": 2}, {"tp": 2, "cp": 3}]),
)
def test_any_batch_keys_get_deepspeeds_verdict(config, ranks, splits):
    result = verdict(
        config, ranks * splits.get("pp", 1) * splits.get("tp", 1) * splits.get("cp", 1), **splits
    )
    assert (None if result.errors else triple(result.sizes)) == deepspeed_sizes(config, ranks)


def test_real_files_get_deepspeeds_verdict_at_every_gpu_count(shared):
    files = sorted((shared / "configs").glob("*.json"))
    assert files
    for file in files:
        try:
            document = read_document(str(file))
        except UnreadableError:
            assert deepspeed_sizes(str(file), 1) is None
            continue
        # What DeepSpeed is handed once a Trainer has filled in the sizes.
        filled = {
            key: value for key, value in document.data.items() if value != "auto" or key not in (G, M, A)
        }
        is_open = len(filled) < len(document.data)
        gpus_per_replica = document.data.get("sequence_parallel_size", 1)
        for ranks in (2, 6) if is_open else (1, 2, 3, 4, 6, 7, 8, 16, 64):
            ours = check(document, Layout(ranks * gpus_per_replica))
            theirs = deepspeed_sizes({M: 1} | filled if is_open else filled, ranks)
            assert bool(ours.errors) == (theirs is None), (file.name, ranks)
            assert is_open or ours.errors or triple(ours.sizes) == theirs, (file.name, ranks)


def test_edge_cases_get_deepspeeds_verdict_but_where_it_is_too_lenient(shared):
    stricter = {"fraction", "boolean", "placeholder outside the sizes", "ZeRO 2 with a pipeline section"}
    for row in rows(shared / "configs/EDGE_CASES.tsv"):
        text = json.loads(row["text_as_json_string"])
        data = parse_hjson("", text).data
        gpus_per_replica = data.get("sequence_parallel_size") or data.get("dsbatch", {}).get("stages", 1)
        result = verdict(text, int(row["dp"]) * gpus_per_replica)
        is_fine = row["case"] not in stricter and (row["verdict"] == "ok" or bool(auto_paths(data)))
        assert (not result.errors) == is_fine, row["case"]
        if is_fine and row["verdict"] == "ok":
            assert triple(result.sizes) == tuple(
                int(row[name]) for name in ("train_batch", "micro", "accumulation")
            )


def test_a_file_made_for_another_machine():
    [error] = verdict({G: 16, M: 1, A: 8}, 1).errors
    assert "fit 2 ranks" in error.fix
    assert triple(error.nearest[0]) == (16, 1, 16)


def test_one_rank_where_eight_were_launched():
    assert not verdict({G: 256, M: 4, A: 8}, 8).findings
    assert "fit 8 ranks. If you launched 8 but the world size is 1, the launcher" in said(
        verdict({G: 256, M: 4, A: 8}, 1), "error"
    )


def test_the_file_and_the_trainer_disagree():
    message = said(verdict({G: 8}, 8, TrainerFlags(2, 8)), "error")
    assert "The DeepSpeed config says train_batch_size 8, but the Trainer's flags give 128" in message
    assert '"auto", or pass --per_device_train_batch_size 1 --gradient_accumulation_steps 1' in message
    assert triple(verdict({G: 128, M: "auto", A: "auto"}, 8, TrainerFlags(2, 8)).sizes) == (128, 2, 8)


def test_auto_is_valid_and_listed_by_key():
    result = verdict(
        {G: 16, "gradient_clipping": "auto", "scheduler": {"params": {"warmup_num_steps": "auto"}}}, 2
    )
    assert not result.errors
    assert "gradient_clipping, scheduler.params.warmup_num_steps. The Hugging Face Trainer" in said(
        result, "note"
    )
    assert "does not fill in" in said(verdict({G: 16, "steps_per_print": "auto"}, 2), "warning")


def test_the_numbers_beside_an_auto_are_still_checked():
    assert "3 does not divide 16" in said(verdict({G: 16, M: "auto", A: "auto"}, 3), "error")


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("gradient_accumulation_step", A),
        ("gradient_accumulation_steps ", A),
        ("grad_accum_steps", A),
        ("Train-Batch-Size", G),
        ("train_bacth_size", G),
        ("global_batch_size", G),
    ],
)
def test_a_misspelt_key_gets_the_spelling_and_the_real_global_batch(key, meant):
    result = verdict({M: 4, key: 8}, 2)
    assert not result.errors
    assert f'the global batch will be 8. Did you mean "{meant}"?' in said(result, "warning")


def test_a_batch_key_in_the_wrong_section():
    assert "Move it to the top level" in said(verdict({M: 4, "optimizer": {A: 8}}, 2), "warning")


def test_other_keys_pass_through():
    others = {
        "eval_batch_size": 4,
        "max_train_batch_size": 9,
        "batch_size": 2,
        "log": "INFO",
        "mine": {"a": [1]},
    }
    assert not verdict({G: 16, **others}, 2).findings


@pytest.mark.parametrize(
    "extra",
    [
        {"dsbatch": {"stages": 4}},
        {"pipeline": {"stages": 4}},
        {"sequence_parallel_size": 4},
        {"pipe-parallel-size": 2, "model-parallel-size": 2},
    ],
)
def test_parallel_sizes_come_from_the_file_and_zero_lowers_nothing(extra):
    assert triple(verdict({G: 64, M: 4, "zero_optimization": {"stage": 1}, **extra}, 8).sizes) == (64, 4, 8)


def test_autotp_ranks_count_in_deepspeeds_rule_unless_the_script_has_a_grid():
    config = {M: 4, "tensor_parallel": {"autotp_size": 2}}
    assert (verdict(config, 8).sizes.global_batch, verdict(config, 8, tp=2).sizes.global_batch) == (32, 16)
    assert verdict(config, 3).errors


def test_stages_that_take_turns():
    assert "take turns: the pipeline bubble is 50%" in said(verdict({M: 4, A: 1}, 4, pp=2), "warning")
    assert not verdict({M: 4, A: 8}, 8, pp=4).findings


@pytest.mark.parametrize(
    ("lines", "level", "message"),
    [
        (f'"{M}": "4"', "error", 'is the text "4". Drop the quotes'),
        (f'"{M}": 2.5', "error", "Give a whole number"),
        (f'"{A}": 0', "error", "Give a whole number from 1"),
        (f'"{M}": MBSIZE', "error", "unfilled placeholder"),
        (f'"{M}": "${{BS}}"', "error", "unfilled placeholder"),
        ('"optimizer": {"params": {"lr": "1e-4"}}', "error", "Drop the quotes"),
        ('"mine": {{ value }}\n'.replace("{{ value }}", '"{{ value }}"'), "warning", "unfilled placeholder"),
        (f'"{G}": 32', "error", "duplicate key, first given on line 2"),
        ('"wall_clock_breakdown": False', "error", "That is Python: write false"),
        ('"amp": {"enabled": false}', "error", "has removed amp"),
        ('"zero_optimization": {"mics_shard_size": 8}', "error", "has removed"),
        ('"zero_optimization": {"overlap_com": true}', "error", 'Did you mean "overlap_comm"'),
        ('"zero_optimization": {"stage": 4}', "error", "one of 0, 1, 2, 3"),
        ('"zero_optimization": {"offload_param": {"device": "gpu"}}', "error", '"cpu"'),
        ('"zero_optimization": {"stage": "2"}', "warning", "Write 2, with no quotes"),
        (
            '"zero_optimization": {"stage": "3"}, "pipeline": {"stages": 2}',
            "error",
            "cannot run on a pipeline",
        ),
        ('"fp16": {"enabled": "true"}, "bfloat16": {"enabled": true}', "error", "both enabled"),
        ('"fp16": true', "error", "a section in braces"),
    ],
)
def test_a_finding_has_its_line_and_its_fix(lines, level, message):
    result = verdict(f'{{\n"{G}": 16,\n{lines}\n}}', 2)
    [finding] = [finding for finding in result.findings if finding.level == level]
    assert message in finding.message and finding.fix
    assert result.document.line(finding.path) == 3


def test_with_no_gpus_it_checks_what_holds_on_any():
    assert not verdict({G: 64, M: 4, A: 2}, None).findings
    assert "no number of GPUs can work" in said(verdict({G: 100, M: 8}, None), "error")


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 10**12)
    | st.floats(-1, 9)
    | st.sampled_from(["auto", "2", "", "X_Y"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    "stage",
                    "stages",
                    "enabled",
                    "params",
                    "cuts",
                    "autotp_size",
                    "monitor",
                    "memory_budget",
                    "zero_stage",
                    G,
                ]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)
sections = [
    G,
    M,
    A,
    "dsbatch",
    "fp16",
    "bf16",
    "zero_optimization",
    "pipeline",
    "optimizer",
    "tensor_parallel",
    "sequence_parallel_size",
    "data_parallel_size",
    "deepspeed_config",
    "num_processes",
]


@given(st.dictionaries(st.sampled_from(sections), values), st.none() | st.integers(1, 4))
def test_any_shape_of_file_gets_findings_and_no_exception(config, gpus):
    assert all(finding.cause and finding.fix for finding in verdict(config, gpus).findings)


@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ({"fp16": {"enabled": True}}, "warning"),
        ({"fp16": {"enabled": True, "loss_scale": 128}, "zero_optimization": {"stage": 0}}, "warning"),
        ({"fp16": {"enabled": "auto"}}, "note"),
        ({"fp16": {"enabled": True}, "dsbatch": {}}, "note"),
        ({"fp16": {"enabled": True}, "dsbatch": {}, "optimizer": {"type": "Lamb"}}, "warning"),
        ({"fp16": {"enabled": True, "loss_scale": 1}}, None),
        ({"fp16": {"enabled": True}, "zero_optimization": {"stage": 1}}, None),
        ({"bf16": {"enabled": True}}, None),
    ],
)
def test_fp16_at_zero_0_barely_learns(settings, level):
    findings = verdict({G: 8, **settings}, 2).findings
    assert [each.level for each in findings if "barely learns" in each.cause] == [level] * bool(level)


def test_accelerates_fp16_at_zero_0_barely_learns_too(write):
    file = write("mixed_precision: fp16\ndeepspeed_config:\n  zero_stage: 0\n", "accelerate.yaml")
    assert "barely learns" in said(check(read_document(str(file)), Layout(2)), "warning")


def test_fused_needs_torch_adam_outside_a_job():
    config = {G: 8, "optimizer": {"type": "AdamW", "params": {"fused": True}}}
    assert '"torch_adam": true' in said(verdict(config, 2), "warning")
    assert not said(verdict(config | {"dsbatch": {}}, 2), "warning")
