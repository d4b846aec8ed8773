"""What `#SBATCH` lines, and the options of `sbatch` and `srun`, put into a job's environment."""

import re
from collections.abc import Mapping, Sequence

from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.text import GAP, Text

_VARIABLES = {
    "SLURM_NNODES": ("--nodes", "-N"),
    "SLURM_NTASKS": ("--ntasks", "-n"),
    "SLURM_NTASKS_PER_NODE": ("--ntasks-per-node", "--tasks-per-node"),
    "SLURM_GPUS": ("--gpus", "-G"),
    "SLURM_GPUS_PER_NODE": ("--gpus-per-node",),
    "SLURM_GPUS_ON_NODE": ("--gpus-per-node", "--gres"),
}


def directives(script: Text, budget: WorkBudget) -> list[Text]:
    """The words of the `#SBATCH` lines. Like Slurm, it stops reading at the first command."""
    header = re.match(rf"(?:[ \t]*(?:#.*|{GAP})?\n)*", script.chars)
    lines = list(script[: header.end() if header else 0].find_all(r"(?m)(?<=^#SBATCH)[^#\n]*"))
    budget.spend(sum(20 + 10 * len(line) for line in lines))
    return [word for line in lines for word in line.find_all(r"""[^\s"']+""")]


def environment(words: Sequence[Text], inherited: Mapping[str, Text]) -> dict[str, Text]:
    found = {}
    for variable, names in _VARIABLES.items():
        if (value := option(words, *names)) is not None:
            match = re.fullmatch(
                r"gpu:(?:[\w.-]+:)?(.+)" if variable.endswith("ON_NODE") else "(.+)", value.chars
            )
            if match or not re.search("[a-z]", value.chars):
                found[variable] = value[match.start(1) if match else 0 :]
    known = {**inherited, **found}
    nodes, per_node = known.get("SLURM_NNODES"), known.get("SLURM_NTASKS_PER_NODE")
    if found and "SLURM_NTASKS" not in found and nodes and per_node:
        if re.fullmatch(r"[0-9]{1,9} [0-9]{1,9}", f"{nodes.chars} {per_node.chars}"):
            tasks = Text.of(str(int(nodes.chars) * int(per_node.chars)), nodes.marks[0])
            found["SLURM_NTASKS"] = tasks.by_default((nodes + per_node).default)
        else:
            found["SLURM_NTASKS"] = nodes + Text.of("×", nodes.marks[0]) + per_node
    aliases = {"SLURM_JOB_NUM_NODES": "SLURM_NNODES", "SLURM_NPROCS": "SLURM_NTASKS"}
    return found | {alias: found[name] for alias, name in aliases.items() if name in found}


def option(words: Sequence[Text], *names: str) -> Text | None:
    """The last value that `words` give to one of these options."""
    found = None
    for index, word in enumerate(words):
        for name in names if word.chars.startswith(names) else ():
            if word.chars == name and index + 1 < len(words):
                found = words[index + 1]
            elif match := re.match(rf"{name}=" if len(name) > 2 else rf"{name}(?=[0-9{GAP}])", word.chars):
                found = word[match.end() :]
    return found
