"""Bash's integer arithmetic, in which a value may be unknown."""

import operator
import re
from collections.abc import Callable
from contextlib import suppress

from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.text import GAP, Gap, Mark, Text

_TOKEN = rf"[\w#{GAP}]+|\+\+|--|\*\*|<<|>>|&&|\|\||[-+*/%<>=!]=|\S"
_NAME = r"[A-Za-z_]\w*"
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "||": lambda a, b: bool(a or b),
    "&&": lambda a, b: bool(a and b),
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "<<": lambda a, b: a << min(b, 64),
    ">>": operator.rshift,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda a, b: a - b * _quotient(a, b),
    "**": lambda a, b: a ** (b if b < 64 else 64 + b % 2),
}


def assigned_names(formula: str) -> list[str]:
    pattern = rf"\b({_NAME})\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)\s*({_NAME})"
    return ["".join(groups) for groups in re.findall(pattern, formula)]


class Calculation:
    """An arithmetic expression. `span` is the source text that a literal number could replace."""

    def __init__(
        self,
        formula: Text,
        span: Mark,
        read: Callable[[str], Text],
        write: Callable[[str, Text], None],
        budget: WorkBudget,
    ) -> None:
        self._budget = budget
        self._formula = formula
        self._tokens = list(formula.find_all(_TOKEN))[::-1]
        self._span = span
        self._read = read
        self._write = write
        self._inputs = [("", token) for token in self._tokens[::-1] if not token.is_known or token.default]
        self._conditional_depth = 0

    def result(self) -> Text:
        with suppress(ValueError, ArithmeticError, IndexError):
            value = self._assignment()
            while self._take(","):
                value = self._assignment()
            if not self._tokens:
                return self._as_text(value)
        unknown = self._as_text(None)
        for name in assigned_names(self._formula.chars):
            self._write(name, unknown)
        return unknown

    def _as_text(self, value: int | None) -> Text:
        self._budget.spend_on(text for _, text in self._inputs)
        if value is None:
            cause = next((mark for _, text in self._inputs for mark in text.gaps), self._span)
            why, name = (
                (cause.gap.why, cause.gap.name) if cause.gap else ("its formula cannot be evaluated", "")
            )
            return Text.unknown(Gap("either", why, name), cause)
        default = next((text.default for _, text in self._inputs if text.default), "")
        mark = self._span._replace(default=default, inputs=tuple(self._inputs))
        return Text(str(value), (mark,) * len(str(value)))

    def _take(self, *symbols: str) -> str:
        return self._tokens.pop().chars if self._tokens and self._tokens[-1].chars in symbols else ""

    def _assignment(self) -> int | None:
        if len(self._tokens) > 2 and re.fullmatch("[-+*/%]?=", symbol := self._tokens[-2].chars):
            name, _ = self._tokens.pop().chars, self._tokens.pop()
            value = self._assignment()
            return self._set(name, value if symbol == "=" else _apply(symbol[0], self._variable(name), value))
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        self._conditional_depth += 1
        if_true, _, if_false = self._assignment(), self._take(":"), self._assignment()
        self._conditional_depth -= 1
        return None if condition is None else if_true if condition else if_false

    def _binary(self, min_precedence: int) -> int | None:
        value = self._unary()
        while self._tokens and (level := _PRECEDENCE.get(self._tokens[-1].chars, -1)) >= min_precedence:
            symbol = self._tokens.pop().chars
            self._conditional_depth += level < 2
            value = _apply(symbol, value, self._binary(level + (symbol != "**")))
            self._conditional_depth -= level < 2
        return value

    def _unary(self) -> int | None:
        token = self._tokens.pop().chars
        if token in ("-", "+", "!"):
            return _apply(token.replace("!", "=="), 0, self._unary())
        if token in ("++", "--"):
            name = self._tokens.pop().chars
            return self._set(name, _apply(token[0], self._variable(name), 1))
        if token == "(":
            value = self._assignment()
            if not self._take(")"):
                raise ValueError
            return value
        if not re.fullmatch(_NAME, token):
            return whole_number(token)
        value = self._variable(token)
        if step := self._take("++", "--"):
            self._set(token, _apply(step[0], value, 1))
        return value

    def _variable(self, name: str) -> int | None:
        text = self._read(name)
        self._inputs.append((name, text))
        return whole_number(text.chars.strip() or "0")

    def _set(self, name: str, value: int | None) -> int | None:
        if self._conditional_depth or not re.fullmatch(_NAME, name):
            raise ValueError
        self._write(name, self._as_text(value))
        return value


def whole_number(word: str) -> int | None:
    """Parse an integer as bash does, where a leading zero means octal. None if it is not one."""
    for pattern, base in (
        (r"(?:10#|(?!0))(-?[0-9]{1,18})", 10),
        ("(0[0-7]{0,18})", 8),
        ("0x([0-9a-f]{1,15})", 16),
    ):
        if match := re.fullmatch(pattern, word):
            return int(match[1], base)
    return None


def _apply(symbol: str, a: int | None, b: int | None) -> int | None:
    if a is None or b is None:
        return None
    value = _OPERATIONS[symbol](a, b)
    return int(value) if isinstance(value, int) and abs(value) < 2**63 else None
