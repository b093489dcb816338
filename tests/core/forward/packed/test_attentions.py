"""What every `Attention` must do. A new one is a new entry of `KINDS`."""

from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch

from fdecode.core.forward.packed import torch_attention
from fdecode.core.forward.packed.attention import Attention
from fdecode.core.forward.packed.batch import Scoring, Segment
from fdecode.core.forward.packed.torch_attention import TorchAttention
from fdecode.core.forward.packed.triton_attention import TritonAttention
from fdecode.tuning.native.attention import NativeAttention
from fdecode.tuning.native.build import load_kernels
from tests.support.kernels import interpreted

# How to make each, its usual precision, and the cases that it refuses.
KINDS = {
    "torch": (lambda: TorchAttention, torch.float32, set()),
    "torch, in place": (lambda: TorchAttention, torch.float32, set()),
    "C++": (lambda: partial(NativeAttention, load_kernels()), torch.float32, {"float64", "gradients"}),
    "Triton": (lambda: interpreted(TritonAttention), torch.float32, {"float64", "gradients"}),
}
SLOTS = 900
_TRUNK, _BRANCH = [*range(1, 151)], [*range(151, 231)]
_TREE = [[*_TRUNK, *_BRANCH, 300, 301, 302], [*_TRUNK, *_BRANCH, 303, 304, 305], [*_TRUNK, *range(310, 350)], [400]]
# Each row's slots, and how many of its last are queries.
CALLS = {
    "a decode step": (_TREE, [1, 1, 1, 1]),
    "drafts beside a prefill": (_TREE, [3, 2, 40, 1]),
    "rows that share new tokens": ([_TRUNK[:50], [*_TRUNK[:20], 300, 301]], [50, 2]),
    "one long prompt": ([[*range(1, 521)]], [520]),
}
LAYERS = {
    "plain": {},
    "a window": {"window": 70},
    "a window within the tails": {"window": 2},
    "a soft cap": {"softcap": 2.0},
    "sinks": {"sinks": torch.arange(4.0), "window": 100},
    "odd sizes": {"heads": 3, "groups": 3, "dim": 6, "value_dim": 19},
    "bfloat16": {"dtype": torch.bfloat16},
    "float64": {"dtype": torch.float64},
}


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    if request.param == "torch, in place":  # which is otherwise for larger reads than these
        monkeypatch.setattr(torch_attention, "_LEAST_IN_PLACE", 0)
    make, dtype, refused = KINDS[request.param]
    with torch.no_grad():
        yield make(), dtype, refused


def segments_of(call, numbers=None):
    (rows, counts), numbers = CALLS[call], np.arange(SLOTS) if numbers is None else numbers
    return list(map(Segment, [numbers[row] for row in rows], counts, accumulate(counts, initial=0)))


def inputs_for(segments, dtype, heads=4, groups=2, dim=16, value_dim=16, **scoring):
    """Slots that no row has are full of NaN, but for the padding's."""
    queries = torch.randn(1, sum(each.queries for each in segments), heads, dim)
    unused = np.setdiff1d(np.arange(SLOTS), np.concatenate([each.slots for each in segments]))
    keys, values = torch.randn(groups, SLOTS, dim), torch.randn(groups, SLOTS, value_dim)
    for buffer in (keys, values):
        buffer[:, unused], buffer[:, 0] = torch.nan, 0
    return queries.to(dtype), keys.to(dtype), values.to(dtype), Scoring(0.3, **scoring)


def by_definition(segments, queries, keys, values, scoring):
    heads, results = queries.shape[2], []
    keys, values = (each.double().repeat_interleave(heads // len(keys), 0) for each in (keys, values))
    for slots, count, offset in segments:
        scores = queries[0, offset : offset + count].transpose(0, 1).double() @ keys[:, slots].mT * scoring.scale
        scores = scores if scoring.softcap is None else (scores / scoring.softcap).tanh() * scoring.softcap
        behind = torch.arange(len(slots))[-count:, None] - torch.arange(len(slots))
        weights = scores.exp() * ((behind >= 0) & (behind < (scoring.window or SLOTS)))
        sinks = 0 if scoring.sinks is None else scoring.sinks.exp()[:, None, None]
        results.append(weights / (weights.sum(2, keepdim=True) + sinks) @ values[:, slots])
    return torch.cat(results, dim=1).transpose(0, 1)[None]


def assert_near(ours, expected):
    tolerance = max(1e-5, 4 * torch.finfo(ours.dtype).eps)
    torch.testing.assert_close(ours.double(), expected.double(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("layer", LAYERS)
def test_it_gives_attentions_result_or_refuses_with_a_reason(kind, layer):
    make, dtype, refused = kind
    is_slow = make is TritonAttention and layer != "a window"  # in the interpreter
    for call in [*CALLS][: -1 if is_slow else None]:
        attention = make(segments := segments_of(call))
        inputs = inputs_for(segments, **{"dtype": dtype} | LAYERS[layer])
        assert isinstance(attention, Attention)
        assert bool(attention.refusal(*inputs)) == (layer in refused)
        if layer not in refused:
            ours = attention.attend(*inputs)
            assert ours.dtype is inputs[0].dtype
            assert_near(ours, by_definition(segments, *inputs))


def test_one_serves_layers_of_several_kinds_though_the_pool_grows_between_them(kind):
    make, dtype, _ = kind
    attention = make(segments := segments_of("a decode step"))
    for grown, layer in enumerate(({}, {"window": 70}, {"groups": 4}, {"heads": 8}, {})):
        queries, *buffers, scoring = inputs_for(segments, dtype, **layer)
        inputs = queries, *(torch.nn.functional.pad(each, (0, 0, 0, grown)) for each in buffers), scoring
        assert_near(attention.attend(*inputs), by_definition(segments, *inputs))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.rotates(1, call=[*CALLS][:-1])  # the long prompt is slow in Triton's interpreter
def test_where_the_tokens_lie_changes_no_bit(kind, call):
    make, dtype, _ = kind
    queries, keys, values, scoring = inputs_for(segments_of(call), dtype)
    numbers = np.append(0, 1 + np.random.default_rng(0).permutation(SLOTS - 1))
    scattered = make(segments_of(call, numbers)).attend(
        queries, keys[:, numbers.argsort()], values[:, numbers.argsort()], scoring
    )
    assert torch.equal(scattered, make(segments_of(call)).attend(queries, keys, values, scoring))


def test_it_gives_the_gradients_or_refuses_to(kind):
    make, dtype, refused = kind
    attention = make(segments := segments_of("drafts beside a prefill"))
    *tensors, scoring = inputs_for(segments, dtype, window=70)
    with torch.enable_grad():
        inputs = *(each.requires_grad_() for each in tensors), scoring
        assert bool(attention.refusal(*inputs)) == ("gradients" in refused)
        if "gradients" not in refused:
            results = attention.attend(*inputs), by_definition(segments, *inputs)
            for ours, expected in zip(
                *(torch.autograd.grad(each.sin().sum(), tensors) for each in results), strict=True
            ):
                assert_near(ours, expected)
