"""From a path or a template's name to a parsed document."""

import codecs
from pathlib import Path

from dsbatch.errors import UnreadableError, did_you_mean
from dsbatch.jobs.document import Document
from dsbatch.jobs.hjson_syntax import parse_hjson
from dsbatch.units import MIB

MAX_BYTES = MIB

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def templates() -> dict[str, Path]:
    """The shipped job files by name. A wheel holds them in the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "templates" if (package / "templates").is_dir() else package.parent / "templates"
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def read_template(name: str) -> Document:
    known = templates()
    if name not in known:
        raise UnreadableError(f'There is no template "{name}". {did_you_mean(name, known)}')
    return parse_hjson(name, known[name].read_text(encoding="utf-8"))


def read_document(source: str) -> Document:
    """The file at `source`, or else the template of that name."""
    try:
        with Path(source).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        if source in templates():
            return read_template(source)
        fix = "Give the path of a config file."
        if isinstance(error, FileNotFoundError) and not set(source) & set("./"):
            fix = f"Nor is it a template. {did_you_mean(source, templates())}"
        raise UnreadableError(f"Cannot read {source}: {error.strerror}. {fix}") from error
    if len(content) > MAX_BYTES:
        raise UnreadableError(f"{source} is over 1 MiB, the limit for a config. Is it the right file?")
    return parse_hjson(source, *_decode(source, content))


def _decode(name: str, content: bytes) -> tuple[str, str]:
    encoding = next((encoding for mark, encoding in _MARKS if content.startswith(mark)), "utf-8")
    if encoding == "utf-8" and content[:2].count(0) == 1:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text, encoding = content.decode("latin-1"), "latin-1"  # Keeps every byte of any 8-bit code page.
    if "\0" in text:
        raise UnreadableError(f"{name} is not a text file. Give a DeepSpeed config.")
    return text, encoding
