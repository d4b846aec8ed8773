"""Every fix that `check` offers works, and `generate` writes nothing that `check` fails."""

import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from dsbatch.errors import DsbatchError
from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.job_file import ResizeRequest
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.arguments import END_LAYERS, EP, GLOBAL, LAYERS, LAYOUT, MICRO, PP, TP
from dsbatch.job_files.megatron.forks.swift import SwiftMegatron
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.megatron.script_file import MegatronFile
from dsbatch.job_files.resizing import resize
from tests.job_files.megatron.launches import MEGATRON, SLIME, SWIFT, checked, text_of


def flags(**choices):
    return st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()})


def one(flag, *values):
    return flags(**{flag: values})


SIZES = flags(
    **{GPUS: [8, 16, 6, 32], TP: [1, 1, 2, 4, 3], PP: [1, 2, 4, 8]},
    **{MICRO: [1, 2, 3], GLOBAL: [96, 64, 20], "context-parallel-size": [False, False, 2]},
)
MODEL = flags(
    **{LAYERS: [24, 30, 61], "hidden-size": [1536], "num-attention-heads": [12, 16]},
    **{"seq-length": [4096, 1022], "max-position-embeddings": [4096]},
)
PIPELINE = st.one_of(
    st.just({}),
    one("num-virtual-stages-per-pipeline-rank", 2, 3),
    flags(**{END_LAYERS[0]: [False, 5], END_LAYERS[1]: [6, 40]}),
    one(LAYOUT, "Et*6|t*6|t*6|t*6L", "E(t*5|)*5t*5L", "Et|mt|L"),
    one("account-for-loss-in-pipeline-split", True),
)
FEATURES = st.one_of(
    st.just({}),
    flags(
        **{"recompute-granularity": ["full"], "recompute-method": ["uniform"], "recompute-num-layers": [4]}
    ),
    flags(**{EP: [1, 4, 8], "sequence-parallel": [True, False], "tp-comm-overlap": [False, True]}),
)
OWN = {
    MEGATRON: flags(**{"num-experts": [False, 8, 12], "eval-micro-batch-size": [False, 5]}),
    SWIFT: flags(**{"rlhf-type": ["dpo", "grpo", "gkd"], "generation-batch-size": [False, 192, 100]}),
    SLIME: flags(
        **{"rollout-batch-size": [96, 192, 32], "num-steps-per-rollout": [False, 2], "colocate": [True]},
        **{"rollout-num-gpus-per-engine": [2, 16]},
    ),
}


@st.composite
def jobs(draw):
    launch = draw(st.sampled_from([*OWN]))
    parts = [SIZES, PIPELINE, FEATURES, OWN[launch], *[MODEL] * (launch != SWIFT)]
    spelled = SwiftMegatron().spelled if launch == SWIFT else "--{}".format
    drawn = {flag: value for part in parts for flag, value in draw(part).items()}
    return launch, {flag if flag == GPUS else spelled(flag): value for flag, value in drawn.items()}


@settings(max_examples=60)
@given(jobs())
def test_each_offer_removes_its_finding_and_causes_no_error(job):
    launch, given_flags = job
    before = checked(text_of(launch, given_flags))
    for finding, _ in before.findings:
        others = {each.cause for each, _ in before.errors} - {finding.cause}
        for offer in finding.offers:
            after = checked(text_of(launch, given_flags | dict(offer)))
            assert {each.cause for each, _ in after.errors} <= others, (finding, offer)
            assert finding.cause not in [each.cause for each, _ in after.findings]
            assert all(key in finding.fix for key, _ in offer if key != GPUS) or finding.level != "error"
    if len(before.errors) == 1:
        assert before.errors[0][0].offers


@settings(max_examples=12, suppress_health_check=[HealthCheck.filter_too_much, HealthCheck.too_slow])
@given(jobs(), st.sampled_from([4, 8]), st.sampled_from([None, 1, 2]))
def test_what_generate_writes_passes_check_with_the_same_global_batch(job, gpus, pp):
    before = checked(text_of(*job))
    try:
        after = checked(
            resize(MegatronFile(before.job.source), ResizeRequest(Layout(gpus, pp=pp))).job.source.text
        )
    except DsbatchError:
        reject()
    assert not after.errors and after.job.source.arguments.number(GPUS) == gpus
    assert after.sizes.global_batch == before.job.source.arguments.number(GLOBAL)


@pytest.mark.parametrize(
    ("gpus", "layers", "pp", "expected"),
    [
        (8, 30, 4, [{PP: 2}, {END_LAYERS[1]: 6}, dict.fromkeys(END_LAYERS, 7)]),
        (256, 61, 8, [{END_LAYERS[1]: 5}, {END_LAYERS[0]: 7, END_LAYERS[1]: 6}]),
    ],
)
def test_layers_that_the_stages_do_not_divide(gpus, layers, pp, expected):
    sizes = {GPUS: gpus, f"--{LAYERS}": layers, f"--{PP}": pp, f"--{MICRO}": 1, f"--{GLOBAL}": 1024}
    [(error, _)] = checked(text_of(MEGATRON, sizes)).errors
    assert [{flag[2:]: value for flag, value in offer} for offer in error.offers] == expected


def test_generate_names_only_batches_that_virtual_stages_can_schedule():
    text = f"{MEGATRON.format(8)} --{LAYERS} 8 --{PP} 4 --num-virtual-stages-per-pipeline-rank 2 --{MICRO} 1"
    with pytest.raises(DsbatchError, match=f"--{GLOBAL} to 16 or 24"):
        resize(
            MegatronFile(parse_script("run.sh", text, {})), ResizeRequest(Layout(None), {"global_batch": 21})
        )


def test_generate_refuses_a_script_with_an_error_that_no_size_fixes():
    script = parse_script("run.sh", f"{MEGATRON.format(8)} --{MICRO} 1 --fp16 --bf16", {})
    with pytest.raises(DsbatchError, match="mutually exclusive"):
        resize(MegatronFile(script), ResizeRequest(Layout(4)))
