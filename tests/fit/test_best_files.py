"""The files that a plan writes keep the job's loss, or say how it changes."""

from dsbatch.batch import Sizes
from dsbatch.cost_model.grid import Lists
from dsbatch.fit.hugging_face.best import BestJob
from dsbatch.fit.hugging_face.job import FitJob
from dsbatch.fit.hugging_face.workload import Workload
from dsbatch.fit.megatron.estimate import estimate
from dsbatch.fit.megatron.layouts import recommended
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.recognition import open_job
from dsbatch.job_files.syntax.reading import script_templates
from dsbatch.records.candidates import Candidate
from dsbatch.records.ownership import OutputDirectory
from dsbatch.units import GIB


def test_fewer_gpus_than_a_script_launches_get_advice_on_the_learning_rate(write, tmp_path):
    text = "torchrun --nproc_per_node 8 a.py --per_device_train_batch_size 2 --learning_rate 1e-4"
    job = FitJob(open_job(str(write(text, "run.sh")), {}), {}, Workload(), 4, Sizes(2, 1, 4))
    (warning,) = BestJob(job, Candidate(1, 2, 8, 4, 1), OutputDirectory(tmp_path / "out")).write()
    assert "from 16 to 8" in warning and "from 0.0001 to 5e-05" in warning


def test_a_contrastive_megatron_job_keeps_micro_batch_times_ranks():
    def pool(flags):
        text = script_templates()["megatron-gpt"].read_text().replace("--bf16", f"--bf16 {flags}")
        best = recommended(estimate(parse_script("run.sh", text, {}), 8, 140 * GIB, Lists(), {}).candidates)
        return best.micro_batch * best.data_parallel

    assert pool("--negatives-cross-device") == 4 < pool("")
