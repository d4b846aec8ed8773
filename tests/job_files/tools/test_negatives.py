"""Other sizes must not change the negatives of a contrastive loss."""

import pytest

from dsbatch.errors import DsbatchError
from dsbatch.job_files.job_file import ResizeRequest
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.megatron.script_file import MegatronFile
from dsbatch.job_files.resizing import resize
from tests.job_files.tools.jobs import job, resized

SIZES = "--per_device_train_batch_size 64 --gradient_accumulation_steps 2"
RUN = "torchrun --nnodes 1 --nproc_per_node 8"
FLAG_EMBEDDING = f"{RUN} -m FlagEmbedding.finetune.embedder.encoder_only.base {SIZES} --train_group_size 4"
SWIFT = f"NNODES=1 NPROC_PER_NODE=8 swift sft {SIZES} --task_type embedding"
ALL_RANKS = [
    f"{FLAG_EMBEDDING} --negatives_cross_device",
    f"{RUN} -m tevatron.driver.train {SIZES} --negatives_x_device True",
    f"{RUN} a.py {SIZES} --gather-with-grad",
    f"{RUN} gathered.py {SIZES}",
    f"{SWIFT} --loss_type infonce",
]
ONE_RANK = [FLAG_EMBEDDING, f"{FLAG_EMBEDDING} --negatives_cross_device False", f"{RUN} local.py {SIZES}"]
UNKNOWN = [
    f"{RUN} -m tevatron.retriever.driver.train {SIZES} --grad_cache",
    f"{RUN} run_clip.py {SIZES}",
    f"{RUN} a.py {SIZES} --loss MultipleNegativesRankingLoss",
    f"{FLAG_EMBEDDING} --negatives_cross_device $GATHER",
]


@pytest.fixture(autouse=True)
def programs(write):
    code = "from sentence_transformers import losses\nloss = losses.MultipleNegativesRankingLoss(model{})\n"
    write(code.format(""), "local.py")
    write(code.format(", gather_across_devices=True"), "gathered.py")


def sizes_of(text, gpus, **asked):
    sizes = resized(text, gpus, **asked).sizes
    return sizes.micro_batch, sizes.accumulation


@pytest.mark.parametrize("text", ALL_RANKS)
def test_a_loss_over_all_ranks_keeps_micro_batch_times_ranks(text):
    with pytest.raises(DsbatchError, match=r"from 512 samples to 128.* --micro-batch 256"):
        resized(text, 2)
    assert sizes_of(text, 2, micro_batch=256) == sizes_of(text, 2, max_micro_batch=256) == (256, 2)
    assert sizes_of(text, 16) == (32, 2)


@pytest.mark.parametrize("text", ONE_RANK)
def test_a_loss_over_one_rank_keeps_the_micro_batch(text):
    assert sizes_of(text, 2) == sizes_of(text, 2, max_micro_batch=256) == (64, 8)
    with pytest.raises(DsbatchError, match="from 64 samples to 32"):
        resized(text, 32)


@pytest.mark.parametrize("text", UNKNOWN)
@pytest.mark.parametrize("gpus", [2, 16])
def test_a_loss_of_unknown_scope_keeps_both(text, gpus):
    with pytest.raises(DsbatchError, match="in-batch negatives"):
        resized(text, gpus)


@pytest.mark.parametrize("text", [ALL_RANKS[0], ONE_RANK[0], UNKNOWN[0]])
def test_only_both_sizes_together_accept_another_loss(text):
    for asked in ({"micro_batch": 16}, {"accumulation": 8}, {"max_micro_batch": 16}):
        with pytest.raises(DsbatchError, match="in-batch negatives"):
            resized(text, 8, **asked)
    assert "in-batch negatives" in resized(text, 8, micro_batch=16, accumulation=8).warnings[0]
    assert sizes_of(text, 8, global_batch=2048) == (64, 4)


@pytest.mark.parametrize(
    "text",
    [
        f"{RUN} -m FlagEmbedding.finetune.reranker.encoder_only.base {SIZES} --train_group_size 4",
        f"{SWIFT} --loss_type cosine_similarity",
        f"INFONCE_USE_BATCH=false {SWIFT} --loss_type infonce",
        f"{RUN} train_mem.py {SIZES} --vision_tower openai/clip-vit --temperature 0.7 --contrastive false",
    ],
)
def test_a_loss_of_single_samples_is_not_taken_for_contrastive(text):
    assert job(text).negatives is None


def test_a_settings_file_and_a_megatron_script_are_held_to_the_same():
    text = "model: m\ntuner_type: full\ntask_type: embedding\ngradient_accumulation_steps: 1\n"
    with pytest.raises(DsbatchError, match="from 8 samples to 2"):
        resized(text, 2, from_gpus=8)
    text = "NPROC_PER_NODE=8 megatron sft --micro_batch_size 4 --global_batch_size 32 --task_type embedding"
    with pytest.raises(DsbatchError, match="from 32 samples to 8"):
        resize(MegatronFile(parse_script("run.sh", text, {})), ResizeRequest(Layout(2)))
