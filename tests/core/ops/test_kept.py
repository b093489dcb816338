"""`keep_cache` and `with_budget`."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import spies, toys
from tests.support.families import WIDTH, Row, assert_close, build, family, sensitive

PROMPT = [3, 4, 5, 6, 7, 8]


def start(model, prompts=(PROMPT,), budget=9):
    return fd.init(model, list(prompts), max_new_tokens=budget, seed=0, eos_token_id=[])


def steered(module, first=0):
    """A hook on the first layer, for the tokens of a call from `first` on."""
    vector = torch.linspace(-1, 1, WIDTH)

    def steer(_, __, output):
        return output + vector * (torch.arange(output.shape[1]) >= first)[:, None]

    return module.model.layers[0].register_forward_hook(steer)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_steering_starts_after_the_prompt_and_the_old_state_stays_good(name, packed):
    tiny = build(name)
    model = fd.wrap(tiny.module, tokenwise_hooks=packed)
    prompt = fd.forward(model, start(model))
    with steered(tiny.module, len(PROMPT) - 1):
        expected = [tiny.oracle(Row(PROMPT), new) for new in ([], [9])]
    with steered(tiny.module):
        kept = fd.keep_cache(model, prompt)
        assert kept.logits is None
        assert_close((kept := fd.forward(model, kept)).logits[0], expected[0])
        assert_close(fd.forward(model, fd.append(kept, [9])).logits[0], expected[1])
    assert_close(fd.forward(model, fd.append(prompt, [9])).logits[0], tiny.oracle(Row(PROMPT), [9]))


@pytest.mark.parametrize("form", ["wrapped", "live", "snapshots", "replaced", "combined"])
def test_a_rollout_goes_on_under_new_weights_from_its_old_cache(form):
    module, new = build("llama").module.float(), sensitive(build("llama").module, seed=1).float()
    with torch.no_grad():
        cache = module(torch.tensor([PROMPT])).past_key_values
        expected = new(torch.tensor([[9]]), past_key_values=cache).logits[:, -1]
    model = fd.wrap(module)
    model = {"live": partial(fd.optimize, live=True), "snapshots": fd.optimize}.get(form, lambda own: own)(model)
    model = fd.combine(torch.maximum, model, model) if form == "combined" else model
    state = fd.append(fd.forward(model, start(model)), [9])
    module.load_state_dict(new.state_dict(), assign=form == "replaced")
    model = fd.refresh(model, fd.wrap(module)) if form == "snapshots" else model
    with pytest.raises(fd.DecodeError, match="keep_cache"):
        fd.forward(model, state)
    assert_close(fd.forward(model, fd.keep_cache(model, state)).logits, expected)


def test_an_encoders_output_is_kept_with_the_cache_and_only_with_it():
    tiny = build("t5")
    state = fd.greedy_step(tiny.model, fd.init(tiny.model, **tiny.batch(rows := tiny.rows([3])), max_new_tokens=3))
    sensitive(tiny.module.encoder.block, seed=1)
    kept = fd.keep_cache(tiny.model, state)
    assert_close(fd.forward(tiny.model, kept).logits[0], family("t5").oracle(rows[0], state.new_ids[0].tolist()))
    expected = tiny.oracle(rows[0], state.new_ids[0].tolist())
    assert_close(fd.forward(tiny.model, fd.without_cache(kept)).logits[0], expected)


def test_a_kept_row_neither_lends_nor_borrows_but_its_neighbours_do():
    tiny, other = build("llama"), [9, 8, 7, 6]
    old = fd.forward(model := tiny.model, start(model))
    sensitive(tiny.module, seed=1)
    kept = fd.greedy_step(model, fd.select_rows(fd.keep_cache(model, old), [0, 0]))
    joined = fd.forward(model, fd.concat_rows([kept, start(model, [other])]))
    borrower = start(model, [[*PROMPT, 5], [*other, 5]])
    assert fd.with_cache(borrower, kept).cache is None
    lent = fd.with_cache(borrower, joined)
    assert fd.extend.cached_length(lent).tolist() == [0, 4]
    assert_close(fd.forward(model, lent).logits[0], tiny.oracle(Row(PROMPT), [5]))
    longer = fd.append(fd.keep_cache(model, old), [[5, 6]])
    assert fd.with_cache(longer, fd.forward(model, start(model, [[*PROMPT, 5, 6]]))) is longer


@pytest.mark.parametrize("name", ["gpt2", "own_cache"])
def test_the_cache_of_another_kind_of_model_is_refused(name):
    state = fd.forward(family("llama").model, start(family("llama").model))
    with pytest.raises(fd.DecodeError, match="other layers"):
        fd.keep_cache(family(name).model, state)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "bloom", "own_cache_no_axis"])
def test_a_new_budget_gives_the_tokens_of_one_that_was_there_from_the_start(name):
    model, prompts = family(name).model, [PROMPT, [4], [5, 6]]
    run = partial(fd.run, partial(fd.sample_step, model))
    done, expected = run(start(model, prompts, [1, 4, 0])), run(start(model, prompts, [5, 4, 2]))
    for state in (done, fd.forward(model, done)):
        assert fd.completions(run(fd.with_budget(state, [4, 0, 2]))) == fd.completions(expected)


def test_a_budget_reopens_only_rows_that_one_had_ended_and_runs_nothing_again():
    model = toys.counter(max_positions=8)
    state = fd.append(fd.init(model, [[0]] * 3, max_new_tokens=[1, 1, 5], eos_token_id=2), [1, 2, 3])
    assert fd.with_budget(state, [2, 2, 0]).finish_reason.tolist() == [fd.Finish.NONE, fd.Finish.EOS, fd.Finish.LENGTH]
    for n, cause in ((7, "8 positions"), (-1, "at least 0"), ([1, 2], "each of 3 rows"), (2**63 - 1, "8 positions")):
        with pytest.raises(fd.DecodeError, match=cause):
            fd.with_budget(state, n)
    tiny = family("llama")
    state = fd.run(step := partial(fd.greedy_step, tiny.model), start(tiny.model, budget=2))
    with spies.tokens_run(tiny.module) as counts:
        fd.run(step, fd.with_budget(state, 2))
    assert counts == [1, 1]
