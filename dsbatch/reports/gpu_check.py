"""The result of `dsbatch gpu-check`."""

from pathlib import Path

from dsbatch.gpu_check.result import GpuReport
from dsbatch.reports.tables import table
from dsbatch.terminal import console, plain, say

_STYLES = {"passed": "green", "missed": "yellow", "failed": "red"}


def print_gpu_report(report: GpuReport, output: Path) -> None:
    rows = table("check", "result", "found", text_columns=("check", "result", "found"))
    for name, result in report.results.items():
        rows.add_row(plain(name), plain(result.status, _STYLES.get(result.status, "")), plain(result.summary))
    console().print("", rows, "")
    if machine := report.machine:
        say(f"{machine['device_name']}, PyTorch {machine['torch']}, DeepSpeed {machine['deepspeed']}.")
    if not report.setup.is_cuda:
        say("The checks ran at the small size on CPU ranks. That shows nothing about a GPU.", "yellow")
    elif report.setup.is_small:
        say("The checks ran at the small size, where speed and accuracy have no target.")
    if report.ranks_share_a_gpu:
        say("Checks on two ranks shared one GPU, so their results are real and their times are not.")
    say(f"It took {report.seconds} s. For a bug report, paste {output}.", "bold")
