"""A user's command, as a list of words with placeholders. No shell sees it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsbatch.errors import UnreadableError, nearest_word

PLACEHOLDERS = ("config", "micro_batch", "accumulation", "global_batch", "trial_dir")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    def uses(self, name: str) -> bool:
        return any(name in _PLACEHOLDER.findall(word) for word in self.words)

    def check_spelling(self, varied: Collection[str]) -> None:
        """Other braces are the program's own."""
        known = [*PLACEHOLDERS, *varied]
        for name in _PLACEHOLDER.findall(" ".join(self.words)):
            if name not in known and (near := nearest_word(name, known, 0.8)):
                raise UnreadableError(
                    f"The command has {{{name}}}, which is not filled in. Write {{{near}}}."
                )

    def naming(self, path: str) -> "Command":
        """With `{config}` where the file is named."""

        def swapped(word: str) -> str:
            flag, sign, value = word.partition("=") if word.startswith("-") else ("", "", word)
            is_same = Path(value).name == Path(path).name and Path(value).resolve() == Path(path).resolve()
            return f"{flag}{sign}{{config}}" if is_same else word

        return Command(tuple(map(swapped, self.words)))

    def filled(self, values: Mapping[str, Any]) -> list[str]:
        def value(match: re.Match[str]) -> str:
            return spelt(values[match[1]]) if match[1] in values else match[0]

        return [_PLACEHOLDER.sub(value, word) for word in self.words]

    def value(self, flag: str) -> str | None:
        if (place := self._place(flag)) is None:
            return None
        _, sign, value = self.words[place].partition("=")
        return value if sign else "".join(self.words[place + 1 : place + 2])

    def with_flag(self, flag: str, value: Any) -> "Command":
        words, place = list(self.words), self._place(flag)
        if place is None:
            words += [flag, spelt(value)]
        elif "=" in words[place]:
            words[place] = f"{words[place].partition('=')[0]}={spelt(value)}"
        else:
            is_bare = "".join(words[place + 1 : place + 2]).startswith("--")
            words[place + 1 : place + 2 - is_bare] = [spelt(value)]
        return Command(tuple(words))

    def _place(self, flag: str) -> int | None:
        """Of the last, in either spelling."""
        names = (word.partition("=")[0].replace("_", "-") for word in self.words)
        return max(
            (place for place, name in enumerate(names) if name == flag.replace("_", "-")), default=None
        )


def spelt(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
