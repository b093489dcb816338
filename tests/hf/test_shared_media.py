"""An image is encoded once for the rows that share it."""

import contextlib
from unittest import mock

import pytest
import torch

import fdecode as fd
from tests.hf.test_media import begin, check, step
from tests.support.families import assert_close, family
from tests.support.loops import run_together
from tests.support.media import MEDIA, Row

TOWERS = {"qwen3_vl": "visual", "qwen3_5": "visual", "gemma3": "vision_tower", "llava": "vision_tower"}
towers = pytest.mark.parametrize("name", TOWERS)


@contextlib.contextmanager
def encoded(module, tower):
    """How many pixels each call of the vision tower takes."""
    counts, call = [], torch.nn.Module.__call__
    own = getattr(module.model, tower)._parameters

    def noting(layer, *args, **kwargs):
        if layer._parameters is own:
            counts.append((args[0] if args else kwargs["pixel_values"]).numel())
        return call(layer, *args, **kwargs)

    with mock.patch.object(torch.nn.Module, "__call__", noting):
        yield counts


def pixels(*rows):
    return sum(row.inputs["pixel_values"].numel() for row in rows)


def with_text(row, before, after):
    ids = torch.tensor([[*before, *row.prompt, *after]])
    types = {
        name: torch.constant_pad_nd(each, (len(before), len(after)))
        for name, each in row.inputs.items()
        if "type" in name
    }
    return Row(ids[0].tolist(), row.inputs | types)


@towers
def test_a_group_runs_its_image_and_its_prompt_once(name):
    tiny = MEDIA[name]
    first, second, text = tiny.rows((1,), (3,), ())
    rows = [first, second, first, text, with_text(first, [], [5, 6]), second]
    with encoded(tiny.module, TOWERS[name]) as counts, fd.extend.count_calls() as calls:
        state = fd.forward(tiny.model, begin(tiny, rows))
    assert counts == [pixels(first, second)]
    assert calls.tokens <= 3 * len(second.prompt) + len(text.prompt) + 2
    check(tiny, rows, step(tiny, check(tiny, rows, state)))


@towers
def test_rows_that_differ_before_an_image_still_encode_it_once(name):
    tiny = MEDIA[name]
    first, second = tiny.rows((1,), (3,))
    rows = [with_text(first, [5], []), second, with_text(first, [6, 7], []), first]
    with encoded(tiny.module, TOWERS[name]) as counts:
        state = fd.forward(tiny.model, begin(tiny, rows))
    assert sum(counts) == pixels(first, second)
    check(tiny, rows, step(tiny, check(tiny, rows, state)))


@towers
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.filterwarnings("error:`is_gradient_checkpointing` is deprecated")
def test_a_training_pass_encodes_it_once_and_has_the_gradients_of_rows_alone(name, checkpointing):
    tiny = MEDIA[name]
    module, (first, second) = tiny.build(), tiny.rows((1,), (3,))
    model, weights = fd.wrap(module), [*module.parameters()]
    state = fd.init(model, **tiny.batch([first] * 3 + [second] * 3), max_new_tokens=3, eos_token_id=[])
    state = fd.append(state, [[3 + row, 4, 5] for row in range(6)])
    alone = torch.cat([fd.token_logprobs(model, fd.select_rows(state, [row])) for row in range(6)])
    if checkpointing:
        module.train().gradient_checkpointing_enable()
    with encoded(module, TOWERS[name]) as counts, fd.extend.count_calls() as calls:
        together = fd.token_logprobs(model, state)
    assert counts == [pixels(first, second)]
    assert checkpointing or calls.tokens <= 2 * len(second.prompt) + 6 * 2
    assert_close(together, alone)
    gradients = [torch.autograd.grad(each.sum(), weights, materialize_grads=True) for each in (together, alone)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_equal_images_that_require_gradients_each_get_their_own():
    tiny = MEDIA["llava"]
    inputs = tiny.batch([tiny.row(1)] * 2)
    images = inputs["pixel_values"].requires_grad_()
    model = fd.wrap(tiny.module, differentiable=True)
    state = fd.append(fd.init(model, **inputs, max_new_tokens=1), [3, 3])
    (gradient,) = torch.autograd.grad(fd.token_logprobs(model, state).sum(), images)
    assert gradient.any()
    assert_close(gradient[0], gradient[1])


def test_a_prompt_that_attends_both_ways_runs_once_for_its_copies():
    tiny = family("paligemma")
    (row,) = tiny.rows([5])
    with fd.extend.count_calls() as calls:
        state = fd.forward(tiny.model, fd.init(tiny.model, **tiny.batch([row] * 4), max_new_tokens=1))
    assert calls.tokens == len(row.prompt)
    assert_close(state.logits, tiny.oracle(row).expand(4, -1))


def test_the_engine_encodes_a_requests_image_once():
    tiny = MEDIA["qwen3_vl"]
    row = tiny.row(1)
    with encoded(tiny.module, "visual") as counts:
        (result,), _ = run_together(tiny.model, [begin(tiny, [row] * 4, max_new_tokens=1)])
    assert counts == [pixels(row)] and fd.completions(result) == [[int(tiny.oracle(row).argmax())]] * 4


def test_a_rewind_past_the_last_checkpoint_after_an_image_runs_the_image_again():
    tiny = MEDIA["qwen3_5"]
    row = tiny.row(3)
    state = fd.forward(tiny.model, fd.append(begin(tiny, [row]), [[3, 4, 5, 6, 7]]))
    check(tiny, [row], fd.rewind(state, 3))
    for each in fd.forward_each(tiny.model, fd.with_logits(state, None), [[5, 6]]):
        check(tiny, [row], each)


@towers
def test_a_new_question_about_a_donors_image_does_not_run_the_image(name):
    tiny = MEDIA[name]
    row = tiny.row(1)
    first, second = (with_text(row, [], [*range(3, 23), last, 5, 6, 7]) for last in (3, 4))
    state = fd.with_cache(begin(tiny, [second]), fd.forward(tiny.model, begin(tiny, [first])))
    with encoded(tiny.module, TOWERS[name]) as counts:
        fd.forward(tiny.model, state)
    assert counts == []
    check(tiny, [second], state)


def test_a_late_image_costs_short_rows_no_padding():
    tiny = MEDIA["qwen3_5"]
    rows = [with_text(tiny.row(1), [5] * 120, []), *(tiny.row(1) for _ in range(7))]
    with fd.extend.count_calls() as calls:
        state = fd.forward(tiny.model, begin(tiny, rows))
    assert calls.tokens < 4 * len(rows[0].prompt)
    check(tiny, rows, state)
