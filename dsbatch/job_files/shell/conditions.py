"""`[ ... ]` and `[[ ... ]]`, which may be true, false or unknown."""

import operator
import re

from dsbatch.job_files.shell.arithmetic import whole_number
from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.parameters import is_supported, matcher
from dsbatch.job_files.shell.state import State, Truth
from dsbatch.job_files.shell.text import Text, joined
from dsbatch.job_files.shell.words import Kind, Segment, as_pattern

_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def test(fields: list[list[Segment]], state: State, *, is_double: bool) -> Truth:
    words = [joined(text for text, _ in field) for field in fields]
    state.budget.spend(3 * sum(map(len, fields)))
    state.budget.spend_on(words, each=10)
    symbols, depth, top_level = [word.chars for word in words], 0, {}
    if is_double and any(map(_has_attached_operator, fields)):
        return unknown_truth(joined(words))
    for index, symbol in enumerate(symbols):
        depth += (symbol == "(") - (symbol == ")")
        if not depth and 0 < index < len(symbols) - 1:
            top_level[symbol] = index

    def part(span: slice) -> Truth:
        return test(fields[span], state, is_double=is_double)

    for symbol, decisive in (("||", True), ("-o", True), ("&&", False), ("-a", False)):
        if symbol in top_level:
            return combined(
                part(slice(top_level[symbol])), part(slice(top_level[symbol] + 1, None)), decisive
            )
    match symbols:
        case []:
            return Truth(False)
        case ["!", _, *_]:
            return part(slice(1, None)).negated()
        case ["(", *_, ")"]:
            return part(slice(1, -1))
        case [_]:
            return _is_non_empty(words[0])
        case ["-n", _] if not is_double and words[1].outside and fields[1][0][1] is Kind.EXPANDED:
            return Truth(True)  # Unquoted and empty, it leaves `[ -n ]`.
        case ["-n", _]:
            return _is_non_empty(words[1])
        case ["-z", _]:
            return _is_non_empty(words[1]).negated()
        case ["-v", name] if name.isidentifier():
            if name not in state.variables:
                return Truth(False, name)
            first = state.value(name)[:1]
            return Truth(bool(first)) if joined(first).is_known else unknown_truth(first[0])
        case [_, "=" | "==" | "!=", _]:
            pattern = as_pattern(fields[2]) if is_double else words[2]
            truth = matches(words[0], pattern, state.budget, is_pattern=is_double)
            return truth.negated() if symbols[1] == "!=" else truth
        case [left, comparison, right] if comparison in _COMPARISONS:
            numbers = [whole_number(side if is_double else f"10#{side}") for side in (left, right)]
            if None not in numbers:
                return Truth(_COMPARISONS[comparison](*numbers), joined(words).default)
    return unknown_truth(joined(words))


def matches(word: Text, pattern: Text, budget: WorkBudget, *, is_pattern: bool = True) -> Truth:
    budget.spend_on([word, pattern], each=10)
    if is_pattern and set(pattern.chars) == {"*"}:
        return Truth(True)
    if not word or not pattern:
        return _is_non_empty(word + pattern).negated()
    if not (word + pattern).is_known or (is_pattern and not is_supported(pattern)):
        return unknown_truth(word + pattern)
    is_glob = is_pattern and re.search(r"[*?\[]", pattern.chars)
    is_equal = matcher(pattern.chars, budget)(word.chars) if is_glob else word.chars == pattern.chars
    return Truth(is_equal, (word + pattern).default)


def combined(first: Truth, second: Truth, decisive: bool) -> Truth:
    """Combine two conditions in three-valued logic: with `or` if `decisive` is true, else with `and`."""
    for wanted in (decisive, None):
        for truth in (first, second):
            if truth.value is wanted:
                return truth
    return first._replace(default=first.default or second.default)


def unknown_truth(text: Text) -> Truth:
    return Truth(None, doubt=next(iter(text.gaps), None))


def _has_attached_operator(field: list[Segment]) -> bool:
    """True for `(a` or `a&&b`, which are several words inside `[[ ... ]]`."""
    bare = "".join(text.chars if kind is Kind.BARE else "_" for text, kind in field)
    return bare not in ("(", ")", "&&", "||") and bool(re.search("[()&|<>]", bare))


def _is_non_empty(word: Text) -> Truth:
    if word.outside:
        return Truth(False, word.outside)
    return unknown_truth(word) if word and len(word.gaps) == len(word) else Truth(bool(word), word.default)
