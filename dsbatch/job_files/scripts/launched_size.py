"""The world size that a script starts if it is launched as it is."""

from contextlib import suppress
from pathlib import Path

from dsbatch.errors import DsbatchError
from dsbatch.job_files.cluster import total_gpus
from dsbatch.job_files.scripts.script import LaunchScript
from dsbatch.job_files.shell import slurm
from dsbatch.job_files.shell.commands import path_key
from dsbatch.job_files.shell.text import Text
from dsbatch.job_files.syntax.values import size_of


def launched_size(script: LaunchScript) -> tuple[int, str] | None:
    """The world size, and the place that sets it. None if whoever starts the script chooses it."""
    if gpus := size_of(script.world.total.chars):
        if any(not text.marks[0].line for _, text in script.world.factors):  # It comes from --env.
            return None
        mark = script.world.total.marks[0]
        return gpus, f"{mark.file}:{mark.line}"
    call = script.launches[-1]
    words = call.words[: script.program_start(call)]
    hostfile = slurm.option(words, "--hostfile", "-H")
    if not hostfile or path_key(hostfile) in call.files or slurm.option(words, "--include", "--exclude"):
        return None
    nodes, per_node = (
        size_of((slurm.option(words, option) or Text()).chars) for option in ("--num_nodes", "--num_gpus")
    )
    for path in (Path(hostfile.chars), Path(script.name).parent / hostfile.chars):
        with suppress(DsbatchError, OSError):
            if path.is_file() and (gpus := total_gpus(None, nodes, per_node, str(path))):
                return gpus, str(path)
    return None
