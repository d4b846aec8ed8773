"""The statements and built-ins that set variables."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tree_sitter import Node

from dsbatch.jobs.shell import parameters
from dsbatch.jobs.shell.budget import COPIED_PER_UNIT
from dsbatch.jobs.shell.interpreter import Interpreter
from dsbatch.jobs.shell.state import ARGUMENTS, Truth, Value
from dsbatch.jobs.shell.text import Gap, Mark, Text, joined, one_of

_TRUE = Truth(True)
_MAX_ARGUMENTS = 999


class Assigner:
    def __init__(self, flow: Interpreter) -> None:
        self._flow = flow
        self._shadowed: list[dict[str, Value | None]] = []
        """For each function on the call stack, the outer values that its local variables shadow."""
        self._exports_all = False
        self._items: dict[str, set[str]] = defaultdict(set)
        """For each array, the names such as `A[1]` that any branch has given to its items."""

    def run(self, node: Node) -> Truth:
        flow = self._flow
        if node.type == "variable_assignment":
            self.assign(node)
            return Truth(None) if re.search(r"\$\([^(]|`", flow.source.raw(node).chars) else _TRUE
        if node.type == "unset_command":
            for word in flow.words.fields(flow.source.raw(node))[1:]:
                self._set_item(word.chars, ())
        elif node.type == "declaration_command":
            self._declare(node)
        return _TRUE

    def assign(self, node: Node) -> str:
        """Run an assignment, and return the variable's name."""
        flow, raw, mark = self._flow, self._flow.source.raw(node), self._flow.source.mark(node)
        flow.budget.spend(20 + 3 * node.child_count)
        head = parameters.head_of(raw, flow.words.whole)
        array = node.child_by_field_name("value")
        if array and array.type == "array":
            flow.budget.spend(3 * array.child_count)
            raws = [flow.source.raw(child) for child in array.named_children if child.type != "comment"]
            value = tuple(word for each in raws for word in flow.words.fields(each))
            if any(each.chars.startswith("[") and "]=" in each.chars for each in raws[:1]):
                value = (Text.unknown(Gap("opaque", "it comes from an associative array"), mark),)
            earlier = flow.state.variables.get(head.name, ()) if head.rest.chars.startswith("+") else ()
            flow.budget.spend(len(earlier) // COPIED_PER_UNIT)
            self._set(head.name, earlier + value)
            return head.name
        text = flow.words.whole(head.rest[head.rest.chars.find("=") + 1 :])
        first, *others = flow.state.variables.get(head.name) or (Text(),)
        if head.index:
            flow.budget.spend_on([first, *others], each=40)
            whole = joined([first, *others, text], " ")
            self._set(head.name, (one_of([whole], mark),), keeps_items=head.index.isalnum())
            self._set_item(f"{head.name}[{head.index}]", (text,))
        else:
            text = first + text if head.rest.chars.startswith("+") else text
            flow.budget.spend((len(text) + 2 * len(others)) // COPIED_PER_UNIT)
            self._set(head.name, (text, *others))
        return head.name

    def built_in(self, name: str, words: list[Text], mark: Mark) -> Truth | None:
        """Run a built-in that sets variables, and return its status. Returns None for any other command."""
        flow, symbols = self._flow, [word.chars for word in words]
        if name == "getopts" and not self._arguments():
            return Truth(False, "1")
        if name == "read" and flow.stdin and symbols[-3:-1] == ["-d", ""]:  # It reads a whole here-document.
            self._set(symbols[-1], (flow.stdin.replaced(r"\A\s+|\s+\Z", Text()),))
            return Truth(False)
        if name in ("read", "mapfile", "readarray", "getopts") or (name == "printf" and "-v" in symbols):
            for variable in filter(str.isidentifier, [*symbols, "OPTARG"]):
                self._set(variable, (Text.unknown(Gap("opaque", f"it is set by `{name}`"), mark),))
            return Truth(None)
        if name == "let":
            for word in filter(None, words):
                flow.words.calculate(word, word)
        elif name == "shift" and (arguments := self._arguments()):
            count = int(symbols[0]) if symbols and re.fullmatch("[0-9]{1,3}", symbols[0]) else 1
            flow.state.variables[ARGUMENTS] = arguments[count:]
        elif name == "set":
            self._exports_all |= bool(re.search(r"(^| )-[a-z]*a|allexport", " ".join(symbols)))
            if "--" in symbols:
                flow.state.variables[ARGUMENTS] = tuple(words[symbols.index("--") + 1 :])
        elif name != "shift":
            return None
        return _TRUE

    @contextmanager
    def scope(self, arguments: Sequence[Text] | None) -> Iterator[None]:
        self._shadowed.append({})
        if arguments is not None:
            self._shadow(ARGUMENTS)
            self._flow.state.variables[ARGUMENTS] = tuple(arguments)
        yield
        variables = self._flow.state.variables
        for name, value in self._shadowed.pop().items():
            variables.pop(name, None)
            variables |= {} if value is None else {name: value}

    def _arguments(self) -> Value:
        """The positional arguments: those of the running function, or those that --env gives by number."""
        variables = self._flow.state.variables
        given: list[Text] = []
        while len(given) < _MAX_ARGUMENTS and (value := variables.get(str(len(given) + 1))):
            given.append(value[0])
        self._flow.budget.spend(2 * len(given) + len(variables.get(ARGUMENTS, ())) // COPIED_PER_UNIT)
        return variables.get(ARGUMENTS, tuple(given))

    def _declare(self, node: Node) -> None:
        flow, keyword = self._flow, node.children[0].type
        options: set[str] = set()
        for child in node.named_children:
            raw = flow.source.raw(child)
            is_local = (
                keyword in ("local", "declare", "typeset") and "g" not in options and bool(self._shadowed)
            )
            if raw.chars.startswith("-"):
                flow.budget.spend_on([raw], each=10)
                options.update(raw.chars)
                continue
            for word in [raw] if child.type == "variable_assignment" else flow.words.fields(raw):
                if not (match := re.match(r"(\w+)(\+?=|\[|$)", word.chars)):
                    flow.trace.unread.append(flow.source.mark(node))
                    continue
                if is_local:
                    self._shadow(match[1])
                if child.type == "variable_assignment":
                    self.assign(child)
                elif match[2] or is_local:
                    self._set(match[1], (word[match.end() :],) if match[2] else ())
                if set("in") & options and match[2]:
                    formula = flow.state.scalar(match[1]) or Text.of("0", word.marks[0])
                    self._set(
                        match[1],
                        (formula if formula.chars.isdigit() else flow.words.calculate(formula, formula),),
                    )
                if keyword == "export" or "x" in options:
                    flow.state.exported.add(match[1])

    def _shadow(self, name: str) -> None:
        self._shadowed[-1].setdefault(name, self._flow.state.variables.get(name))

    def _set_item(self, key: str, value: Value) -> None:
        name, bracket, _ = key.partition("[")
        if bracket:
            self._items[name].add(key)
        self._flow.state.variables[key] = value

    def _set(self, name: str, value: Value, *, keeps_items: bool = False) -> None:
        state = self._flow.state
        if name in self._items and not keeps_items:
            state.budget.spend(len(self._items[name]))
            for key in self._items[name]:
                state.variables.pop(key, None)
        state.variables[name] = value
        if self._exports_all:
            state.exported.add(name)
