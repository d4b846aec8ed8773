"""What TRL's trainers count inside `compute_loss`, where it depends on the micro-batches that have run."""

from collections.abc import Iterator, Sequence
from typing import Any

_TABLES = "_metrics", "_stored_metrics"
"""Each has a list for each mode and metric, with an entry for each micro-batch. The log has their mean."""
_TOKENS = "_total_train_tokens"
_TOTALS = {"num_tokens"}


class Counters:
    """The counters of a trainer as they are at its construction."""

    def __init__(self, trainer: Any) -> None:
        self._state = vars(trainer)
        self._tokens = {_TOKENS: self._state[_TOKENS]} if _TOKENS in self._state else {}
        self._saved = {key: list(table[key[-1]]) for key, table in self._lists()}

    def restore(self) -> None:
        self._state.update(self._tokens)
        for key, table in self._lists():
            if key in self._saved:
                table[key[-1]][:] = self._saved[key]
            else:
                del table[key[-1]]

    def average(self, weights: Sequence[float], loaded_batches: int) -> None:
        """Replace the new entries, one for each of `weights`, by their mean, once for each loaded batch."""
        for key, table in self._lists():
            values, old = table[key[-1]], len(self._saved.get(key, ()))
            if len(values) - old == len(weights) and key[-1] not in _TOTALS:
                total = sum(value * weight for value, weight in zip(values[old:], weights, strict=True))
                values[old:] = [total / sum(weights)] * loaded_batches

    def _lists(self) -> Iterator[tuple[tuple[str, str, str], dict[str, Any]]]:
        for name in _TABLES:
            modes = self._state.get(name)
            for mode, table in modes.items() if isinstance(modes, dict) else ():
                for metric in list(table) if isinstance(table, dict) else ():
                    if isinstance(table[metric], list):
                        yield (name, mode, metric), table
