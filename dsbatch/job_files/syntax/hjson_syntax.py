"""Parse with hjson, as DeepSpeed does, and record the position of each pair."""

from collections.abc import Callable, Iterator
from typing import Any

from hjson import HjsonDecodeError, HjsonDecoder
from hjson.decoder import JSONArray, JSONObject, getNext, make_scanner

from dsbatch.errors import UnreadableError
from dsbatch.job_files.syntax.document import (
    MAX_DIGITS,
    Document,
    KeyPath,
    Span,
    check_limits,
    long_number_error,
    not_a_config,
)

_Scan = Callable[[str, int], tuple[Any, int]]


class _Pairs(list[tuple[str, Any, Span]]):
    """An object's pairs in file order, including duplicate keys."""


class _Decoder(HjsonDecoder):  # type: ignore[misc]
    """Records positions, which hjson does not, by wrapping the function with which it scans each value."""

    def __init__(self, name: str) -> None:
        super().__init__(object_pairs_hook=list)
        self._name = name
        self._depth = self._values = 0
        self.parse_object = self._object
        self.parse_array = self._array
        self.scan_once, self.scan_object_once = make_scanner(self)

    def _object(self, state: tuple[str, int], encoding: str, strict: bool, scan: _Scan, *rest: Any) -> Any:
        spans: list[Span] = []

        def scan_and_note(text: str, start: int) -> tuple[Any, int]:
            value, end = self._scan_deeper(scan, text, start)
            char, key = getNext(text, spans[-1].end if spans else state[1])
            if char == ",":
                _, key = getNext(text, key + 1)
            spans.append(Span(key, start, start + len(text[start:end].rstrip())))
            return value, end

        pairs, end = JSONObject(state, encoding, strict, scan_and_note, *rest)
        return _Pairs((key, value, span) for (key, value), span in zip(pairs, spans, strict=True)), end

    def _array(self, state: tuple[str, int], scan: _Scan) -> Any:
        return JSONArray(state, lambda text, start: self._scan_deeper(scan, text, start))

    def _scan_deeper(self, scan: _Scan, text: str, start: int) -> tuple[Any, int]:
        self._depth += 1
        self._values += 1
        check_limits(self._name, self._depth, self._values)
        try:
            return scan(text, start)
        finally:
            self._depth -= 1


def parse_hjson(name: str, text: str, encoding: str = "utf-8") -> Document:
    document = Document(name, text, {}, encoding=encoding)
    try:
        root = _Decoder(name).decode(text) if text.strip("\ufeff \t\r\n") else {}
    except HjsonDecodeError as error:
        cause = error.msg
        if error.pos >= len(text.rstrip()):
            cause = (
                "The file ends too early: a closing brace or quote is missing, "
                "or became part of an unquoted string"
            )
        raise UnreadableError(
            f"{name}:{document.line_at(error.pos)}: {cause}. DeepSpeed cannot parse this; fix the syntax."
        ) from error
    except IndexError as error:
        raise UnreadableError(f"{name} ends inside a comment or a string. Close it.") from error
    except (OverflowError, ValueError) as error:
        raise UnreadableError(f"{name} holds a number that is too large to read. Shorten it.") from error
    if not isinstance(root, _Pairs | dict):
        raise not_a_config(name)
    if root:
        document.data.update(_pairs(root, (), document))
    return document


def _pairs(pairs: Any, path: KeyPath, document: Document) -> Iterator[tuple[str, Any]]:
    for key, value, span in pairs:
        here = (*path, key)
        if here in document.spans:
            document.duplicates.append((here, document.spans[here]))
        document.spans[here] = span
        yield key, _plain(value, here, document)


def _plain(value: Any, path: KeyPath, document: Document) -> Any:
    if isinstance(value, _Pairs):
        return dict(_pairs(value, path, document))
    if isinstance(value, list):
        return [_plain(item, (*path, str(index)), document) for index, item in enumerate(value)]
    if type(value) is int and abs(value) >= 10**MAX_DIGITS:
        raise long_number_error(f"{document.name}:{document.line(path)}")
    return value
