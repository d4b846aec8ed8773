"""From a path or a template's name to a parsed document."""

import codecs
from functools import cache
from pathlib import Path

from dsbatch.errors import UnreadableError, did_you_mean
from dsbatch.job_files.syntax.document import Document, limit_error
from dsbatch.job_files.syntax.hjson_syntax import parse_hjson
from dsbatch.units import MIB

MAX_BYTES = MIB
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".pbs")
_SCRIPT_FLAGS = ("--micro-batch-size", "--per_device_train_batch_size")

# The little-endian byte-order mark of UTF-32 begins with that of UTF-16, so it must be tested first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def templates() -> dict[str, Path]:
    """The shipped job files by name."""
    return _shipped(".json")


def script_templates() -> dict[str, Path]:
    return _shipped(".sh")


@cache
def _shipped(suffix: str) -> dict[str, Path]:
    """The templates with this suffix. A wheel has them inside the package, and a checkout next to it."""
    package = Path(__file__).parents[2]
    folder = package / "templates" if (package / "templates").is_dir() else package.parent / "templates"
    return {path.stem: path for path in sorted(folder.glob(f"*{suffix}"))}


def is_script(source: str) -> bool:
    """True if `source` is a launch script, judged by its suffix, or else by its content."""
    suffix = Path(source).suffix.lower()
    if suffix in (".json", ".yaml", ".yml", ".hjson") or suffix in _SCRIPT_SUFFIXES:
        return suffix in _SCRIPT_SUFFIXES
    try:
        if not Path(source).is_file():  # A pipe can be read only once.
            return source in script_templates()
        text = read_text(source, "")[0].lstrip("\ufeff")
    except (OSError, ValueError, UnreadableError):
        return False
    return text.startswith(("#!", "#SBATCH")) or any(flag in text for flag in _SCRIPT_FLAGS)


def read_template(name: str) -> Document:
    known = templates()
    if name not in known:
        raise UnreadableError(
            f'There is no template "{name}". {did_you_mean(name, known | script_templates())}'
        )
    return parse_hjson(name, known[name].read_text(encoding="utf-8"))


def read_document(source: str) -> Document:
    """The file at `source`, or else the template of that name."""
    if source in templates() and not Path(source).is_file():
        return read_template(source)
    if is_script(source):
        raise UnreadableError(
            f"{source} is a launch script, which only check, generate, plan and tune accept."
        )
    fix = "Give the path of a config file."
    if not set(source) & set("./"):
        fix = f"Nor is it a template. {did_you_mean(source, templates())}"
    text, encoding = read_text(source, fix)
    if text.lstrip("\ufeff \t\r\n").startswith("```"):
        raise UnreadableError(f"{source} is inside a Markdown code fence. Delete the lines with ```.")
    if not source.lower().endswith((".yaml", ".yml")):
        return parse_hjson(source, text, encoding)
    try:
        return parse(source, text, encoding, "yaml")
    except UnreadableError:
        if not text.lstrip("\ufeff \t\r\n").startswith("{"):
            raise
        return parse_hjson(source, text, encoding)  # JSON in a .yaml file may have tabs, which YAML forbids.


def parse(name: str, text: str, encoding: str, syntax: str) -> Document:
    if syntax == "hjson":
        return parse_hjson(name, text, encoding)
    from dsbatch.job_files.syntax.yaml_syntax import parse_yaml  # Imported late, as most files are JSON.

    return parse_yaml(name, text, encoding)


def read_text(path: str, fix: str) -> tuple[str, str]:
    """The text of a small file in any common encoding, and the name of that encoding."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UnreadableError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. {fix}") from error
    if len(content) > MAX_BYTES:
        raise limit_error(f"{path} is over 1 MiB")
    return _decode(path, content)


def _decode(name: str, content: bytes) -> tuple[str, str]:
    encoding = next((encoding for mark, encoding in _BYTE_ORDER_MARKS if content.startswith(mark)), "utf-8")
    if encoding == "utf-8" and content[:2].count(0) == 1:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text, encoding = content.decode("latin-1"), "latin-1"  # Keeps every byte of any 8-bit code page.
    if "\0" in text:
        raise UnreadableError(f"{name} is not a text file. Save it as UTF-8 text.")
    return text, encoding
