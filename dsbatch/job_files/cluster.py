"""The world size of a job, from --gpus, --nodes, --gpus-per-node and --hostfile."""

import re

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.syntax.reading import read_text
from dsbatch.units import counted


def total_gpus(gpus: int | None, nodes: int | None, per_node: int | None, hostfile: str | None) -> int | None:
    """The world size. As in the `deepspeed` launcher, `nodes` selects the first hosts of a hostfile."""
    available = per_node and per_node * (nodes or 1)
    if hostfile:
        slots = _slots(hostfile)
        if nodes and nodes > len(slots):
            raise DsbatchError(f"{hostfile} lists {counted(len(slots), 'host')}, not {nodes}. Lower --nodes.")
        available = sum(per_node or number for number in slots[:nodes])
        if (gpus or 1) > available:
            raise DsbatchError(
                f"{hostfile} gives {counted(available, 'GPU')}, too few. Lower --gpus, or add slots."
            )
    elif gpus and available and gpus != available and (nodes or gpus % available):
        raise UnreadableError(
            f"--gpus {gpus} is not {counted(nodes or 1, 'node')} × {per_node}. "
            "--gpus is the total over all nodes, and can be left out."
        )
    elif nodes and not (gpus or available):
        raise UnreadableError("--nodes does not say how many GPUs there are. Add --gpus-per-node or --gpus.")
    if gpus and nodes and gpus % nodes and not hostfile:
        raise DsbatchError(
            f"{counted(gpus, 'GPU')} cannot be spread over {nodes} nodes. "
            f"--gpus is the total over all nodes; for {gpus} on each, give --gpus-per-node {gpus}."
        )
    return gpus or available


def _slots(hostfile: str) -> list[int]:
    text, encoding = read_text(hostfile, "Give the path of a DeepSpeed hostfile.")
    if encoding != "utf-8" or text.startswith("\ufeff"):
        saved = "with a byte-order mark" if encoding == "utf-8" else f"as {encoding.upper()}"
        raise UnreadableError(
            f"{hostfile} is saved {saved}, which DeepSpeed misreads. Save it as plain UTF-8."
        )
    hosts: dict[str, int] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if not line or line.startswith("#"):
            continue
        if not (match := re.match(r"(\S+)\s+slots=([0-9]{1,9})(?![0-9])", line)):
            raise UnreadableError(
                f"{hostfile}:{number}: DeepSpeed cannot read this line. Write: HOST slots=8"
            )
        if match[1] in hosts:
            raise UnreadableError(f"{hostfile}:{number}: {match[1][:60]} is listed twice. Keep one line.")
        hosts[match[1]] = int(match[2])
    if not hosts:
        raise UnreadableError(f"{hostfile} lists no host. Add a line for each: HOST slots=8")
    return list(hosts.values())
