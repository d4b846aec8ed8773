"""A user's command, as a list of words with placeholders. It is run without a shell."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsbatch.errors import UnreadableError, nearest_word
from dsbatch.files import is_within
from dsbatch.job_files.scripts.launcher import program_index
from dsbatch.job_files.shell.text import Mark, Text

PLACEHOLDERS = ("config", "micro_batch", "accumulation", "global_batch", "trial_dir")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    def uses(self, name: str) -> bool:
        return any(name in _PLACEHOLDER.findall(word) for word in self.words)

    def check_spelling(self, varied: Collection[str]) -> None:
        """Raise if a name in braces looks like a misspelt placeholder. Other braces are left alone."""
        known = [*PLACEHOLDERS, *varied]
        for name in _PLACEHOLDER.findall(" ".join(self.words)):
            if name not in known and (near := nearest_word(name, known, 0.8)):
                raise UnreadableError(
                    f"The command has {{{name}}}, which is not filled in. Write {{{near}}}."
                )

    def with_config_placeholder(self, path: str) -> "Command":
        """The command with `{config}` in place of each mention of the file at `path`."""

        def swapped(word: str) -> str:
            flag, sign, value = word.partition("=") if word.startswith("-") else ("", "", word)
            is_same = Path(value).name == Path(path).name and is_within(Path(value), Path(path))
            return f"{flag}{sign}{{config}}" if is_same else word

        return Command(tuple(map(swapped, self.words)))

    def filled(self, values: Mapping[str, Any]) -> list[str]:
        def value(match: re.Match[str]) -> str:
            return as_argument(values[match[1]]) if match[1] in values else match[0]

        return [_PLACEHOLDER.sub(value, word) for word in self.words]

    def value(self, flag: str) -> str | None:
        if (index := self._index_of(flag)) is None:
            return None
        _, sign, value = self.words[index].partition("=")
        return value if sign else "".join(self.words[index + 1 : index + 2])

    def flags(self) -> dict[str, str]:
        """Each flag's value, by its name without dashes. It is "true" for a flag that has none."""
        names = (word.partition("=")[0] for word in self.words if word.startswith("--"))
        values = {name[2:]: self.value(name) or "" for name in names}
        return {
            name: value if value and not value.startswith("--") else "true" for name, value in values.items()
        }

    def program(self) -> str:
        """The Python file or module that the command runs, or else its first word."""
        index = program_index([Text.of(word, Mark("", 0)) for word in self.words])
        return self.words[index or 0]

    def with_flag(self, flag: str, value: Any) -> "Command":
        words, index = list(self.words), self._index_of(flag)
        if index is None:
            words += [flag, as_argument(value)]
        elif "=" in words[index]:
            words[index] = f"{words[index].partition('=')[0]}={as_argument(value)}"
        else:
            is_bare = "".join(words[index + 1 : index + 2]).startswith("--")
            words[index + 1 : index + 2 - is_bare] = [as_argument(value)]
        return Command(tuple(words))

    def _index_of(self, flag: str) -> int | None:
        """The index of the flag's last occurrence, spelt with hyphens or underscores, or None."""
        names = (word.partition("=")[0].replace("_", "-") for word in self.words)
        return max(
            (index for index, name in enumerate(names) if name == flag.replace("_", "-")), default=None
        )


def as_argument(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
