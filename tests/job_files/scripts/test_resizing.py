"""Edits of a script's world size, and of sizes that have a guard."""

import pytest

from dsbatch.errors import DsbatchError
from dsbatch.job_files.job_file import ResizeRequest
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.megatron.script_file import MegatronFile
from dsbatch.job_files.resizing import resize
from tests.job_files.tools.jobs import after, before

JOB = "pretrain_gpt.py --micro-batch-size 1 --global-batch-size 64"
GUARDED = "torchrun --nproc_per_node 8 pretrain_gpt.py --micro-batch-size $MBS --global-batch-size 64"


def resized(text, gpus=None, per_node=None, **asked):
    return resize(
        MegatronFile(parse_script("run.sh", before(text), {})),
        ResizeRequest(Layout(gpus), asked, None, per_node),
    )


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        (f"torchrun --nnodes «2→4» --nproc_per_node 8 {JOB}", 32),
        (f"N=«1→4» # nodes\nG=8\nW=$((N * G))\ntorchrun --nnodes $N --nproc_per_node $G {JOB}", 32),
        (f"torchrun --nnodes ${{N:-«2→4»}} --nproc_per_node 8 {JOB}", 32),
        (f"torchrun --nnodes «2→1» --nproc_per_node «8→4» {JOB}", 4),
        (f"#SBATCH --nodes=«2→4»\nsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 {JOB}", 32),
        (f"#SBATCH -N «2→4»\nsrun torchrun --nnodes «2→4» --nproc_per_node 8 {JOB}", 32),
        (f"deepspeed --num_nodes «2→4» --num_gpus 8 {JOB}", 32),
        (f"deepspeed --include localhost:4,5«,6,7→» {JOB}", 2),
        (f"mpirun -np «16→32» python {JOB}", 32),
    ],
)
def test_a_plain_world_size_is_edited(text, gpus):
    assert resized(text, gpus).job.source.text == after(text)


def test_the_gpus_per_node_can_be_chosen():
    text = f"torchrun --nnodes «2→4» --nproc_per_node «8→4» {JOB}"
    assert resized(text, 16, per_node=4).job.source.text == after(text)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (f"torchrun --nnodes $NODES --nproc_per_node 8 {JOB}", "set NODES=4"),
        (f"srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 {JOB}", "sbatch --nodes 4"),
        (f"torchrun --nproc_per_node 8 {JOB}", "give the launcher 4 nodes"),
    ],
)
def test_a_world_size_that_cannot_be_edited_is_named(text, advice):
    made = resized(text, 32)
    assert made.job.source.text == text
    assert any(advice in warning for warning in made.warnings)


def test_the_script_of_a_node_that_is_no_longer_used_gets_a_warning():
    made = resized(f"torchrun --nnodes 2 --node_rank 1 --nproc_per_node 8 {JOB}", 8)
    assert "The job now takes 1 node, so leave out node rank 1." in made.warnings


GUARDS = ["[ $MBS -gt 4 ] && MBS=4", "if (( MBS > 4 )); then MBS=4; fi", "MBS=$((MBS > 4 ? 4 : MBS))"]


@pytest.mark.parametrize("guard", GUARDS)
def test_the_value_before_a_guard_is_edited(guard):
    text = f"MBS=«8→2»\n{guard}\n{GUARDED}"
    assert resized(text, micro_batch=2).job.source.text == after(text)


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("own", [2, 16])
def test_a_size_above_a_guard_is_refused(guard, own):
    with pytest.raises(DsbatchError, match=r"run\.sh:2: .* this line limits \$MBS"):
        resized(f"MBS={own}\n{guard}\n{GUARDED}", micro_batch=8)
