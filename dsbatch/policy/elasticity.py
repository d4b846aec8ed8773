"""The range of global batches in `elastic` mode, and how the learning rate scales with the batch."""

from dataclasses import dataclass
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.errors import SettingError, did_you_mean

MODES = ("hold", "elastic")
_POWERS = {"sqrt": 0.5, "linear": 1.0, "none": 0.0}


@dataclass(frozen=True)
class Elasticity:
    low: int
    high: int
    lr_scaling: str

    @classmethod
    def parse(
        cls, mode: str = "hold", global_batch: Any = None, lr_scaling: str = "sqrt"
    ) -> "Elasticity | None":
        """Parse the keys of a `monitor` section. Returns None in `hold` mode."""
        for name, value, known in (("mode", mode, MODES), ("lr_scaling", lr_scaling, tuple(_POWERS))):
            if value not in known:
                raise SettingError(f"There is no {name} {value!r}. {did_you_mean(str(value), known)}")
        if mode == "hold":
            if global_batch is not None:
                raise SettingError('A global_batch range has no effect in hold mode. Add "mode": "elastic".')
            return None
        ends = global_batch if isinstance(global_batch, list | tuple) else ()
        if len(ends) != 2 or any(type(end) is not int for end in ends) or not 1 <= ends[0] <= ends[1]:
            raise SettingError(
                "Elastic mode needs the range of the global batch. Give global_batch: [low, high]."
            )
        return cls(ends[0], ends[1], lr_scaling)

    def lr_factor(self, global_batch: int, reference: int) -> float:
        return float((global_batch / reference) ** _POWERS[self.lr_scaling])

    def per_rank_batches(self, own: Sizes, samples: int, group: int = 1) -> list[int]:
        """The per-rank batches that elastic mode chooses from, in ascending order.

        They are the ends of the range, and the job's `own` batch doubled or halved any number of times. Each
        is a multiple of `group`, and the upper end is capped by the dataset's `samples`.
        """
        ranks = own.data_parallel * group  # Batches are counted in groups of samples from here on.
        low, high = -(-self.low // ranks), self.high // ranks
        if low > high:
            raise SettingError(
                f"No global batch from {self.low} to {self.high} is a multiple of {ranks}. "
                f"Widen the range to take in {low * ranks}."
            )
        high = max(low, min(high, samples // ranks))
        # Round the upper end down, as a round number has more divisors to use as micro-batches.
        top = high - high % max(1, 2 ** high.bit_length() // 8)
        start = own.global_batch // ranks
        scaled = {start << n for n in range(32)} | {start >> n for n in range(32) if start % 2**n == 0}
        return sorted(each * group for each in {low, top, *scaled} if low <= each <= high)
