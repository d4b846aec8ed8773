"""Each offered fix is saved into the job's file, and the job is checked again."""

import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsbatch.errors import DsbatchError
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.offers import applied
from tests.job_files.tools.jobs import resized, verdict

GPUS = st.sampled_from([1, 2, 3, 4, 6, 7, 8, 16])
SIZE = st.sampled_from([1, 2, 3, 4, 8])
STEPS = "gradient_accumulation_steps"
CONFIG = st.fixed_dictionaries(
    {"train_batch_size": st.sampled_from(["auto", 16, 64]), STEPS: SIZE | st.just("auto")}
)


def jobs(required, **optional):
    values = {key: st.just(each) if isinstance(each, str) else each for key, each in required.items()}
    return st.fixed_dictionaries(values | {STEPS: SIZE}, optional=optional)


JOBS = st.one_of(
    jobs(
        {"per_device_train_batch_size": SIZE},
        deepspeed=CONFIG,
        num_generations=SIZE,
        steps_per_generation=SIZE,
        generation_batch_size=st.sampled_from([12, 64]),
        eval_strategy=st.just("steps"),
    ),
    jobs(
        {"base_model": "m", "sequence_len": SIZE, "micro_batch_size": SIZE},
        deepspeed=CONFIG,
        context_parallel_size=SIZE,
        tensor_parallel_size=SIZE,
        dp_shard_size=SIZE,
        dp_replicate_size=SIZE,
        fsdp_config=st.just({"a": 1}),
        sample_packing=st.booleans(),
    ),
    jobs(
        {"pipe_parallel_size": SIZE, "train_micro_batch_size_per_gpu": SIZE, "train_iters": SIZE},
        model_parallel_size=SIZE,
        train_batch_size=st.sampled_from([24, 64]),
        num_attention_heads=st.sampled_from([6, 16]),
        zero_optimization=st.just({"stage": 2}),
    ),
)
quick = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


def causes(data, gpus):
    return {finding.cause for finding, _ in verdict(yaml.safe_dump(data), gpus).errors}


@quick
@given(JOBS, GPUS)
def test_an_offer_removes_its_error_and_adds_none(data, gpus):
    found = [finding for finding, _ in verdict(yaml.safe_dump(data), gpus).errors]
    assert not found or any(finding.offers for finding in found)
    for finding in found:
        for offer in finding.offers:
            changed, layout = applied(data, Layout(gpus), offer)
            assert causes(changed, layout.gpus) <= {each.cause for each in found} - {finding.cause}


@quick
@given(JOBS, GPUS, GPUS)
def test_what_generate_writes_passes_check_with_the_same_global_batch(data, old, new):
    text = yaml.safe_dump(data)
    try:
        written = resized(text, new, from_gpus=old).job.source.text
    except DsbatchError:
        return
    after = verdict(written, new)
    assert not after.errors
    assert after.sizes.global_batch == verdict(text, old).sizes.global_batch
