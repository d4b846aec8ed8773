"""A job's samples as batches of (input, target), be they pairs or dicts, and of one length or many."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from dsbatch.data.batches import fetch, is_uniform, on_device
from dsbatch.data.collating import stack, tensors_in
from dsbatch.data.masked_targets import target_key
from dsbatch.errors import DsbatchError, one_line
from dsbatch.factories import import_function
from dsbatch.job_files.job import Job

_PROBED_SAMPLES = 32


class JobBatches:
    """A job's `collate`, `length` and `loss_weight`, tried on its first samples."""

    def __init__(self, job: Job, dataset: Any) -> None:
        self._dataset = dataset
        self.collate_fn = None if is_uniform(dataset, job.collate) else _Collate(job.collate)
        """None for a dataset that makes its own batches."""
        self.length_fn = import_function(job.length) if job.length else None
        try:
            self.example, self.target = self._on_cpu([0, 1 % len(dataset)])
        except Exception as error:
            is_explained = isinstance(error, DsbatchError)
            fix = (
                "" if is_explained else ' Samples must be pairs (input, target) or dicts, or suit "collate".'
            )
            cause = str(error) if is_explained else f"{one_line(error)}."
            raise DsbatchError(f"Cannot make a batch from {job.dataset}: {cause}{fix}") from error
        self.weight_fn = self._weight_fn_of(job)
        for key, function, argument, what in (
            ("loss_weight", self.weight_fn, lambda: (self.example, self.target), "batch"),
            ("length", self.length_fn, lambda: dataset[0], "sample"),
        ):
            try:
                float(function(argument()) if function else 0)
            except Exception as error:
                raise DsbatchError(
                    f"The {key} {getattr(job, key)} fails ({one_line(error)}). "
                    f"It must take one {what}, and return a number."
                ) from error

    def fetch(self, dataset: Any, indices: list[int]) -> Any:
        return fetch(dataset, indices, collate_fn=self.collate_fn)

    def other_example(self) -> Any:
        """An input whose length differs from the example's, or None if the first samples give none."""
        can_differ = self.collate_fn and self.collate_fn.can_pad
        for index in range(min(_PROBED_SAMPLES, len(self._dataset)) if can_differ else 0):
            if _shapes(other := self._on_cpu([index, index])[0]) != _shapes(self.example):
                return other
        return None

    def _on_cpu(self, indices: list[int]) -> Any:
        return on_device(self.fetch(self._dataset, indices), torch.device("cpu"), torch.float32)

    def _weight_fn_of(self, job: Job) -> Callable[[Any], Any] | None:
        collate = self.collate_fn
        if not job.loss_weight:
            return None
        function = import_function(job.loss_weight)
        return (lambda pair: function(collate.as_collated(pair))) if collate else function


class _Collate:
    def __init__(self, name: str | None) -> None:
        self._function, self.can_pad = import_function(name) if name else stack, bool(name)
        self._keys: list[str] = []
        """Those of a dict batch, with the target's last."""

    def __call__(self, samples: list[Any]) -> tuple[Any, Any]:
        batch = self._function(samples)
        if isinstance(batch, Mapping):
            inputs, key = dict(batch), target_key(batch)
            target = inputs.pop(key)
            self._keys = [*inputs, key]
            batch = next(iter(inputs.values())) if len(inputs) == 1 else inputs, target
        inputs, target = batch
        return inputs, target

    def as_collated(self, pair: Any) -> Any:
        if len(self._keys) > 2:
            return {**pair[0], self._keys[-1]: pair[1]}
        return dict(zip(self._keys, pair, strict=True)) if self._keys else pair


def _shapes(inputs: Any) -> list[torch.Size]:
    return [each.shape for each in tensors_in(inputs)]
