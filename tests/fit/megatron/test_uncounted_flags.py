import pytest

from dsbatch.fit.megatron.uncounted_flags import Uncounted, uncounted
from dsbatch.job_files.megatron.arguments import Arguments
from dsbatch.job_files.megatron.layer_lists import moe_layers

MOE = Arguments({}).changed({"num-layers": 4, "num-experts": 8})


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("fp8-format", "hybrid"),
        ("hybrid-override-pattern", "M*M-"),
        ("cuda-graph-impl", "local"),
        ("optimizer", "muon"),
        ("defer-embedding-wgrad-compute", True),
        ("moe-layer-freq", "[0]*3"),
        ("moe-token-dispatcher-type", "flex"),
        ("output-logit-dtype", "fp32"),
    ],
)
def test_a_flag_that_could_raise_the_peak(flag, value):
    assert uncounted(MOE.changed({flag: value})) == Uncounted((flag,), ())


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("optimizer-cpu-offload", True),
        ("use-precision-aware-optimizer", True),
        ("optimizer", "sgd"),
        ("recompute-modules", "moe mhc"),
    ],
)
def test_a_flag_that_can_only_lower_it(flag, value):
    assert uncounted(MOE.changed({flag: value})) == Uncounted((), (flag,))


def test_flags_that_are_counted_or_take_no_memory():
    flags = {"optimizer": "adam", "cuda-graph-impl": "none", "q-lora-rank": 8, "fp8-amax-history-len": 16}
    flags |= {"recompute-modules": "moe", "pipeline-model-parallel-layout": "Et*4L", "no-load-optim": True}
    flags |= {"moe-token-dispatcher-type": "alltoall"}
    assert uncounted(MOE.changed(flags)) == Uncounted((), ())


def test_an_unknown_value_could_raise_the_peak():
    assert uncounted(Arguments({"optimizer": None})).raising == ("optimizer",)


@pytest.mark.parametrize(
    ("text", "layers"),
    [("2", "1010"), ("[0]+[1]*3", "0111"), ("'([0,1]*2)'", "0101"), ("[1]*9999999999", ""), ("f(1)", "")],
)
def test_the_layers_with_experts(text, layers):
    found = moe_layers(MOE.changed({"moe-layer-freq": text}))
    assert "".join(str(int(each)) for each in found or ()) == layers
