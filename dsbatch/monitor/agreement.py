"""Checking a monitor's settings. If they differ between the ranks, samples are lost or ranks hang."""

from collections.abc import Mapping
from typing import Any

from dsbatch.device.collectives import RankGroup
from dsbatch.errors import SettingError

_SAME_DATA = "Give every rank the whole dataset, made with the same seed. dsbatch shards it over the ranks."


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        least = 2 if name == "batch_norm_group" else 1
        is_off = name == "batch_norm_group" and count is False
        if count is not None and not is_off and (type(count) is not int or count < least):
            raise SettingError(f"{name} must be a whole number from {least} up.")


def check_agreement(ranks: RankGroup, settings: Mapping[str, Any]) -> None:
    """Raise on all ranks if a setting is not the same on all of them."""
    everyone = ranks.gather_objects(dict(settings))
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0].items():
            if theirs.get(name) != value:
                fix = _SAME_DATA if "dataset" in name else "Give every rank the same value."
                raise SettingError(
                    f"{name} is {value} on rank 0, but {theirs.get(name)} on rank {rank}. {fix}"
                )


def check_same_data(ranks: RankGroup, stage: int, order: int, content: int) -> None:
    """Compare the dataset's `fingerprint`. A pipeline's stages may hold different parts of each sample."""
    stages, orders, contents = ranks.gather([stage, order, content])
    first_of_stage: dict[float, int] = {}
    for rank, own_stage in enumerate(stages):
        first = first_of_stage.setdefault(own_stage, rank)
        if orders[rank] != orders[0]:
            raise SettingError(f"The dataset is another Subset on rank {rank} than on rank 0. {_SAME_DATA}")
        if contents[rank] != contents[first]:
            raise SettingError(
                f"The dataset has other samples on rank {rank} than on rank {first}. {_SAME_DATA}"
            )
