"""The range in which `elastic` mode moves the global batch, and how the learning rate follows."""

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
        """From the keys of a `monitor` section. None in `hold` mode."""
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
        """Those to choose from: the ends of the range, and the doublings and halvings of the job's `own`."""
        ranks = own.data_parallel * group  # Batches are counted in groups of samples from here on.
        low, high = -(-self.low // ranks), self.high // ranks
        if low > high:
            raise SettingError(
                f"No global batch from {self.low} to {self.high} is a multiple of {ranks}. "
                f"Widen the range to take in {low * ranks}."
            )
        high = max(low, min(high, samples // ranks))
        # A round number has more micro-batches to choose from.
        top = high - high % max(1, 2 ** high.bit_length() // 8)
        start = own.global_batch // ranks
        scaled = {start << n for n in range(32)} | {start >> n for n in range(32) if start % 2**n == 0}
        return sorted(each * group for each in {low, top, *scaled} if low <= each <= high)
