"""What a collate function does to lengths, as far as its batches have shown: padding, and truncation."""

import math
from typing import NamedTuple

import numpy as np

_SHIFT = 2
"""A batch may be this much shorter than its longest sample without truncation, as when it drops a token."""


class Padding(NamedTuple):
    multiple: int = 0
    """The greatest common divisor of all padded lengths."""
    longest: int = 0
    truncated_to: int = 0
    """The highest padded length of a batch that was shorter than its longest sample."""
    has_whole_sample: bool = False
    """Until a batch is as long as its longest sample, the lengths may be in another unit than the shapes."""

    def after_batch(self, longest_sample: int, padded_length: int) -> "Padding":
        is_cut = padded_length < longest_sample - _SHIFT
        is_shifted = not is_cut and padded_length < longest_sample
        multiple = math.gcd(self.multiple, 1 if is_shifted else padded_length)
        longest, truncated_to = (
            max(self.longest, padded_length),
            max(self.truncated_to, is_cut * padded_length),
        )
        return Padding(multiple, longest, truncated_to, self.has_whole_sample or not is_cut)

    @staticmethod
    def of_all(by_rank: np.ndarray) -> "Padding":
        """`by_rank` has a row for each field."""
        multiple, (longest, truncated_to, has_whole) = (
            np.gcd.reduce(by_rank[0].astype(int)),
            by_rank[1:].max(1),
        )
        return Padding(int(multiple), int(longest), int(truncated_to), bool(has_whole))

    def padded(self, lengths: np.ndarray) -> np.ndarray:
        """The padded length of each sample in a batch by itself."""
        lengths = lengths.clip(1)
        if not self.multiple or not (self.has_whole_sample or self.multiple == self.longest):
            return lengths
        rounded: np.ndarray = -(-lengths // self.multiple) * self.multiple
        return rounded.clip(max=self.longest) if self.truncated_to == self.longest else rounded
