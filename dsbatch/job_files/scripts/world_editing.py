"""Change the number of ranks that a script launches, or say what the user must set."""

from collections.abc import Iterator
from itertools import islice

from dsbatch.batch import divisors
from dsbatch.job_files.scripts.editing import Rereader, inputs_of_formula, spans_of, spliced
from dsbatch.job_files.scripts.guards import guard_at
from dsbatch.job_files.scripts.launcher import Part, Role, count_of
from dsbatch.job_files.scripts.script import AnyScript, LaunchScript
from dsbatch.job_files.shell import slurm
from dsbatch.job_files.shell.text import Text
from dsbatch.job_files.syntax.values import size_of
from dsbatch.units import counted

_USUAL_NODE_GPUS = 8
_MAX_PARTS, _MAX_INPUTS, _MAX_DEVICES = 16, 4, 64
Counts = dict[Role, int]


def with_world_size(script: AnyScript, gpus: int, per_node: int | None = None) -> tuple[AnyScript, list[str]]:
    """The script with a launch of `gpus` ranks where plain values give them, and warnings for the user."""
    old = _counts(script)
    if old.get(Role.TOTAL) == gpus and per_node in (None, old.get(Role.PER_NODE)):
        return script, []
    new = _wanted(script, old, gpus, per_node)
    edited, reread = script, Rereader(script)
    # Plain values go first, as a formula may follow them.
    for index, (role, text) in sorted(enumerate(_parts(script)), key=lambda pair: _is_formula(pair[1][1])):
        wanted = _wanted_value(role, text, old, new)
        if wanted and len(_parts(edited)) == len(_parts(script)):
            edited = _with_part(edited, index, wanted, reread)
    if size_of(edited.world.total.chars) != gpus:
        return script, [_advice(script, old, new)]
    return edited, list(dict.fromkeys(_warnings(script, edited, old, new)))


def _parts(script: LaunchScript) -> list[Part]:
    return [*script.world.factors, *script.world.echoes][:_MAX_PARTS]


def _is_formula(text: Text) -> bool:
    return text.marks[0].inputs is not None


def _counts(script: LaunchScript) -> Counts:
    """The nodes, the GPUs per node and the total, as far as they are known."""
    roles = {role for role, _ in script.world.factors}
    given = [*script.world.factors, *(each for each in script.world.echoes if Role.TOTAL in roles)]
    found = {role: count for role, text in reversed(given) if (count := count_of(role, text))}
    if Role.DEVICES in roles and Role.DEVICES in found:
        found[Role.PER_NODE] = found[Role.DEVICES]
    if total := size_of(script.world.total.chars):
        nodes = found.get(Role.NODES, 1)
        found |= {Role.TOTAL: total, Role.NODES: nodes, Role.PER_NODE: max(1, total // nodes)}
    return found


def _wanted(script: LaunchScript, old: Counts, gpus: int, per_node: int | None) -> Counts:
    if not per_node or gpus % per_node:
        most = old.get(Role.PER_NODE, _USUAL_NODE_GPUS)
        if gpus % most or all(role is not Role.NODES for role, _ in _parts(script)):
            most = max(most, _USUAL_NODE_GPUS * (old.get(Role.NODES, 1) == 1))
        per_node = max(size for size in divisors(gpus) if size <= most)
    return {Role.TOTAL: gpus, Role.NODES: gpus // per_node, Role.PER_NODE: per_node}


def _wanted_value(role: Role, text: Text, old: Counts, new: Counts) -> str | None:
    """The part's new text, or None if it does not repeat the old count."""
    count = count_of(role, text)
    if role is not Role.DEVICES:
        return str(new[role]) if count and count == old.get(role) else None
    if not count or Role.PER_NODE not in old or count % old[Role.PER_NODE]:
        return None
    listed, wanted = text.chars.split(","), count // old[Role.PER_NODE] * new[Role.PER_NODE]
    unused = (str(index) for index in range(_MAX_DEVICES) if str(index) not in listed)
    return ",".join([*listed, *unused][:wanted])


def _with_part(script: AnyScript, index: int, wanted: str, reread: Rereader[AnyScript]) -> AnyScript:
    text = _parts(script)[index][1]
    if text.chars == wanted:
        return script
    for source, value in _sources(text, wanted):
        spans = spans_of(script, source)
        edited = reread(spliced(script, spans, value)) if spans and not guard_at(script, spans) else None
        if edited and [each.chars for _, each in _parts(edited)[index : index + 1]] == [wanted]:
            return edited
    return script


def _sources(text: Text, wanted: str) -> Iterator[tuple[Text, str]]:
    """The plain values that could be changed to give `wanted`, each with its new value."""
    if not _is_formula(text):
        yield text, wanted
    elif (now := size_of(text.chars)) and (new := size_of(wanted)):
        for _, inner in islice(inputs_of_formula(text), _MAX_INPUTS):
            if (count := size_of(inner.chars)) and not _is_formula(inner) and not count * new % now:
                yield inner, str(count * new // now)


def _warnings(script: LaunchScript, edited: LaunchScript, old: Counts, new: Counts) -> Iterator[str]:
    for (role, before), (_, after) in zip(_parts(script), _parts(edited), strict=False):
        if before.chars != after.chars and after.default and not _is_formula(after):
            yield f"Only the default of {role.value} is changed, and ${after.default} overrides it."
    if old.get(Role.NODES) == 1 < new[Role.NODES]:
        yield (
            f"The job now takes {new[Role.NODES]} nodes. "
            "Its launcher needs their addresses: a rendezvous endpoint, or a hostfile."
        )
    call = edited.launches[-1]
    rank = slurm.option(call.words, "--node_rank", "--node-rank", "--machine_rank")
    if (index := size_of((rank or call.environment.get("NODE_RANK", Text())).chars) or 0) >= new[Role.NODES]:
        yield f"The job now takes {counted(new[Role.NODES], 'node')}, so leave out node rank {index}."


def _advice(script: LaunchScript, old: Counts, new: Counts) -> str:
    steps = []
    for role, text in script.world.factors:
        wanted = new[Role.PER_NODE if role is Role.DEVICES else role]
        if count_of(role, text) != wanted:
            steps.append(_step(script, role, text, wanted))
    roles = {role for role, _ in script.world.factors}
    if roles and new[Role.NODES] > 1 and not roles & {Role.NODES, Role.TOTAL}:
        steps.append(
            f"give the launcher {new[Role.NODES]} nodes (--nnodes for torchrun, --num_nodes for deepspeed)"
        )
    now = (
        f"still launches {counted(old[Role.TOTAL], 'rank')}"
        if Role.TOTAL in old
        else "does not fix its world size"
    )
    fix = " and ".join(steps) or f"launch it on {counted(new[Role.TOTAL], 'GPU')}"
    return f"{script.name} {now}, and its sizes are for {new[Role.TOTAL]}: {fix}."


def _step(script: LaunchScript, role: Role, text: Text, wanted: int) -> str:
    gap, mark = next((mark.gap for mark in text.gaps), None), text.marks[0]
    supplied = (name for name, value in script.environment.items() if value == text.chars and not mark.line)
    name = gap.name if gap else text.default or next(supplied, "")
    value = ",".join(map(str, range(min(wanted, _MAX_DEVICES)))) if role is Role.DEVICES else wanted
    if name.startswith("SLURM_") and role is Role.NODES:
        return f"submit it with `sbatch --nodes {wanted}`, which sets {name}"
    if name.isidentifier() and (len(text) == 1 or not gap):
        return f"set {name}={value}"
    return f"make {role.value} {value} at {mark.file}:{mark.line}"
