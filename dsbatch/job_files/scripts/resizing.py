"""Write a world size and flags into a script, and say what else changes with them."""

from collections.abc import Collection, Mapping

from dsbatch.errors import DsbatchError
from dsbatch.job_files.findings import GPUS, Setting
from dsbatch.job_files.scripts.editing import dependent_flags, with_settings
from dsbatch.job_files.scripts.effects import is_world_size
from dsbatch.job_files.scripts.script import AnyScript
from dsbatch.job_files.scripts.world_editing import with_world_size
from dsbatch.job_files.syntax.document import KeyPath


def resized(
    script: AnyScript,
    gpus: int | None,
    flags: Mapping[str, Setting],
    keys: Mapping[KeyPath, int],
    per_node: int | None = None,
    following: Collection[str] = (),
) -> tuple[AnyScript, list[str]]:
    """The edited script, and warnings for the user. `keys` are set wherever its DeepSpeed JSON has them.

    With `gpus` None, the launcher's options are left alone. The `following` flags may change with the sizes.
    """
    moved, warnings = with_world_size(script, gpus, per_node) if gpus else (script, [])
    edited = with_settings(moved, flags, keys, original=script, following=following)
    if edited.world.total.chars not in (moved.world.total.chars, str(gpus)):
        mark = script.mark_of(GPUS)
        raise DsbatchError(
            f"{mark.file}:{mark.line}: The world size shares its definition with a size that would change. "
            "Write that size as a number first."
        )
    changed = dependent_flags(script, edited, {})
    for name in flags:
        if name in changed and (flag := edited.flags.get(name)) and flag.value.default:
            default = flag.value.default
            warnings.append(
                f"Only the default of {edited.spelled(name)} is changed, and ${default} overrides it."
            )
    if others := [edited.spelled(name) for name in changed if name not in flags and not is_world_size(name)]:
        warnings.append(f"These flags are built from the sizes, and change with them: {', '.join(others)}.")
    return edited, warnings
