"""Samples as bytes, to pass them to another process."""

import io
import pickle
from typing import Any

import torch

from dsbatch.errors import SettingError, one_line


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's own pickle is slow, and has its whole storage, which for a slice may be the corpus."""
        if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided:
            flat = value.detach().clone(memory_format=torch.contiguous_format).view(-1)
            return _tensor_of, (bytearray(flat.view(torch.uint8).numpy()), value.dtype, tuple(value.shape))
        return NotImplemented


def _tensor_of(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape) if content else torch.empty(shape, dtype=dtype)


def packed(samples: list[Any]) -> bytes:
    try:
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(samples)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise SettingError(
            f"A sample cannot be sent to another process ({one_line(error)}). "
            "Make samples of tensors, arrays and plain Python values."
        ) from error
    return file.getvalue()


def unpacked(content: bytes) -> list[Any]:
    samples: list[Any] = pickle.loads(content)
    return samples
