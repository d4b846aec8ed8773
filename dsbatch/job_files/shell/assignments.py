"""The statements and built-ins that set variables."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tree_sitter import Node

from dsbatch.job_files.shell import parameters
from dsbatch.job_files.shell.budget import COPIED_PER_UNIT
from dsbatch.job_files.shell.interpreter import Interpreter
from dsbatch.job_files.shell.state import ARGUMENTS, DEFAULT_IFS, OPTIONS, TRUE, UNKNOWN, Truth, Value
from dsbatch.job_files.shell.text import Mark, Text, joined, one_of
from dsbatch.job_files.shell.variables import Shadowed

DECLARERS = ("export", "declare", "typeset", "local", "readonly")
_MAX_ARGUMENTS = 999
_TARGET = re.compile(r"([A-Za-z_]\w*)(?:\[(.*?)\])?(\+?=|\Z)", re.ASCII | re.DOTALL)


class _Assignment(NamedTuple):
    """An assignment whose words are expanded."""

    name: str
    subscript: Text | None
    appends: bool
    value: Text | list[Text] | None
    """A list for an array, and None if a declaration gives only the name."""


class Assigner:
    def __init__(self, flow: Interpreter) -> None:
        self._flow, self._variables = flow, flow.variables

    def run(self, node: Node) -> Truth:
        flow, mark = self._flow, self._flow.source.mark(node)
        if node.type == "variable_assignment":
            self._apply(self._expanded(node), mark)
            return UNKNOWN if re.search(r"\$\([^(]|`", flow.source.raw(node).chars) else TRUE
        if node.type == "unset_command":
            self._unset(flow.words.fields(flow.source.raw(node))[1:], mark)
        elif node.type == "declaration_command":
            self._declare(node, mark)
        return TRUE

    def assign_for_command(self, nodes: Sequence[Node]) -> Shadowed:
        """Run the assignments in front of a command. Returns what they hide until the command ends."""
        shadowed: Shadowed = {}
        for node in nodes:
            assignment, mark = self._expanded(node), self._flow.source.mark(node)
            earlier = joined(parameters.read(self._flow.state, assignment.name, mark) * assignment.appends)
            is_plain = self._flow.state.attributes_of(assignment.name) <= {"x", "x?"}
            # In a command substitution, a built-in can make bash drop the earlier assignments.
            commands = re.split(r"\$\((?!\()|`", self._flow.source.raw(node).chars, maxsplit=1)[1:]
            is_sure = shadowed.keys().isdisjoint(re.findall(r"\w+", "".join(commands)))
            self._variables.shadow(assignment.name, shadowed)
            if isinstance(assignment.value, Text) and is_sure and (is_plain or not assignment.appends):
                self._variables.set_scalar(assignment.name, earlier + assignment.value, mark)
            else:
                self._variables.forget(assignment.name, parameters.UNSUPPORTED, mark)
            self._variables.add_attributes(assignment.name, "x")
        return shadowed

    def built_in(self, name: str, words: list[Text], mark: Mark) -> Truth | None:
        """Run a built-in that sets variables, and return its status. Returns None for any other command."""
        flow, symbols = self._flow, [word.chars for word in words]
        if name == "getopts" and not self._arguments():
            return Truth(False, "1")
        if name == "read" and (text := self._whole_input(symbols)) is not None:
            self._variables.set_scalar(symbols[-1], text, mark)
            return Truth(False)
        if name in ("read", "mapfile", "readarray", "getopts") or (name == "printf" and "-v" in symbols):
            self._set_by_command(name, symbols, mark)
            return UNKNOWN
        if name == "let":
            for word in filter(None, words):
                flow.words.calculate(word, word)
            return UNKNOWN
        if name == "shift":
            return self._shift(symbols[0] if symbols else "1", mark)
        if name == "set":
            self._set(words)
        elif name == "unset":
            self._unset(words, mark)
        elif name in DECLARERS:  # After a prefix or with quotes, bash expands its words by other rules.
            for symbol in symbols:
                if target := _TARGET.match(symbol):
                    self._variables.forget_prefixed(target[1], mark)
                    self._variables.forget_local(target[1], mark)
                    self._variables.lose(target[1], mark)
                elif not symbol.startswith(("-", "+")):
                    flow.trace.unread.append(mark)
        else:
            return None
        return TRUE

    def _expanded(self, node: Node) -> _Assignment:
        flow, raw, mark = self._flow, self._flow.source.raw(node), self._flow.source.mark(node)
        flow.budget.spend(20 + 3 * node.child_count)
        if not (target := _TARGET.match(raw.chars)):
            flow.trace.unread.append(mark)
            return _Assignment("", None, False, None)
        index = None if target[2] is None else flow.words.whole(raw[target.start(2) : target.end(2)])
        array = node.child_by_field_name("value")
        if not array or array.type != "array":
            return _Assignment(target[1], index, target[3] == "+=", flow.words.whole(raw[target.end() :]))
        flow.budget.spend(3 * array.child_count)
        raws = [flow.source.raw(child) for child in array.named_children]
        items = [word for item in raws for word in flow.words.fields(item)]
        if any(item.chars.startswith("[") and re.search(r"\]\+?=", item.chars) for item in raws):
            return _Assignment(target[1], None, False, list(parameters.unsupported(mark)))
        return _Assignment(target[1], index, target[3] == "+=", items)

    def _apply(self, assignment: _Assignment, mark: Mark) -> None:
        name, index, appends, value = assignment
        if isinstance(value, list):
            self._variables.set_array(name, tuple(value), mark, appends=appends)
        elif value is not None and index is not None:
            self._variables.set_item(name, index, value, mark, appends=appends)
        elif value is not None:
            self._variables.set_scalar(name, value, mark, appends=appends)

    def _declare(self, node: Node, mark: Mark) -> None:
        """bash expands every word first, so that `export A=1 B=$A` gives B the old A."""
        flow, keyword = self._flow, node.children[0].type
        added = {"export": {"x"}, "readonly": {"r"}}.get(keyword, set())
        removed: set[str] = set()
        assignments = []
        for child in node.named_children:
            if child.type == "variable_assignment":
                assignment = self._expanded(child)
                if isinstance(assignment.value, Text) and flow.words.has_brace_list(flow.source.raw(child)):
                    assignment = assignment._replace(value=parameters.unsupported(mark)[0])
                assignments.append(assignment)
                continue
            for word in flow.words.fields(flow.source.raw(child)):
                if re.fullmatch("[-+][-A-Za-z]+", word.chars):
                    (added if word.chars[0] == "-" else removed).update(word.chars[1:])
                elif target := _TARGET.match(word.chars):
                    index = None if target[2] is None else word[target.start(2) : target.end(2)]
                    value = word[target.end() :] if target[3] else None
                    assignments.append(_Assignment(target[1], index, target[3] == "+=", value))
                else:
                    flow.trace.unread.append(mark)
        if keyword == "export" and "n" in added:
            added, removed = set(), {"x"}
        is_in_function = bool(self._variables.locals)
        if added & set("fFp") or (keyword == "local" and not is_in_function):
            return
        for assignment in assignments:
            name, variables = assignment.name, self._variables
            is_local = is_in_function and keyword in ("local", "declare", "typeset") and "g" not in added
            # These declarations can reach past the variable that is in scope, by rules that vary with bash.
            if not is_local or added & set("xr"):
                variables.forget_prefixed(name, mark)
            if "g" in added:
                variables.forget_local(name, mark)
            if is_local:
                variables.make_local(name, mark)
            self._declare_one(assignment, added, removed, mark)

    def _declare_one(self, assignment: _Assignment, added: set[str], removed: set[str], mark: Mark) -> None:
        name, variables = assignment.name, self._variables
        if "n" in added:  # An assignment to either name changes both, which is not followed.
            target = assignment.value if isinstance(assignment.value, Text) else Text()
            if not target.chars.isidentifier():
                self._flow.trace.unread.append(mark)
            for variable in (name, target.chars):
                variables.add_attributes(variable, "n")
                variables.forget(variable, "it is set through a name reference", mark)
            return
        variables.remove_attributes(name, removed)
        variables.add_attributes(name, added & set("aAilux"))
        self._apply(assignment, mark)
        variables.add_attributes(name, added & {"r"})

    def _unset(self, words: Sequence[Text], mark: Mark) -> None:
        is_function = any(word.chars == "-f" for word in words)
        for word in words:
            if is_function:
                self._flow.state.functions.pop(word.chars, None)
            elif (target := _TARGET.match(word.chars)) and target[2] is not None:
                self._variables.set_item(target[1], word[target.start(2) : target.end(2)], None, mark)
            elif target:
                self._variables.unset(target[1], mark)

    def _whole_input(self, symbols: list[str]) -> Text | None:
        """What `read -r -d '' NAME` takes from a here-document. None for any other use of `read`."""
        text, separators = self._flow.stdin, self._flow.state.separators
        if not text or symbols[:-1] not in (["-r", "-d", ""], ["-rd", ""], ["-d", ""]):
            return None
        if separators not in ("", DEFAULT_IFS) or (symbols[0] == "-d" and "\\" in text.chars):
            return None
        start = len(text) - len(text.chars.lstrip(separators))
        return text[start : len(text.chars.rstrip(separators))]

    def _set_by_command(self, name: str, symbols: list[str], mark: Mark) -> None:
        names = symbols[symbols.index("-v") + 1 :][:1] if name == "printf" else symbols
        implied = {"read": ["REPLY"], "getopts": ["OPTARG", "OPTIND"], "printf": []}.get(name, ["MAPFILE"])
        is_array = name in ("mapfile", "readarray") or any(re.fullmatch("-[a-z]*a", word) for word in symbols)
        for target in filter(None, map(_TARGET.fullmatch, [*names, *implied])):
            self._variables.forget(target[1], f"it is set by `{name}`", mark)
            if is_array:
                self._variables.add_attributes(target[1], "a")

    def _shift(self, count: str, mark: Mark) -> Truth:
        if not (arguments := self._arguments()):
            return UNKNOWN
        is_number = re.fullmatch("[0-9]{1,3}", count)
        if not is_number or not parameters.has_known_length(arguments[: int(count)]):
            self._flow.budget.spend_on(arguments)
            self._flow.state.variables[ARGUMENTS] = (one_of(arguments, mark),)
            return UNKNOWN
        if int(count) <= len(arguments):
            self._flow.state.variables[ARGUMENTS] = arguments[int(count) :]
        return Truth(int(count) <= len(arguments))

    def _set(self, words: list[Text]) -> None:
        position = 0
        while position < len(words) and re.fullmatch("[-+][A-Za-z]+", option := words[position].chars):
            values = [word.chars for word in words[position + 1 : position + 2] if "o" in option]
            if "a" in option or values == ["allexport"]:
                self._flow.state.attributes[OPTIONS] = frozenset("x" if option[0] == "-" else "")
            position += 1 + len(values)
        if rest := words[position:]:
            self._flow.state.variables[ARGUMENTS] = tuple(rest[1:] if rest[0].chars in ("--", "-") else rest)

    def _arguments(self) -> Value:
        """The positional arguments: those of the running function, or those that --env gives by number."""
        variables = self._flow.state.variables
        given: list[Text] = []
        while len(given) < _MAX_ARGUMENTS and (value := variables.get(str(len(given) + 1))):
            given.append(value[0])
        self._flow.budget.spend(2 * len(given) + len(variables.get(ARGUMENTS, ())) // COPIED_PER_UNIT)
        return variables.get(ARGUMENTS, tuple(given))
