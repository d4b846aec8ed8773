"""Changing variables as bash does, with their attributes, array items and scopes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from dsbatch.job_files.shell import parameters
from dsbatch.job_files.shell.budget import COPIED_PER_UNIT
from dsbatch.job_files.shell.state import ARGUMENTS, OPTIONS, Attributes, Value
from dsbatch.job_files.shell.text import Gap, Mark, Text, joined, one_of
from dsbatch.job_files.shell.words import Expander, Shell

Shadowed = dict[str, tuple[Value | None, Attributes]]
"""The outer values and attributes of the variables that a scope hides."""
_ARRAYS = frozenset(("a", "a?", "A", "A?"))
_NOT_FOLLOWED = frozenset(("n", "n?", "i?", "l?", "u?", "r?"))
_LOST = frozenset(("x?", "n"))
_HIDES = "H"
"""The attribute of the outer variable that a local one hides."""


def _hidden_key(name: str, depth: int) -> str:
    return f"{name} outside call {depth}"


class Variables:
    def __init__(self, shell: Shell, words: Expander) -> None:
        self._shell, self._words = shell, words
        self.locals: list[set[str]] = []
        """For each function on the call stack, the names that any branch has declared local."""
        self.prefixes: list[Shadowed] = []
        """One entry for each running command, with the variables that are assigned in front of it."""
        self._items: dict[str, set[str]] = defaultdict(set)
        """For each array, the names such as `A[1]` that any branch has given to its items."""

    def set_scalar(self, name: str, text: Text, mark: Mark, *, appends: bool = False) -> None:
        """Run `name=text`, which sets the first item of an array."""
        state = self._shell.state
        first, *others = state.variables.get(name) or (Text(),)
        state.budget.spend((len(text) + len(first) * appends + 2 * len(others)) // COPIED_PER_UNIT)
        if not first.is_known and state.attributes_of(name) & _ARRAYS:
            others = [self._blurred([first, *others], mark)]
        self._store(name, (self._converted(name, first if appends else Text(), text, mark), *others), mark)

    def set_array(self, name: str, items: Value, mark: Mark, *, appends: bool = False) -> None:
        state = self._shell.state
        earlier = state.variables.get(name, ()) if appends else ()
        state.budget.spend(len(earlier) // COPIED_PER_UNIT)
        if state.attributes_of(name) & {"A", "A?"}:
            items = (self._blurred(items, mark),)
        converted = (self._converted(name, Text(), item, mark) for item in items)
        self._store(name, (*earlier, *converted), mark)
        self.add_attributes(name, "a")

    def set_item(
        self, name: str, index: Text, text: Text | None, mark: Mark, *, appends: bool = False
    ) -> None:
        """Set an item, or unset it if `text` is None. An array with holes is known only item by item."""
        state = self._shell.state
        items = state.value(name)
        key = parameters.item_key(state, name, index.chars)
        if text is not None:
            earlier = joined(parameters.read(state, name, mark, index.chars)) if appends else Text()
            text = self._converted(name, earlier, text, mark)
        is_dense = name in state.variables and joined(items).is_known and "A" not in state.attributes_of(name)
        if text is not None and key and is_dense and key.isdigit() and int(key) <= len(items):
            self._store(name, (*items[: int(key)], text, *items[int(key) + 1 :]), mark)
        else:
            whole = self._blurred([*items, text or Text()], mark)
            self._store(name, (whole,), mark, keeps_items=bool(key))
            if key and not state.attributes_of(name) & _NOT_FOLLOWED:
                self._items[name].add(f"{name}[{key}]")
                state.variables[f"{name}[{key}]"] = () if text is None else (text,)
        self.add_attributes(name, "a")

    def forget(self, name: str, why: str, mark: Mark) -> None:
        self._store(name, (Text.unknown(Gap("opaque", why), mark),), mark)

    def unset(self, name: str, mark: Mark) -> None:
        state = self._shell.state
        if any(name in names for names in self.locals[:-1]) and name not in self.locals[-1]:
            self.forget(name, "it is unset in a nested function", mark)
        elif "r" not in state.attributes_of(name):
            self._store(name, (), mark)
            state.attributes[name] = state.attributes_of(name) & _NOT_FOLLOWED

    def add_attributes(self, name: str, letters: Iterable[str]) -> None:
        state = self._shell.state
        attributes = state.attributes_of(name).union(letters)
        state.attributes[name] = attributes - {f"{letter}?" for letter in attributes}

    def remove_attributes(self, name: str, letters: Iterable[str]) -> None:
        state = self._shell.state
        removed = {form for letter in letters for form in (letter, f"{letter}?")}
        state.attributes[name] = state.attributes_of(name) - removed

    def shadow(self, name: str, shadowed: Shadowed) -> None:
        """Hide a variable behind a new one without a value, which is exported if the hidden one is."""
        state = self._shell.state
        if name not in shadowed:
            shadowed[name] = state.variables.get(name), state.attributes_of(name)
            state.attributes[name] = state.attributes_of(name) & {"x", "x?", "r", *_NOT_FOLLOWED}
            if "r" not in state.attributes_of(name):
                self._drop_items(name)
                state.variables[name] = ()

    def restore(self, shadowed: Shadowed) -> None:
        state = self._shell.state
        for name, (value, attributes) in shadowed.items():
            self._drop_items(name)
            state.attributes[name] = attributes
            if value is None:
                state.variables.pop(name, None)
            else:
                state.variables[name] = value

    def make_local(self, name: str, mark: Mark) -> None:
        """The hidden variable is kept in the state, so that it is merged with the branches."""
        state, key = self._shell.state, _hidden_key(name, len(self.locals))
        self.locals[-1].add(name)
        if _HIDES in state.attributes_of(key):
            return
        was_uncertain = bool(state.attributes_of(key))
        shadowed: Shadowed = {}
        self.shadow(name, shadowed)
        value, attributes = shadowed[name]
        if was_uncertain:
            self.forget(name, parameters.UNSUPPORTED, mark)
            return
        state.attributes[key] = attributes | {_HIDES}
        if value is not None:
            state.variables[key] = value

    def forget_prefixed(self, name: str, mark: Mark) -> None:
        """If a running command has the variable in its prefix, make it unknown now and afterwards."""
        for shadowed in self.prefixes:
            if name in shadowed:
                shadowed[name] = parameters.unsupported(mark), shadowed[name][1] | _LOST
                self.lose(name, mark)

    def forget_local(self, name: str, mark: Mark) -> None:
        """If the variable is local to a running function, make it unknown now and afterwards."""
        for depth, names in enumerate(self.locals, start=1):
            if name in names:
                self._shell.state.attributes[_hidden_key(name, depth)] = frozenset([f"{_HIDES}?"])
                self.lose(name, mark)

    def lose(self, name: str, mark: Mark) -> None:
        """Make a variable unknown for good, as its attributes are unknown too."""
        self.add_attributes(name, _LOST)
        self.forget(name, parameters.UNSUPPORTED, mark)

    @contextmanager
    def function_scope(self, mark: Mark) -> Iterator[None]:
        self.locals.append(set())
        yield
        state = self._shell.state
        for name in self.locals[-1]:
            key = _hidden_key(name, len(self.locals))
            value, attributes = state.variables.pop(key, None), state.attributes.pop(key, frozenset())
            if _HIDES in attributes:
                self.restore({name: (value, attributes - {_HIDES})})
            elif attributes:
                letters = {letter[0] for letter in attributes | state.attributes_of(name)} - {_HIDES}
                state.attributes[name] = frozenset(f"{letter}?" for letter in letters)
                self.forget(name, "it is local in only some branches", mark)
        self.locals.pop()

    @contextmanager
    def arguments(self, words: Sequence[Text]) -> Iterator[None]:
        shadowed: Shadowed = {}
        self.shadow(ARGUMENTS, shadowed)
        self._shell.state.variables[ARGUMENTS] = tuple(words)
        yield
        self.restore(shadowed)

    def environment(self) -> dict[str, Text]:
        """The variables that a program gets in any branch. Arrays are never among them."""
        state, found = self._shell.state, {}
        state.budget.spend(len(state.attributes))
        for name, attributes in state.attributes.items():
            if attributes.isdisjoint(("x", "x?")) or not (name.isidentifier() or name.isdigit()):
                continue
            state.budget.spend(4)
            if (value := state.variables.get(name)) and not attributes & {"a", "A"}:
                is_certain = not attributes & {"x?", "a?", "A?"} or not value[0].is_known
                found[name] = value[0] if is_certain else one_of(value[:1], (*value[0].marks, Mark("", 0))[0])
        return found

    def _converted(self, name: str, earlier: Text, text: Text, mark: Mark) -> Text:
        """`earlier + text`, as the variable's attributes change it."""
        attributes = self._shell.state.attributes_of(name)
        if "i" in attributes:
            if not earlier and re.fullmatch("[1-9][0-9]{0,17}", text.chars):
                return text
            terms = [Text.of("(", mark) + term + Text.of(")", mark) for term in (earlier, text) if term]
            formula = joined(terms, "+") or Text.of("0", mark)
            return self._words.calculate(formula, formula)
        text = earlier + text if earlier else text
        return one_of([text], mark) if attributes & {"l", "u"} else text

    def _blurred(self, items: Sequence[Text], mark: Mark) -> Text:
        self._shell.budget.spend_on(items, each=40)
        return one_of(items, mark)

    def _store(self, name: str, value: Value, mark: Mark, *, keeps_items: bool = False) -> None:
        state = self._shell.state
        attributes = state.attributes_of(name)
        if "r" in attributes:
            return
        if attributes & _NOT_FOLLOWED:
            value = parameters.unsupported(mark)
        if not keeps_items:
            self._drop_items(name)
        state.variables[name] = value
        if exports := state.attributes_of(OPTIONS):
            self.add_attributes(name, exports)

    def _drop_items(self, name: str) -> None:
        if name in self._items:
            state = self._shell.state
            state.budget.spend(len(self._items[name]))
            for key in self._items[name]:
                state.variables.pop(key, None)
