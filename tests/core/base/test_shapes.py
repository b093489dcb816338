"""The resizing helpers."""

import pytest
import torch

import fdecode as fd


@pytest.mark.parametrize(
    ("length", "mask", "types"), [(0, [], []), (2, [0, 1], [5, 6]), (5, [0, 1, 0, 1, 1], [5, 6, 7, 7, 7])]
)
def test_they_crop_or_extend_on_the_right(length, mask, types):
    assert fd.resize_mask(torch.tensor([[0, 1, 0]]), length).tolist() == [mask]
    assert fd.resize_token_type_ids(torch.tensor([[5, 6, 7]]), length).tolist() == [types]
