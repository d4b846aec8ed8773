"""The value of `--pipeline-model-parallel-layout`, parsed into layer counts for each pipeline segment.

`E` is the embedding, `t` a decoder layer, `m` a multi-token prediction (MTP) layer and `L` the loss. `|` ends
a segment, `t*3` and `(tt|)*3` repeat, and commas mean nothing. The ranks take the segments in turn:

    Et|tt|tt|tL on two ranks    virtual stage 0    virtual stage 1
    rank 0                      Et                 tt
    rank 1                      tt                 tL
"""

import re
from dataclasses import dataclass
from functools import lru_cache

MAX_SYMBOLS = 20_000
"""The longest layout that is parsed, both as written and with its repeats expanded."""
_REPEATS = (re.compile(r"\(([^()]+)\)\*([0-9]+)"), re.compile(r"([^()])\*([0-9]+)"))
_MAX_DIGITS = 18


class LayoutError(ValueError):
    """A layout that cannot be parsed, or placed on the ranks. The message is one full sentence."""


@dataclass(frozen=True)
class Segment:
    """The number of layers of each kind in one virtual stage of one pipeline rank."""

    embedding: int = 0
    decoder: int = 0
    mtp: int = 0
    loss: int = 0


@dataclass(frozen=True)
class PipelineLayout:
    symbols: str
    """The layout with its repeats expanded and its commas dropped, such as `Ett|ttL`."""
    segments: tuple[Segment, ...]
    """In the order of the forward pass. A segment may be empty."""

    @property
    def total(self) -> Segment:
        """The layer counts of the whole model."""
        return _segment_of(self.symbols)

    def by_rank(self, ranks: int) -> list[tuple[Segment, ...]]:
        """Each rank's segments, by virtual stage. Raises `LayoutError` if they do not divide."""
        if len(self.segments) % ranks:
            raise LayoutError(f"{ranks} pipeline ranks do not divide {len(self.segments)} segments.")
        return [self.segments[rank::ranks] for rank in range(ranks)]


@lru_cache(maxsize=32)
def parse_layout(text: str) -> PipelineLayout:
    """Parse a layout as Megatron receives it, without the shell's quotes. Raises `LayoutError`.

    Only the syntax is checked, and not the order or the number of the layers.
    """
    if len(text) > MAX_SYMBOLS:
        raise _too_long()
    symbols = text.replace(",", "")
    for repeat in _REPEATS:
        symbols = _expanded(symbols, repeat)
    if stray := re.search(r"[^EtmL|]", symbols):
        if stray[0] in "()":
            raise LayoutError("Parentheses in a layout cannot be nested, and need a count, as in (tt|)*3.")
        raise LayoutError(f"The layout has {stray[0]!r} where one of E, t, m, L or | is expected.")
    return PipelineLayout(symbols, tuple(map(_segment_of, symbols.split("|"))))


def _expanded(text: str, repeat: re.Pattern[str]) -> str:
    """The text with one kind of repeat expanded. Its length is checked before any of it is built."""
    length = len(text)
    for match in repeat.finditer(text):
        if len(match[2]) > _MAX_DIGITS:
            raise _too_long()
        length += len(match[1]) * int(match[2]) - len(match[0])
    if length > MAX_SYMBOLS:
        raise _too_long()
    return repeat.sub(lambda match: match[1] * int(match[2]), text)


def _segment_of(symbols: str) -> Segment:
    return Segment(*map(symbols.count, "EtmL"))


def _too_long() -> LayoutError:
    return LayoutError(f"The layout has over {MAX_SYMBOLS:,} layers and segments.")
