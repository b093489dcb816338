"""A user's own model."""

import inspect

import pytest
import torch

import fdecode as fd
from tests.support.families import family
from tests.support.loops import greedy, sampled


@pytest.mark.parametrize("name", ["gpt2", "t5", "own_cache"])
def test_fifty_steps_inspect_no_signature(name, monkeypatch):
    tiny, inspected = family(name), []
    state = fd.init(tiny.model, [[3, 4]], max_new_tokens=50, eos_token_id=[])
    original = inspect.Signature.from_callable.__func__
    spy = classmethod(lambda *args, **kwargs: inspected.append(args) or original(*args, **kwargs))
    monkeypatch.setattr(inspect.Signature, "from_callable", spy)
    assert sampled(tiny.model, state).new_length == 50
    assert not inspected
    fd.Model(lambda *_: None, vocab_size=1)
    assert inspected


def test_inputs_that_fn_names_reach_it_and_follow_their_rows():
    def stride(ids, positions, mask, cache, step, scale=1):
        return torch.eye(10)[(ids + scale * step[:, None]) % 10], ()

    model = fd.Model(stride, vocab_size=10)
    state = fd.init(model, [[0], [0]], step=torch.tensor([1, 2]), scale=2, max_new_tokens=2)
    assert fd.completions(greedy(model, fd.select_rows(state, [1, 0]))) == [[4, 8], [2, 4]]


def test_a_model_that_appends_to_its_cache_list_harms_no_state():
    def count_calls(ids, positions, mask, cache):
        cache = [] if cache is None else cache
        cache.append(ids)
        return torch.eye(10)[torch.full_like(ids, len(cache))], cache

    model = fd.Model(count_calls, vocab_size=10)
    state = fd.forward(model, fd.init(model, [[0]], max_new_tokens=3))
    assert fd.completions(greedy(model, state)) == fd.completions(greedy(model, state)) == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("fn", "options", "named"),
    [
        (lambda ids: ids, {}, "fd.wrap"),
        (lambda ids, *_: torch.zeros(1, 2, 5), {}, "logits, cache"),
        (lambda ids, *_: (torch.zeros(1, 2, 6), None), {}, "vocab_size=5"),
        (lambda ids, *_: (torch.zeros(1, 2, 5), torch.zeros(3, 1)), {}, "1 rows first"),
        (lambda ids, *_: (torch.zeros(1, 2, 5), torch.zeros(1, 7, 2)), {"cache_length_axis": 1}, "cache_length_axis"),
    ],
)
def test_a_fn_that_breaks_the_contract_is_refused(fn, options, named):
    with pytest.raises(fd.DecodeError, match=named):
        fd.generate(fd.Model(fn, vocab_size=5, **options), [[0, 1]])


def test_half_precision_logits_become_float32():
    model = fd.wrap(torch.nn.Embedding(5, 5).bfloat16())
    assert fd.forward(model, fd.init(model, [[0]], max_new_tokens=1)).logits.dtype == torch.float32
