"""Word expansion: quote removal, parameter and command substitution, and field splitting."""

import glob
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Protocol

from dsbatch.jobs.shell import arithmetic, parameters
from dsbatch.jobs.shell.budget import WorkBudget
from dsbatch.jobs.shell.state import State, Value
from dsbatch.jobs.shell.text import Gap, Mark, Text, joined

_SPECIAL = re.compile(r"""[\\'"$`]|[<>]\(""")
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
_CLOSERS = {"(": ")", "{": "}", "[": "]", '"': '"', "'": "'", "`": "`"}


class Kind(Enum):
    BARE = auto()
    QUOTED = auto()
    EXPANDED = auto()
    """The result of an unquoted expansion."""
    BREAK = auto()
    """The boundary between two items of an array."""


Segment = tuple[Text, Kind]


class Shell(Protocol):
    budget: WorkBudget
    state: State

    def output_of(self, commands: Text) -> Text: ...


class Expander:
    def __init__(self, shell: Shell) -> None:
        self._shell, self._budget = shell, shell.budget

    def fields(self, raw: Text, *, splits: bool = True) -> list[Text]:
        return [joined(text for text, _ in field) for field in self.grouped(raw, splits=splits)]

    def grouped(self, raw: Text, *, splits: bool) -> list[list[Segment]]:
        found: list[list[Segment]] = [[]]
        for text, kind in self._segments(raw):
            self._budget.spend(15)
            if kind is Kind.BREAK:
                found.append([])
            elif kind is Kind.QUOTED or (kind is Kind.EXPANDED and not splits):
                found[-1].append((text, kind))
            else:
                for part in text.find_all(r"[ \t\n]+|[^ \t\n]+"):
                    self._budget.spend(15)
                    if part.chars[0] in " \t\n":
                        found.append([])
                    else:
                        found[-1].append((part, kind))
        return [field for field in found if field]

    def whole(self, raw: Text, quote: str = "") -> Text:
        """Expand without field splitting. `quote` is `"` in double quotes, and `<<` in a here-document."""
        if not _SPECIAL.search(raw.chars):
            self._budget.spend(5 + raw.weight)
            return raw
        return joined(text for text, _ in self._segments(raw, quote))

    def pattern(self, raw: Text) -> Text:
        return as_pattern(list(self._segments(raw)))

    def calculate(self, formula: Text, around: Text) -> Text:
        """Evaluate an arithmetic expression. `around` is the source text that a number could replace."""
        first, last, state = around.marks[0], around.marks[-1], self._shell.state
        is_one_span = first.file == last.file and 0 <= first.start < last.end and around.chars[0] in "$`"
        span = Mark(first.file, first.line, *((first.start, last.end) if is_one_span else (-1, -1)))
        text = self.whole(formula, "<<")
        self._budget.spend(100 + 20 * len(text))
        result = arithmetic.calculate(
            text.replaced('"', Text()),
            span,
            lambda name: joined(parameters.read(state, name, first)[:1]),
            lambda name, value: state.variables.update({name: (value,)}),
            self._budget,
        )
        if not result.is_known:
            return result
        named = [(name, state.scalar(name) or Text()) for name in re.findall(r"\$\{?(\w+)", formula.chars)]
        mark = result.marks[0]._replace(inputs=(*(result.marks[0].inputs or ()), *named))
        return Text(result.chars, (mark,) * len(result))

    def _segments(self, raw: Text, quote: str = "") -> Iterator[Segment]:
        chars, position = raw.chars, 0
        self._budget.spend(15 + raw.weight)
        plain, expanded = (Kind.QUOTED, Kind.QUOTED) if quote else (Kind.BARE, Kind.EXPANDED)
        while match := _SPECIAL.search(chars, position):
            self._budget.spend(20)
            start, symbol, mark = match.start(), match[0], raw.marks[match.start()]
            if position < start:
                yield raw[position:start], plain
            position, following = start + 1, chars[start + 1 : start + 2]
            if symbol == "\\":
                if quote and following not in "$`\\\n" + quote.strip("<"):
                    yield raw[start:position], plain
                else:
                    position += 1
                    if following != "\n":
                        yield raw[start + 1 : position], Kind.QUOTED
            elif symbol in "'\"" and not quote:
                position = closing(chars, start)
                inner = raw[start + 1 : position - 1]
                if not re.fullmatch(r"\$@|\$\{(@|\w+\[@\])\}", inner.chars):
                    yield Text(), Kind.QUOTED
                yield from self._segments(inner, '"') if symbol == '"' else [(inner, Kind.QUOTED)]
            elif symbol == "`" or (symbol == "$" and following in ("(", "[")):
                position = closing(chars, start + (symbol == "$"))
                yield self._substitution(raw[start:position]), expanded
            elif symbol == "$" and following == "{":
                position = closing(chars, start + 1)
                yield from self._braced(raw[start + 2 : position - 1], mark, quote)
            elif symbol == "$" and (name := _NAME.match(chars, position)):
                position = name.end()
                yield from self._braced(raw[start + 1 : position], mark, quote)
            elif not quote and (len(symbol) == 2 or following == "'"):
                position = closing(chars, start + 1)
                yield (
                    Text.unknown(Gap("opaque", "it uses syntax that dsbatch does not interpret"), mark),
                    Kind.QUOTED,
                )
            else:
                yield raw[start:position], plain
        if position < len(raw):
            yield raw[position:], plain

    def _substitution(self, raw: Text) -> Text:
        if raw.chars.startswith("$[") or (raw.chars.startswith("$((") and raw.chars.endswith("))")):
            return self.calculate(raw[2:-1], raw)
        inner = raw[2:-1] if raw.chars[0] == "$" else raw[1:-1]
        if match := re.match(r"\s*expr\s", inner.chars):
            words = self.fields(inner[match.end() :])
            if all(re.fullmatch(r"[-+*/%()]|[1-9]\d*", word.chars) or not word.is_known for word in words):
                return self.calculate(joined(words, " "), raw)
        output = self._shell.output_of(inner)
        self._budget.spend_on([output])
        return output[: len(output.chars.rstrip("\n"))]

    def _braced(self, inner: Text, mark: Mark, quote: str) -> Iterator[Segment]:
        state = self._shell.state
        self._budget.spend(40)
        head = parameters.head_of(inner, lambda raw: self.whole(raw, "<<"))
        value = parameters.read(state, head.name, mark, head.index)
        if not (match := re.match(r":?[-=+?]", head.rest.chars)):
            value = parameters.changed(state, value, head, mark, self.pattern, self.whole)
            yield from self._items(value, head.index, mark, quote)
            return
        text, word, action = joined(value), head.rest[match.end() :], match[0][-1]
        is_missing = bool(text.outside) or not (text if ":" in match[0] else value)
        if action == "?" or (not is_missing and action != "+") or (not text.outside and _may_be_empty(text)):
            if action == "+":
                value = (parameters.maybe(self.whole(word), text),)
            elif action != "?" and _may_be_empty(text):
                value = (parameters.maybe(self.whole(word) + text, text),)
            yield from self._items(value, head.index, mark, quote)
        elif is_missing != (action == "+"):
            name, segments = text.outside or text.default, []
            for part, kind in self._inside(word, quote):
                self._budget.spend(10 + 8 * len(part))
                segments.append((part.by_default(name), kind))
            if action == "=":
                state.variables[head.name] = (joined(part for part, _ in segments),)
            yield from segments

    def _inside(self, word: Text, quote: str) -> Iterator[Segment]:
        if quote:
            self._budget.spend(10 * word.chars.count('"'))
            return self._segments(word.replaced(r'(?<!\\)"', Text()), quote)
        return ((text, Kind.EXPANDED if kind is Kind.BARE else kind) for text, kind in self._segments(word))

    def _items(self, value: Value, index: str, mark: Mark, quote: str) -> Iterator[Segment]:
        if not quote or index != "@":
            yield joined(value, " "), Kind.QUOTED if quote else Kind.EXPANDED
            return
        for number, item in enumerate(value):
            self._budget.spend(10)
            if number:
                yield Text.of(" ", mark), Kind.BREAK
            yield item, Kind.QUOTED


def _may_be_empty(text: Text) -> bool:
    return 0 < len(text.gaps) == len(text)


def as_pattern(segments: list[Segment]) -> Text:
    """The segments as an `fnmatch` pattern, in which quoted text matches literally."""
    return joined(
        Text.of(glob.escape(text.chars), text.marks[0])
        if kind is Kind.QUOTED and text and text.is_known
        else text
        for text, kind in segments
    )


def closing(chars: str, start: int) -> int:
    """The offset just past the character that closes the quote or bracket at `start`."""
    stack, position = [chars[start]], start + 1
    while stack and position < len(chars):
        char, inside = chars[position], stack[-1]
        if char == _CLOSERS[inside]:
            stack.pop()
        elif char == "\\" and inside != "'":
            position += 1
        elif inside not in "'`":
            if char == "$" and chars[position + 1 : position + 2] in ("(", "{"):
                position += 1
                stack.append(chars[position])
            elif char == "`" or (inside != '"' and (char in "'\"" or char == inside != "{")):
                stack.append(char)
        position += 1
    return position
