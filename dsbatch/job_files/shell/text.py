"""Strings that track each character's source position (a `Mark`), and can have unknown parts (a `Gap`)."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

GAP = "\ufffc"
"""Stands for any number of unknown characters."""


@dataclass(frozen=True)
class Gap:
    kind: Literal["outside", "opaque", "either"]
    """What the unknown text can be.

    `outside` comes from the environment, and may be unset. `opaque` can be anything. `either` is one of
    several known texts.
    """
    why: str
    name: str = ""
    """The variable that would supply the text."""
    options: str = ""
    """For `either`, the words of the known alternatives."""


class Mark(NamedTuple):
    file: str
    line: int
    start: int = -1
    end: int = -1
    """The span of the file that holds the character, or the formula that gave it."""
    default: str = ""
    """If the character is only a default, the environment variable that can override it."""
    gap: Gap | None = None
    inputs: "tuple[tuple[str, Text], ...] | None" = None
    """For the result of a formula, the variables in it."""
    twins: "tuple[Mark, ...]" = ()
    """The positions in other branches that produce the same character."""


@dataclass(frozen=True, slots=True)
class Text:
    chars: str = ""
    marks: tuple[Mark, ...] = ()

    @classmethod
    def of(cls, chars: str, mark: Mark) -> "Text":
        """Generated text, which has the file and line of `mark` but no span that could be edited."""
        return cls(chars, (Mark(mark.file, mark.line, default=mark.default),) * len(chars))

    @classmethod
    def unknown(cls, gap: Gap, mark: Mark) -> "Text":
        return cls(GAP, (Mark(mark.file, mark.line, gap=gap),))

    def __len__(self) -> int:
        return len(self.chars)

    def __getitem__(self, span: slice) -> "Text":
        return Text(self.chars[span], self.marks[span])

    def __add__(self, other: "Text") -> "Text":
        return Text(self.chars + other.chars, self.marks + other.marks)

    @property
    def is_known(self) -> bool:
        return GAP not in self.chars

    @property
    def gaps(self) -> list[Mark]:
        return [self.marks[match.start()] for match in re.finditer(GAP, self.chars)]

    @property
    def weight(self) -> int:
        """The work of scanning the text, and the names and alternatives that its gaps stand for."""
        if GAP not in self.chars:
            return len(self.chars)
        gaps = (mark.gap for mark in self.gaps if mark.gap)
        return len(self.chars) + sum(12 + len(gap.name) + len(gap.options) for gap in gaps)

    @property
    def default(self) -> str:
        return next((mark.default for mark in self.marks if mark.default), "")

    @property
    def outside(self) -> str:
        """The name of the environment variable, if the whole text comes from the environment."""
        gaps = [mark.gap for mark in self.marks if mark.gap and mark.gap.kind == "outside"]
        return gaps[0].name if gaps and len(gaps) == len(self) else ""

    @property
    def key(self) -> str:
        """A string that is equal for two texts only if their values are certain to be equal."""
        gaps = (mark.gap for mark in self.gaps if mark.gap)
        names = (gap.name if gap.kind == "outside" else str(id(gap)) for gap in gaps)
        return re.sub(GAP, lambda _: f"<{next(names)}>", self.chars)

    def by_default(self, name: str) -> "Text":
        if not name:
            return self
        return Text(self.chars, tuple(mark._replace(default=mark.default or name) for mark in self.marks))

    def find_all(self, pattern: str) -> Iterator["Text"]:
        return (self[match.start() : match.end()] for match in re.finditer(pattern, self.chars))

    def replaced(self, pattern: str, new: "Text", count: int = 0) -> "Text":
        parts, end = [], 0
        for number, match in enumerate(re.finditer(pattern, self.chars), start=1):
            parts += [self[end : match.start()], new]
            end = match.end()
            if number == count:
                break
        return joined([*parts, self[end:]])


def joined(texts: Iterable[Text], separator: str = "") -> Text:
    chars: list[str] = []
    marks: list[Mark] = []
    for number, text in enumerate(texts):
        if number and separator:
            chars.append(separator)
            marks += Text.of(separator, marks[-1] if marks else Mark("", 0)).marks
        chars.append(text.chars)
        marks += text.marks
    return Text("".join(chars), tuple(marks))


def either(first: Text, second: Text, doubt: Mark, spend: Callable[[int], None]) -> Text:
    """Merge two alternatives: keep their common leading and trailing words, with a gap for the rest."""
    if first is second:
        return first
    spend(60 + first.weight + second.weight)
    a, b = first.chars, second.chars
    if first.key == second.key:
        return _twinned(first, second, spend)
    head = _common_prefix_length(a, b)
    while not (_is_between_words(a, head) and _is_between_words(b, head)):
        head -= 1
    tail = _common_prefix_length(a[head:][::-1], b[head:][::-1])
    while not (_is_between_words(a, len(a) - tail) and _is_between_words(b, len(b) - tail)):
        tail -= 1
    middle = one_of([first[head : len(a) - tail], second[head : len(b) - tail]], doubt)
    start = _twinned(first[:head], second[:head], spend)
    end = _twinned(first[len(a) - tail :], second[len(b) - tail :], spend)
    return joined(filter(None, (start, middle, end)), " ")


def one_of(texts: Iterable[Text], doubt: Mark) -> Text:
    whole = joined(texts, " ")
    gaps = [mark.gap for mark in whole.gaps if mark.gap]
    words = dict.fromkeys(" ".join([whole.chars, *(gap.options for gap in gaps)]).split())
    name = doubt.gap.name if doubt.gap else ""
    why = f"it depends on ${name}" if name else "it depends on a condition"
    return Text.unknown(Gap("either", why, name, " ".join(words)), doubt)


def _common_prefix_length(a: str, b: str) -> int:
    """The length of the common prefix of both strings, up to the first gap."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y or x == GAP), min(len(a), len(b)))


def _is_between_words(chars: str, index: int) -> bool:
    return index in (0, len(chars)) or chars[index - 1].isspace() or chars[index].isspace()


def _twinned(first: Text, second: Text, spend: Callable[[int], None]) -> Text:
    def both(a: Mark, b: Mark) -> Mark:
        if a is b or a[:4] == b[:4]:
            return a
        spend(20 + len(a.twins) + len(b.twins))
        twins = {twin[:4]: twin for twin in (*a.twins, b._replace(twins=()), *b.twins)}
        return a._replace(twins=tuple(twins.values()), default=a.default or b.default)

    return Text(first.chars, tuple(map(both, first.marks, second.marks)))
