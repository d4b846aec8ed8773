from collections import UserDict

import pytest
import torch

from dsbatch.data.collating import collate, padded_length
from dsbatch.data.packing import packed, unpacked
from dsbatch.errors import SettingError


def test_a_function_that_pads_in_place_leaves_the_samples_as_they_were():
    def pad(samples):
        for each in samples:
            each["ids"] += [0]
            each.pop("labels")
        return samples

    samples = [kind({"ids": [1] * length, "labels": 1}) for kind, length in ((dict, 2), (UserDict, 40))]
    for _ in range(2):
        assert [len(each["ids"]) for each in collate(pad, samples)] == [3, 41]


def test_the_length_is_that_of_the_tokens_if_there_are_any():
    tokens, images = torch.zeros(2, 7, dtype=torch.long), torch.zeros(2, 3, 8, 8)
    assert padded_length({"pixel_values": images, "input_ids": tokens}, 2) == 7
    assert padded_length((images, tokens[:, 0]), 2) == 192


def test_a_packed_slice_leaves_its_storage_behind():
    corpus = torch.arange(100_000)
    samples = [corpus[5:9], corpus[:0], corpus[7], corpus[:6].view(2, 3).T.bfloat16(), corpus[:2] > 0]
    content = packed(samples)
    assert len(content) < 1000
    for ours, theirs in zip(unpacked(content), samples, strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    with pytest.raises(SettingError, match="cannot be sent"):
        packed([lambda: None])
