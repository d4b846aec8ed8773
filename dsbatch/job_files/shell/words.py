"""Word expansion: quote removal, parameter and command substitution, and field splitting."""

import glob
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Protocol

from dsbatch.job_files.shell import arithmetic, parameters
from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.quoting import closing
from dsbatch.job_files.shell.state import DEFAULT_IFS, State, Value
from dsbatch.job_files.shell.text import GAP, Gap, Mark, Text, joined

_SPECIAL = re.compile(r"""[\\'"$`]|[<>]\(|(?<![^:=])~(?=[\w+-]*(?:[/:]|\Z))""")
_QUOTING = re.compile(r"""\\.|\$[({[']|['"`]""", re.DOTALL)
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
_SPLIT_NAME = re.compile(r"(?:(?:\\\n)+\w+)+", re.ASCII)
"""The rest of a variable's name, after a line continuation."""
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_IN_BACKTICKS = r"\\[\\$`]|\\|[^\\]+"
_WHOLE_ARRAY = re.compile(r"\$@|\$\{(@|\w+\[@\])\}")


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

    def set_scalar(self, name: str, text: Text, mark: Mark) -> None: ...


class Expander:
    def __init__(self, shell: Shell) -> None:
        self._shell, self._budget = shell, shell.budget

    def fields(self, raw: Text) -> list[Text]:
        return [joined(text for text, _ in field) for field in self.grouped(raw, splits=True)]

    def grouped(self, raw: Text, *, splits: bool) -> list[list[Segment]]:
        segments = list(self._segments(raw))
        if splits and self.has_brace_list(raw):
            return [[(_unknown_words(segments, "it is a brace expansion"), Kind.QUOTED)]]
        found: list[list[Segment]] = [[]]
        for text, kind in segments:
            separators = self._shell.state.separators if kind is Kind.EXPANDED else DEFAULT_IFS
            self._budget.spend(12 + len(separators))
            if kind is Kind.BREAK:
                found.append([])
            elif kind is Kind.QUOTED or (kind is Kind.EXPANDED and not splits):
                found[-1].append((text, kind))
            elif text and _splits_at_more_than_blanks(text, separators):
                found[-1].append((_unknown_words([(text, kind)], "it is split by $IFS"), kind))
            else:
                blanks = "".join(blank for blank in DEFAULT_IFS if blank in separators)
                for part in text.find_all(f"[{blanks}]+|[^{blanks}]+" if blanks else "(?s).+"):
                    self._budget.spend(15)
                    if part.chars[0] in blanks:
                        found.append([])
                    else:
                        found[-1].append((part, kind))
        return [_settled(field) for field in found if field]

    def has_brace_list(self, raw: Text) -> bool:
        """True for a word such as `a{1,2}` or `{1..3}`."""
        if "{" not in raw.chars:
            return False
        bare, position = [], 0
        while match := _QUOTING.search(raw.chars, position):
            self._budget.spend(8)
            bare.append(raw.chars[position : match.start()])
            position = match.end() if match[0][0] == "\\" else closing(raw.chars, match.start())
        inside = "_".join([*bare, raw.chars[position:]]).partition("{")[2].rpartition("}")[0]
        return "," in inside or ".." in inside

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
        result = arithmetic.Calculation(
            text.replaced('"', Text()),
            span,
            lambda name: joined(parameters.read(state, name, first)[:1]),
            lambda name, value: self._shell.set_scalar(name, value, first),
            self._budget,
        ).result()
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
                yield from self._double_quoted(inner) if symbol == '"' else [(inner, Kind.QUOTED)]
            elif symbol == "`" or (symbol == "$" and following in ("(", "[")):
                position = closing(chars, start)
                yield self._substitution(raw[start:position]), expanded
            elif symbol == "$" and following == "{":
                position = closing(chars, start)
                yield from self._braced(raw[start + 2 : position - 1], mark, quote)
            elif symbol == "$" and (name := _NAME.match(chars, position)):
                position = name.end()
                if split := _SPLIT_NAME.match(chars, position):
                    position = split.end()
                    yield parameters.unsupported(mark)[0], expanded
                    continue
                yield from self._braced(raw[start + 1 : position], mark, quote)
            elif not quote and symbol == "~":
                yield Text.unknown(Gap("opaque", "it is a home directory"), mark), Kind.QUOTED
            elif not quote and len(symbol) == 2:
                position = closing(chars, start)
                yield parameters.unsupported(mark)[0], Kind.QUOTED
            elif not quote and following == "'":
                position = closing(chars, start)
                self._budget.spend(10 * (position - start))
                yield _unescaped(raw[start + 2 : position - 1], mark), Kind.QUOTED
            elif not quote and following == '"':
                continue
            else:
                yield raw[start:position], plain
        if position < len(raw):
            yield raw[position:], plain

    def _double_quoted(self, inner: Text) -> list[Segment]:
        """Quotes make a word even if they hold nothing, except around `"$@"` or an array without items."""
        segments = list(self._segments(inner, '"'))
        if _WHOLE_ARRAY.fullmatch(inner.chars):
            return segments
        if "@" in inner.chars and not any(text for text, _ in segments):
            return [(_unknown_words([(inner, Kind.QUOTED)], parameters.UNSUPPORTED), Kind.QUOTED)]
        return [(Text(), Kind.QUOTED), *segments]

    def _substitution(self, raw: Text) -> Text:
        if raw.chars.startswith("$[") or (raw.chars.startswith("$((") and raw.chars.endswith("))")):
            return self.calculate(raw[2:-1], raw)
        inner = raw[2:-1] if raw.chars[0] == "$" else raw[1:-1]
        if raw.chars[0] == "`":
            self._budget.spend(10 * inner.chars.count("\\"))
            inner = joined(
                part[-1:] if part.chars[0] == "\\" else part for part in inner.find_all(_IN_BACKTICKS)
            )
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
        if head.prefix or (len(value) > 1 and not text):
            yield parameters.unsupported(mark)[0], Kind.QUOTED
            return
        is_missing = bool(text.outside) or not (text if ":" in match[0] else value)
        if action == "?" or (not is_missing and action != "+") or (not text.outside and _may_be_empty(text)):
            if action == "+":
                value = (parameters.maybe(self.whole(word), text),)
            elif action != "?" and _may_be_empty(text):
                value = (parameters.maybe(self.whole(word) + text, text),)
                if action == "=":
                    self._shell.set_scalar(head.name, value[0], mark)
            yield from self._items(value, head.index, mark, quote)
        elif is_missing != (action == "+"):
            name, segments = text.outside or text.default, []
            for part, kind in self._inside(word, quote):
                self._budget.spend(10 + 8 * len(part))
                segments.append((part.by_default(name), kind))
            if action == "=":
                assigned = joined(part for part, _ in segments)
                self._shell.set_scalar(head.name, assigned, mark)
                segments = [(assigned, Kind.QUOTED if quote else Kind.EXPANDED)]
            yield from segments

    def _inside(self, word: Text, quote: str) -> Iterator[Segment]:
        if quote and "\\ " in word.chars:  # bash splits the word here if the same quotes hold "$@".
            return iter([(parameters.unsupported(word.marks[0])[0], Kind.QUOTED)])
        if quote:
            self._budget.spend(10 * word.chars.count('"'))
            return self._segments(word.replaced(r'(?<!\\)"', Text()), quote)
        return ((text, Kind.EXPANDED if kind is Kind.BARE else kind) for text, kind in self._segments(word))

    def _items(self, value: Value, index: str, mark: Mark, quote: str) -> Iterator[Segment]:
        separators = self._shell.state.separators
        kind = Kind.QUOTED if quote else Kind.EXPANDED
        if not quote and len(value) > 1 and separators[:1] != " ":
            if index == "*" or not separators or separators.strip(DEFAULT_IFS):
                yield _unknown_words([(item, kind) for item in value], "it is split by $IFS"), kind
                return
        elif not quote or index != "@":
            yield joined(value, separators[:1]), kind
            return
        for number, item in enumerate(value):
            self._budget.spend(10)
            if number:
                yield Text.of(" ", mark), Kind.BREAK
            may_be_several = item.chars == GAP and not item.outside
            yield item, Kind.EXPANDED if may_be_several else kind


def _settled(field: list[Segment]) -> list[Segment]:
    """After an unknown part that may split the word, it is unknown which word the quoted blanks are in."""
    for start, (text, kind) in enumerate(field):
        if kind is Kind.EXPANDED and not text.is_known and not text.outside:
            if any(re.search(r"\s", later.chars) for later, _ in field[start + 1 :]):
                return [*field[:start], (_unknown_words(field[start:], "it has an unknown part"), kind)]
            break
    return field


def _splits_at_more_than_blanks(text: Text, separators: str) -> bool:
    others = set(separators) - set(DEFAULT_IFS)
    return bool(others) and (GAP in others or not others.isdisjoint(text.chars))


def _unknown_words(segments: list[Segment], why: str) -> Text:
    """Any number of words that are made of these segments."""
    text = joined((text for text, _ in segments), " ")
    return Text.unknown(Gap("either", why, options=text.chars), text.marks[0] if text else Mark("", 0))


def _unescaped(inner: Text, mark: Mark) -> Text:
    """The text of `$'...'`."""
    parts = []
    for part in inner.find_all(r"(?s)\\.?|[^\\]+"):
        if part.chars[0] == "\\" and part.chars[1:] not in _ESCAPES:
            return parameters.unsupported(mark)[0]
        parts.append(Text.of(_ESCAPES[part.chars[1]], mark) if part.chars[0] == "\\" else part)
    return joined(parts)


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
