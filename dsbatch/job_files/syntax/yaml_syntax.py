"""Parse YAML, and record the position of each pair."""

import copy
import re
from itertools import count
from typing import Any

import yaml

from dsbatch.errors import UnreadableError
from dsbatch.job_files.syntax.document import (
    MAX_DIGITS,
    Document,
    KeyPath,
    Span,
    check_limits,
    limit_error,
    long_number_error,
    not_a_config,
)
from dsbatch.units import MIB

_MAX_CHARS = 2 * MIB
"""The limit on all keys and values together, with an alias counted each time that it is used."""
_CORE_TAGS = {
    "tag:yaml.org,2002:null": "null",
    "tag:yaml.org,2002:bool": "true or false",
    "tag:yaml.org,2002:int": "a whole number",
    "tag:yaml.org,2002:float": "a number",
}
_MERGE_TAG = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    def __init__(self, name: str, text: str) -> None:
        super().__init__(text)
        self._file, self._depth, self._nodes = name, 0, count()
        self._chars = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        check_limits(self._file, self._depth - 1, next(self._nodes) // 2)  # Keys are nodes too.
        event = self.peek_event()  # type: ignore[no-untyped-call]
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):  # An edit must replace the alias, not its anchor.
            node = copy.copy(node)
            node.start_mark, node.end_mark = event.start_mark, event.end_mark
        self._depth -= 1
        return node

    def only_document(self) -> yaml.Node | None:
        root = self.get_node() if self.check_node() else None
        if self.check_node():
            line = self.peek_event().start_mark.line + 1  # type: ignore[no-untyped-call]
            raise UnreadableError(
                f"{self._file}:{line}: A second YAML document starts here, and a job's settings must be one. "
                "Delete this line, or give each document a file of its own."
            )
        return root

    def value_of(self, node: yaml.ScalarNode) -> Any:
        if node.tag not in _CORE_TAGS:
            return node.value
        if len(node.value) > MAX_DIGITS:
            raise long_number_error(self.place(node))
        try:
            value = self.construct_object(node)
        except (ValueError, LookupError) as error:
            raise UnreadableError(
                f"{self.place(node)}: {node.value!r} is not {_CORE_TAGS[node.tag]}, which YAML takes it for. "
                "Correct the value, or write it in quotes and without a tag."
            ) from error
        return int(value) if type(value) is float and value.is_integer() and abs(value) < 1e10 else value

    def count_text(self, node: yaml.Node) -> None:
        self._chars += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._chars > _MAX_CHARS:
            raise limit_error(f"{self._file}: Its aliases expand to more than 2 MiB of text")

    def place(self, node: yaml.Node) -> str:
        return f"{self._file}:{node.start_mark.line + 1}"


# YAML 1.1 reads 5e8 as text. YAML 1.2, OmegaConf and JSON read a number, which is what is meant.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(name: str, text: str, encoding: str = "utf-8") -> Document:
    document = Document(name, text, {}, encoding=encoding, syntax="yaml")
    values = count(1)

    def plain(node: yaml.Node, path: KeyPath, *, records_positions: bool) -> Any:
        check_limits(name, len(path), next(values))  # Aliases can make a small file vast.
        loader.count_text(node)
        if isinstance(node, yaml.ScalarNode):
            return loader.value_of(node)
        records_positions = records_positions and text[node.start_mark.index] != "*"
        if isinstance(node, yaml.SequenceNode):
            return [
                plain(item, (*path, str(n)), records_positions=records_positions)
                for n, item in enumerate(node.value)
            ]
        inherited: dict[str, Any] = {}
        own = {}
        for key, item in node.value:
            loader.count_text(key)
            here = (*path, str(key.value) if isinstance(key, yaml.ScalarNode) else "?")
            if key.tag == _MERGE_TAG:
                for parent in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    if not isinstance(parent, yaml.MappingNode):
                        raise UnreadableError(
                            f"{loader.place(key)}: << merges only sections. Give it the alias of a section."
                        )
                    inherited = plain(parent, here, records_positions=False) | inherited
                continue
            if records_positions:
                if here in document.spans:
                    document.duplicates.append((here, document.spans[here]))
                document.spans[here] = _span(text, key, item)
            own[here[-1]] = plain(item, here, records_positions=records_positions)
        return inherited | own

    try:
        loader = _Loader(name, text)
        root = loader.only_document()
        data = plain(root, (), records_positions=True) if root else None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or " ".join(str(error).split())[:200]
        raise UnreadableError(
            f"{name}:{mark.line + 1 if mark else 1}: This is not YAML: {cause}. Fix the syntax."
        ) from error
    if not isinstance(data, dict | None):
        raise not_a_config(name)
    document.data.update(data or {})
    return document


def _span(text: str, key: yaml.Node, value: yaml.Node) -> Span:
    start, end = value.start_mark.index, value.end_mark.index
    if anchor := re.match(r"&\S+\s+", text[start:end]):
        start += anchor.end()
    return Span(key.start_mark.index, start, start + len(text[start:end].rstrip()))
