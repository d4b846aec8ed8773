"""Change values in a document, and no other byte."""

import json
import re
from collections.abc import Mapping

from dsbatch.jobs.document import Document, KeyPath, Place
from dsbatch.jobs.hjson_syntax import parse_hjson


def with_values(document: Document, values: Mapping[KeyPath, int]) -> Document:
    """The document with these numbers. A missing key is added; the section that holds it must exist."""
    for path, value in values.items():
        if path in document.places:
            text = _replace(document, document.places[path], value)
        else:
            text = _insert(document, path, value)
        document = parse_hjson(document.name, text, document.encoding)
    return document


def _replace(document: Document, place: Place, value: int) -> str:
    text = document.text
    old = text[place.start : place.end]
    if re.fullmatch(r"\d+(\.\d+)?([eE][-+]?\d+)?", old) and float(old) == value:
        return text
    end = place.end
    if old[0] not in "\"'{[" and (tail := re.search(r"\s*(,|#|//|/\*)", old)):
        end = place.start + tail.start()  # A bare word runs to the end of its line, over any comma.
    return f"{text[: place.start]}{value}{text[end:]}"


def _insert(document: Document, path: KeyPath, value: int) -> str:
    """Put the pair ahead of a neighbour, in that neighbour's style, where a comma is always right."""
    text = document.text
    newline = match[0] if (match := re.search(r"\r\n|\n|\r", text)) else "\n"
    neighbours = {other[-1]: place for other, place in document.places.items() if other[:-1] == path[:-1]}
    if not neighbours:
        return _insert_first(document, path, value, newline)
    related = [place for key, place in neighbours.items() if re.search("batch_size|accumulation", key)]
    place = min(related or neighbours.values(), key=lambda place: place.key)

    quote = text[place.key] if text[place.key] in "\"'" else ""
    colon = match[0] if (match := re.search(r" ?: ?(?= *$)", text[place.key : place.start])) else ": "
    indent = re.split(r"[\r\n\ufeff]", text[: place.key])[-1]
    if indent.strip():
        gap = ", " if colon.endswith(" ") else ","
    else:
        gap = f"{',' if quote else ''}{newline}{indent}"
    return f"{text[: place.key]}{quote}{path[-1]}{quote}{colon}{value}{gap}{text[place.key :]}"


def _insert_first(document: Document, path: KeyPath, value: int, newline: str) -> str:
    text, pair = document.text, f"{json.dumps(path[-1])}: {value}"
    if len(path) > 1:
        brace = document.places[path[:-1]].start + 1
    elif match := re.match(r"(?:[\s\ufeff]|(?:#|//).*$|/\*(?:(?!\*/)[\s\S])*\*/)*\{", text, re.MULTILINE):
        brace = match.end()
    else:
        return f"{text}{newline if text.strip() else ''}{{{pair}}}{newline}"
    return f"{text[:brace]}{pair}{text[brace:]}"
