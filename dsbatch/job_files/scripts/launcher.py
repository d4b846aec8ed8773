"""The world size of a launch, from its launcher's options and Slurm's variables."""

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise

from dsbatch.job_files.shell import slurm
from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.state import Call
from dsbatch.job_files.shell.text import Gap, Text, joined
from dsbatch.job_files.syntax.values import size_of

NOT_GIVEN = Gap("opaque", "the launch command does not give it")
ACCELERATE = {"accelerate", "accelerate-launch", "accelerate.commands.launch"}
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_TORCH = ("--nproc_per_node", "--nproc-per-node")
_LAUNCHING_MODULES = ("torch.distributed.", "accelerate.", "deepspeed.")


class Role(Enum):
    NODES = "the node count"
    PER_NODE = "the GPUs per node"
    TOTAL = "the number of processes"
    DEVICES = "the list of GPUs"


Part = tuple[Role, Text]
Way = Mapping[Role, Text | None]
"""Values whose product is the world size, if all of them are known."""


@dataclass(frozen=True)
class WorldSize:
    total: Text
    """A number, or a gap that says why it is unknown."""
    factors: tuple[Part, ...] = ()
    """The values that give the total."""
    echoes: tuple[Part, ...] = ()
    """Other values that may repeat a factor or the total, such as Slurm's allocation."""


def program_index(words: Sequence[Text]) -> int | None:
    """The index of the Python file or module that the launcher starts."""
    for index, (before, word) in enumerate(pairwise(words), start=1):
        is_module = before.chars in ("-m", "--module") and re.fullmatch(r"[A-Za-z_][\w.]*", word.chars)
        if word.chars.endswith(".py") or (is_module and not word.chars.startswith(_LAUNCHING_MODULES)):
            return index
    return None


def count_of(role: Role, text: Text) -> int | None:
    return listed_devices(text.chars) if role is Role.DEVICES else size_of(text.chars)


def listed_devices(text: str) -> int | None:
    return text.count(",") + 1 if re.fullmatch(r"[0-9]+(,[0-9]+)*", text) else None


def visible_devices(call: Call) -> Text | None:
    return next(filter(None, map(call.environment.get, DEVICE_VARIABLES)), None)


def world_size_of(call: Call, start: int | None, budget: WorkBudget, own_ways: Sequence[Way]) -> WorldSize:
    """`own_ways` are those of a tool that launches its own ranks. They apply if there is no launcher."""
    words = call.words[:start]
    names = [posixpath.basename(word.chars) for word in words]
    variables = dict(call.environment)
    if "srun" in names:
        variables |= slurm.environment(words[names.index("srun") :], variables)
    ways = _ways(call, words, names, variables, own_ways)
    is_direct = bool(ways) and "srun" in names and ways[0].get(Role.TOTAL) is variables.get("SLURM_NTASKS")
    echoes: list[tuple[Role, Text | None]] = [
        (Role.NODES, variables.get("SLURM_NNODES")),
        (Role.NODES, slurm.option(words, "--num_machines", "--num-machines")),
        (Role.PER_NODE, variables.get("SLURM_GPUS_ON_NODE")),
        (Role.PER_NODE, variables.get("SLURM_NTASKS_PER_NODE") if is_direct else None),
        (Role.TOTAL if is_direct else Role.NODES, variables.get("SLURM_NTASKS")),
        (Role.TOTAL, variables.get("SLURM_GPUS")),
        (Role.DEVICES, visible_devices(call)),
    ]
    others = tuple((role, text) for role, text in echoes if text)
    for way in ways:
        budget.spend_on(filter(None, way.values()))
        sizes = [count_of(role, text) if text else None for role, text in way.items()]
        if all(sizes):
            whole = joined(filter(None, way.values()))
            origin = next((mark for mark in whole.marks if mark.line != call.mark.line), call.mark)
            total = Text.of(str(math.prod(filter(None, sizes))), origin).by_default(whole.default)
            return WorldSize(total, _parts(way), others)
    gaps = joined(text for way in ways for text in way.values() if text).gaps
    total = Text.unknown(gaps[0].gap, gaps[0]) if gaps and gaps[0].gap else Text.unknown(NOT_GIVEN, call.mark)
    return WorldSize(total, _parts(ways[0]) if ways else (), others)


def _parts(way: Way) -> tuple[Part, ...]:
    return tuple((role, text) for role, text in way.items() if text)


def _ways(
    call: Call, words: Sequence[Text], names: list[str], variables: Mapping[str, Text], own: Sequence[Way]
) -> list[Way]:
    """The ways to count the ranks, in order of preference."""
    nodes, on_node = variables.get("SLURM_NNODES"), variables.get("SLURM_GPUS_ON_NODE")
    allocated = on_nodes(nodes, on_node) if on_node else {Role.TOTAL: variables.get("SLURM_GPUS")}
    # An unknown word among a launcher's options may be the one that gives the nodes.
    is_open = any(
        len(word) == 1 and not word.is_known and not before.chars.startswith("-")
        for before, word in pairwise(words)
    )
    devices = visible_devices(call)

    def given(machines: Text | None, per_node: Text | None, role: Role = Role.PER_NODE) -> Way:
        return (
            {Role.NODES: None, role: per_node}
            if is_open and not machines
            else on_nodes(machines, per_node, role)
        )

    if (per_node := slurm.option(words, *_TORCH)) is not None:
        machines = slurm.option(words, "--nnodes")
        in_slurm: list[Way] = [{Role.NODES: nodes, Role.PER_NODE: each} for each in (per_node, on_node)]
        if per_node.chars in ("gpu", "auto") and devices:
            return [given(machines, devices, Role.DEVICES)]
        return [given(machines, per_node), given(machines, on_node), *in_slurm]
    if (processes := slurm.option(words, "--num_processes", "--num-processes")) is not None:
        return [{Role.TOTAL: processes}]
    if ACCELERATE & set(names):
        return []
    if "deepspeed" in names:
        if included := slurm.option(words, "--include", "-i"):
            return [_included(included)]
        machines, has_hosts = slurm.option(words, "--num_nodes"), slurm.option(words, "--hostfile", "-H")
        per_node = slurm.option(words, "--num_gpus", "--num_accelerators")
        if has_hosts and not machines:
            return [{Role.NODES: None, Role.PER_NODE: per_node}, allocated]
        is_listed = devices and not (per_node or machines or slurm.option(words, "--exclude", "-e"))
        return [given(None, devices, Role.DEVICES) if is_listed else given(machines, per_node), allocated]
    if {"mpirun", "mpiexec"} & set(names):
        return [{Role.TOTAL: slurm.option(words, "-np", "-n", "--np")}]
    if own:
        return list(own)
    if "srun" in names:
        is_direct = not is_open and not re.search("torch|launch", " ".join(names))
        return [{Role.TOTAL: variables.get("SLURM_NTASKS") if is_direct else None}, allocated]
    return [{Role.TOTAL: variables.get("WORLD_SIZE")}] if names[:1] in (["python"], ["python3"]) else []


def on_nodes(nodes: Text | None, per_node: Text | None, role: Role = Role.PER_NODE) -> Way:
    """The way of a launcher that uses one node unless it is told otherwise."""
    return {Role.NODES: nodes, role: per_node} if nodes else {role: per_node}


def _included(hosts: Text) -> Way:
    if match := re.fullmatch(r"[\w.-]+:([^@]+)", hosts.chars):
        return {Role.DEVICES: hosts[match.start(1) :]}
    is_listed = re.fullmatch(r"[\w.-]+:[0-9,]+(@[\w.-]+:[0-9,]+)*", hosts.chars)
    return {
        Role.TOTAL: Text.of(str(len(re.split("[,@]", hosts.chars))), hosts.marks[0]) if is_listed else None
    }
