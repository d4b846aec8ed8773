"""Every fix that `check` offers for a DeepSpeed config works, and `generate` writes only what passes."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from dsbatch.errors import DsbatchError
from dsbatch.job_files.config_file import ConfigFile
from dsbatch.job_files.deepspeed.checking import check
from dsbatch.job_files.deepspeed.trainer import TrainerFlags
from dsbatch.job_files.job_file import ResizeRequest
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.offers import applied, described, setting
from dsbatch.job_files.resizing import resize
from dsbatch.job_files.syntax.reading import parse
from tests.oracle import deepspeed_sizes, triple

G, M, A = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
SIZES = st.sampled_from([1, 2, 3, 4, 8])
GPUS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16])
FLAGS = st.none() | st.builds(TrainerFlags, SIZES, SIZES)


def section(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


ZENFLOW = section(
    select_strategy=st.sampled_from(["step", "epoch"]), select_interval=SIZES, update_interval=SIZES
)
FEATURES = st.one_of(
    section({"zero_optimization": section({"stage": st.just(3)}, zero_hpz_partition_size=SIZES)}),
    section(
        {
            "zero_optimization": section(
                {"stage": st.integers(0, 3)}, allgather_bucket_size=SIZES, zenflow=ZENFLOW
            )
        },
        prescale_gradients=st.booleans(),
    ),
    section({"pipeline": section({"stages": SIZES})}, wall_clock_breakdown=st.just(True)),
    section({"dsbatch": section(stages=SIZES, batch_norm_group=SIZES)}),
    st.just({"dsbatch": {"stages": 4, "cuts": [1, 2, 3]}}),
    section({"sequence_parallel_size": SIZES}, data_parallel_size=SIZES),
    section({"tensor_parallel": section({"autotp_size": SIZES})}),
    section({"expert_parallel": section({"enabled": st.just(True), "autoep_size": SIZES})}),
    section({"hybrid_engine": section({"enabled": st.just(True), "inference_tp_size": SIZES})}),
)
BATCH = section(
    **{G: st.sampled_from([16, 24, 96, 100, "auto"]), M: SIZES | st.just("auto"), A: SIZES | st.just("auto")}
).filter(lambda keys: G in keys or M in keys)
CONFIGS = st.builds(
    lambda batch, features: batch | {key: value for each in features for key, value in each.items()},
    BATCH,
    st.lists(FEATURES, max_size=3),
)


def document_of(config):
    return parse("ds.json", json.dumps(config, indent=2), "utf-8", "hjson")


def causes(findings):
    return {(each.path, each.cause) for each in findings}


@given(CONFIGS, GPUS, FLAGS)
@example({G: 96, M: 4, "zero_optimization": {"stage": 3, "zero_hpz_partition_size": 4}}, 6, None)
@example({G: 96, M: 4, "dsbatch": {"stages": 4, "cuts": [1, 2, 3]}}, 6, None)
@example({G: 16, M: 1, "dsbatch": {"batch_norm_group": 2}}, 1, None)
def test_each_offer_removes_its_finding_and_causes_no_error(config, gpus, flags):
    before = check(document_of(config), Layout(gpus), flags)
    for finding in before.findings:
        assert finding.fix and (
            "other errors" not in finding.fix or causes(before.errors) - causes([finding])
        )
        for offer in finding.offers:
            changed, layout = applied(config, Layout(gpus), offer)
            after = check(document_of(changed), layout, flags and flags.after(offer))
            assert not causes([finding]) & causes(after.findings), offer
            assert causes(after.errors) <= causes(before.errors), offer


@given(
    CONFIGS,
    GPUS,
    st.none() | st.sampled_from([1, 2, 4]),
    section(global_batch=st.sampled_from([48, 96]), micro_batch=st.sampled_from([1, 2, 4])),
    st.booleans(),
)
def test_generate_writes_nothing_that_check_would_fail(config, gpus, stages, asked, resolve_auto):
    layout = Layout(gpus, stages)
    try:
        made = resize(
            ConfigFile(document_of(config), resolve_auto=resolve_auto), ResizeRequest(layout, asked)
        )
    except DsbatchError as error:
        assert str(error).endswith("."), "a refusal gives its cause and its fix in sentences"
        return
    written = parse("new.json", made.job.source.text, "utf-8", "hjson")
    flags = TrainerFlags(made.sizes.micro_batch, made.sizes.accumulation) if made.job.flags else None
    verdict = check(written, layout, flags)
    assert not verdict.errors and verdict.sizes == made.sizes
    assert not check(written, layout).errors
    if not made.job.flags:
        sizes = {key: written.data[key] for key in (G, M, A) if key in written.data}
        assert deepspeed_sizes(sizes, made.sizes.data_parallel) == triple(made.sizes)


def test_a_world_size_that_breaks_the_batch_sizes_is_not_offered():
    config = {G: 24, M: 1, "zero_optimization": {"stage": 3, "zero_hpz_partition_size": 4}}
    [error] = check(document_of(config), Layout(6)).errors
    assert error.fix == "Set zero_optimization.zero_hpz_partition_size to 3 or 2, or use 4 or 8 GPUs."
    [error] = check(document_of(config | {G: 36}), Layout(6)).errors
    assert error.fix.endswith("or use 4 or 12 GPUs.")


def test_a_fix_includes_the_changes_that_it_makes_necessary():
    config = {G: 16, "dsbatch": {"stages": 3, "batch_norm_group": 2}, "tensor_parallel": {"autotp_size": 8}}
    [error] = check(document_of(config), Layout(8), TrainerFlags(1, 1)).errors
    assert [dict(offer) for offer in error.offers] == [
        {"dsbatch.stages": 2, G: "auto", "dsbatch.batch_norm_group": False}
    ]


def test_offers_as_a_sentence():
    offers = [*setting(("pipeline", "stages"), 2, 4), (("gpus", 6), ("data_parallel_size", False))]
    assert described(offers) == "Set pipeline.stages to 2 or 4, or use 6 GPUs and delete data_parallel_size."
