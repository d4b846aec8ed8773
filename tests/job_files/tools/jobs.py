"""Jobs for the tests of each tool. «old→new» marks what an edit must change."""

import re
from pathlib import Path

from dsbatch.job_files.job_file import ResizeRequest, check
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.recognition import open_job
from dsbatch.job_files.resizing import resize
from dsbatch.job_files.tools.tool_file import ToolFile

LLAMA_FACTORY = "model_name_or_path: m\nstage: sft\n"
AXOLOTL = "base_model: m\n"
TRL = "model_name_or_path: m\noutput_dir: out\n"
SIZES = "per_device_train_batch_size: 2\ngradient_accumulation_steps: 4\n"
FLAGS = "--per_device_train_batch_size 2 --gradient_accumulation_steps 4"


def before(text):
    return re.sub("«(.*?)→.*?»", r"\1", text, flags=re.DOTALL)


def after(text):
    return re.sub("«.*?→(.*?)»", r"\1", text, flags=re.DOTALL)


def job(text, name=None):
    """The job with this text, saved in the working directory."""
    name = name or ("run.sh" if re.search(r" --\w|-cli |^swift ", text, re.MULTILINE) else "job.yaml")
    Path(name).write_bytes(before(text).encode())
    return open_job(name, {})


def verdict(text, gpus=None):
    return check(ToolFile(job(text)), Layout(gpus))


def errors(text, gpus=None):
    return [finding.message for finding, _ in verdict(text, gpus).errors]


def resized(text, gpus, from_gpus=None, **asked):
    return resize(ToolFile(job(text)), ResizeRequest(Layout(gpus), asked, from_gpus))
