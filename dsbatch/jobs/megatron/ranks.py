"""The world size of a launch, from its launcher's options and Slurm's variables."""

import math
import posixpath
import re
from collections.abc import Sequence
from itertools import pairwise

from dsbatch.jobs.megatron.arguments import size_of
from dsbatch.jobs.shell import slurm
from dsbatch.jobs.shell.budget import WorkBudget
from dsbatch.jobs.shell.state import Call
from dsbatch.jobs.shell.text import Gap, Text, joined

_NOT_GIVEN = Gap("opaque", "the launch command does not give it")
_TORCH = ("--nproc_per_node", "--nproc-per-node")


def world_size_of(call: Call, budget: WorkBudget) -> Text:
    """The world size as a number, or a gap that says why it is unknown."""
    end = next((index for index, word in enumerate(call.words) if word.chars.endswith(".py")), None)
    words = call.words[:end]
    names = [posixpath.basename(word.chars) for word in words]
    variables = dict(call.environment)
    if "srun" in names:
        variables |= slurm.environment(words[names.index("srun") :], variables)
    one = Text.of("1", call.mark)
    nodes = variables.get("SLURM_NNODES")
    on_node = variables.get("SLURM_GPUS_ON_NODE")
    allocated: list[Text | None] = [nodes or one, on_node] if on_node else [variables.get("SLURM_GPUS")]
    # An unknown word among a launcher's options may be the one that gives the nodes.
    is_open = any(
        len(word) == 1 and not word.is_known and not before.chars.startswith("-")
        for before, word in pairwise(words)
    )
    single = None if is_open else one

    if (per_node := slurm.option(words, *_TORCH)) is not None:
        machines = slurm.option(words, "--nnodes") or single
        ways = [[machines, per_node], [machines, on_node], [nodes, per_node], [nodes, on_node]]
    elif "deepspeed" in names:
        ways = [_deepspeed_launcher_factors(words, single), allocated]
    elif {"mpirun", "mpiexec"} & set(names):
        ways = [[slurm.option(words, "-np", "-n", "--np")]]
    elif "NPROC_PER_NODE" in variables and "megatron" in names:
        ways = [[variables.get("NNODES", one), variables["NPROC_PER_NODE"]]]
    elif "srun" in names:
        is_direct = not is_open and not re.search("torch|launch", " ".join(names))
        ways = [[variables.get("SLURM_NTASKS") if is_direct else None], allocated]
    else:
        ways = [[variables.get("WORLD_SIZE") if names[:1] in (["python"], ["python3"]) else None]]

    for factors in ways:
        budget.spend_on(filter(None, factors))
        sizes = [size_of(factor.chars) if factor else None for factor in factors]
        if all(sizes):
            whole = joined(filter(None, factors))
            origin = next((mark for mark in whole.marks if mark.line != call.mark.line), call.mark)
            return Text.of(str(math.prod(filter(None, sizes))), origin).by_default(whole.default)
    gaps = joined(factor for factors in ways for factor in factors if factor).gaps
    return Text.unknown(gaps[0].gap, gaps[0]) if gaps and gaps[0].gap else Text.unknown(_NOT_GIVEN, call.mark)


def _deepspeed_launcher_factors(words: Sequence[Text], single: Text | None) -> list[Text | None]:
    if included := slurm.option(words, "--include", "-i"):
        is_listed = re.fullmatch(r"[\w.-]+:[0-9,]+(@[\w.-]+:[0-9,]+)*", included.chars)
        return [Text.of(str(len(re.split("[,@]", included.chars))), included.marks[0]) if is_listed else None]
    nodes = slurm.option(words, "--num_nodes") or (
        None if slurm.option(words, "--hostfile", "-H") else single
    )
    return [nodes, slurm.option(words, "--num_gpus", "--num_accelerators")]
