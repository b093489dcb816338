"""Our matmuls against torch's, for each format and each set of instructions."""

import pytest
import torch
from torch import nn

from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.rounding import input_scales, rotated

SIZES = [(1, 1), (64, 64), (130, 67), (45, 200)]
ROWS = [1, 2, 3, 5, 7, 9, 13, 25, 49, 103]


def expected(layer, given, weight=None):
    weight = layer.weight + 0 if weight is None else weight
    return nn.functional.linear(given.double(), weight.double(), layer.bias.double()).to(given.dtype)


def rounded_by_group(given, weight, bits):
    """The inputs, with the error of rounding them in the form that the kernel gives them."""
    scales = input_scales(weight, bits)
    groups = rotated(nn.functional.pad(given, (0, -given.shape[1] % 32)).unflatten(1, (-1, 32)) * scales, bits)
    step = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) * (1 / 127)
    groups = rotated((groups.double() * (1 / step)).round() * step, bits, backwards=True) / scales
    return groups.flatten(1)[:, : given.shape[1]]


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_a_weight_is_stored_in_the_fewest_bytes_that_lose_nothing(kernels, stored):
    for outputs, inputs in SIZES:
        weight = (torch.randn(outputs, inputs) * 10.0 ** torch.randint(-6, 1, (outputs, inputs))).to(stored).float()
        weight[0, 0] = torch.tensor(1 / 3).to(stored)
        layer = BlockedLinear(weight.T.contiguous().T, torch.randn(outputs), kernels)
        assert f"torch.{repr(layer).split()[-1]}" == f"{stored})"
        assert torch.equal(layer.weight + 0, weight)
        given = torch.randn(ROWS[-1], 2 * inputs)[:, ::2]
        whole = layer(given)
        torch.testing.assert_close(whole, expected(layer, given, weight), atol=2e-5, rtol=1e-5)
        assert all(torch.equal(layer(given[-rows:]), whole[-rows:]) for rows in ROWS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_layer_in_16_bits_sums_in_float32(kernels, dtype):
    weight, bias, given = (torch.randn(shape).to(dtype) for shape in ((70, 201), (70,), (3, 9, 201)))
    layer = BlockedLinear(weight, bias, kernels)
    torch.testing.assert_close(layer(given), expected(layer, given, weight), atol=1e-4, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize(("bits", "error"), [(8, 0.007), (4, 0.09)])
def test_a_quantized_layer_multiplies_by_its_rounded_weight(kernels, bits, error, integers):
    for outputs, inputs in SIZES:
        weight, given = torch.randn(outputs, inputs), torch.randn(ROWS[-1], inputs)
        # Rotated, these are all at the limits, where sums in 16 bits would overflow.
        weight[-1] = given[-1] = (torch.arange(inputs) % 32 == 0) * 1.0
        layer = BlockedLinear(weight, torch.randn(outputs), kernels, bits=bits)
        assert (layer.weight - weight).norm() < error * weight.norm()
        if integers:
            layer.use_integers()
        whole = layer(given)
        exact = expected(layer, rounded_by_group(given, weight, bits) if integers else given)
        agree = whole.isclose(exact, atol=1e-4, rtol=1e-5).all(1)
        assert agree[-1] and (~agree).sum() <= 2 * integers  # an input that lies at a tie may round either way
        assert all(torch.equal(layer(given[-rows:]), whole[-rows:]) for rows in ROWS)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_large_input_or_column_costs_its_group_little_precision(kernels, bits):
    weight, given = torch.randn(64, 32), torch.randn(50, 32)
    given[:, 5], weight[:, 5] = (100, 0) if bits == 8 else (0, 100)
    layer, exact = BlockedLinear(weight, None, kernels, bits=bits), given @ weight.T
    layer.use_integers()
    assert (layer(given) - exact).norm() < 0.13 * exact.norm()


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_zeros_give_zeros_and_a_nan_spoils_only_its_row(kernels, bits):
    weight, given = torch.randn(40, 70), torch.randn(4, 70)
    weight[3], given[0], given[1, 40], given[2, 69] = 0, 0, torch.nan, torch.inf
    layer = BlockedLinear(weight, None, kernels, bits=bits)
    layer.use_integers()
    sums = layer(given)
    assert not sums[0].any() and sums[1].isnan().all() and not sums[2].isfinite().any()
    assert sums[3].isfinite().all() and sums[3, 3] == 0
    assert layer(given[:0]).shape == (0, 40)


def test_the_kernel_is_never_given_rows_of_another_width(kernels):
    with pytest.raises(RuntimeError, match="8 inputs"):
        BlockedLinear(torch.ones(4, 8), None, kernels)(torch.ones(2, 7))
