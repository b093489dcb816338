"""What else uses the pool, and what happens to it, never reaches a state."""

import copy
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import fdecode as fd
from fdecode.core.base import shape_checks
from fdecode.core.forward.packed import call, torch_attention
from tests.support.families import WIDTH, Row, assert_close, build
from tests.support.loops import sampled
from tests.support.spies import Memory


def start(tiny, lengths, seed=0, budget=30):
    rows = tiny.rows(lengths, seed)
    return fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=budget, eos_token_id=[], seed=seed)


def assert_goes_on(tiny, state):
    state = fd.forward(tiny.model, fd.next_turn(state, [[3]] * state.batch_size, max_new_tokens=1))
    for logits, ids, mask in zip(state.logits, state.ids, state.mask, strict=True):
        assert_close(logits, tiny.oracle(Row(ids[mask].tolist())))


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_logits_have_the_same_bits_whatever_else_is_alive(name):
    tiny = build(name)
    tiny.module.float()

    def decode(disturb):
        state = fd.select_rows(fd.forward(tiny.model, start(tiny, [70, 90, 30])), [0, 1, 2, 1])
        others, logits = [], []
        for step in range(25):
            if disturb:
                others = [*others[-3:], fd.forward(tiny.model, start(tiny, [step + 1, 9], step + 1))]
            state = fd.forward(tiny.model, fd.sample_step(tiny.model, state))
            logits.append(state.logits)
        return torch.stack(logits)

    assert torch.equal(decode(False), decode(True))


def test_a_row_of_nan_spoils_neither_its_batch_nor_those_who_get_its_room():
    tiny = build("llama")
    tiny.module.get_input_embeddings().weight.data[9] = torch.nan
    embeds = torch.randn(3, 40, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    embeds[1] = torch.nan
    mask = torch.arange(40) < torch.tensor([[30], [40], [25]])
    state = fd.forward(tiny.model, fd.init(tiny.model, inputs_embeds=embeds, attention_mask=mask, max_new_tokens=9))
    assert state.logits.isnan().any(1).tolist() == [False, True, False]
    healthy = fd.forward(
        tiny.model, fd.append(fd.init(tiny.model, [[3] * 40, [4] * 40], max_new_tokens=30), [[3] * 9] * 2)
    )
    # A rewound row goes on with NaN, and is then rewound again.
    broken = fd.forward(tiny.model, fd.append(fd.rewind(healthy, [8, 0]), [[9] * 8] * 2, mask=[[1] * 8, [0] * 8]))
    assert broken.logits.isnan().any(1).tolist() == [True, False]
    assert_goes_on(tiny, fd.rewind(broken, [8, 0]))


def test_room_that_held_a_nan_does_not_spoil_the_row_whose_padding_lies_over_it():
    tiny = build("llama")
    tiny.module.get_input_embeddings().weight.data[9] = torch.nan
    healthy = fd.forward(tiny.model, fd.init(tiny.model, [[3] * 40, [4] * 30], max_new_tokens=30))
    # This fork writes into the slots after each row, and is then dropped.
    assert fd.forward(tiny.model, fd.append(healthy, [[3] * 5, [9] * 5])).logits[1].isnan().all()
    assert_goes_on(tiny, healthy)


def test_a_plain_loop_copies_its_cache_a_bounded_number_of_times(monkeypatch):
    monkeypatch.setattr(torch_attention, "_LEAST_IN_PLACE", 0)  # or rows as short as these would be gathered
    tiny = build("llama")
    state = fd.forward(tiny.model, start(tiny, [60, 50, 40, 55], budget=60))
    with Memory() as first:
        state = fd.forward(tiny.model, fd.greedy_step(tiny.model, state))
    with Memory() as rest:
        fd.run(partial(fd.greedy_step, tiny.model), state)
    cache = 4 * 120 * 256
    assert first.made_bytes < cache  # of which the weights of its attention and their indices are the most
    assert rest.made_bytes < 59 * first.made_bytes + 12 * cache


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.rotates(1)
def test_threads_that_grow_and_shrink_one_pool_do_not_disturb_each_other(name, monkeypatch):
    monkeypatch.setattr(shape_checks, "ENABLED", False)
    tiny = build(name)
    root = fd.forward(tiny.model, start(tiny, [20], budget=12))

    def decode(seed):
        forks = fd.concat_rows([fd.reseed(fd.select_rows(root, [0, 0]), seed), start(tiny, [1 + 7 * seed], seed, 12)])
        return fd.completions(sampled(tiny.model, forks))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            threaded = list(threads.map(decode, range(12)))
    finally:
        sys.setswitchinterval(interval)
    assert threaded == list(map(decode, range(12)))


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from a weak reference's callback
def test_an_interrupt_anywhere_leaves_states_good_and_grad_mode_on(name, monkeypatch):
    monkeypatch.setattr(shape_checks, "ENABLED", False)
    tiny = build(name)
    tiny.module.float()
    model, generator = fd.optimize(tiny.model), random.Random(0)

    def interrupted(run, after):
        lines = itertools.count()

        def trace(frame, event, _):
            # Python checks for an interrupt when it calls a function, and never while it leaves a `with` block.
            if (
                frame.f_globals["__name__"].startswith(("fdecode.", "torch.autograd.grad_mode"))
                and next(lines) == after
            ):
                raise KeyboardInterrupt

        sys.settrace(trace)
        try:
            run()
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(None)
        return next(lines)

    def step():
        fd.forward(model, fd.append(fd.select_rows(state, [1, 0, 0]), [[3] * 25, [4] * 25, [5] * 25]))

    state = fd.forward(model, start(tiny, [9, 4]))
    calls = interrupted(step, -1)
    for after in [*generator.sample(range(calls), 40), *range(calls - 25, calls)]:
        state = fd.forward(model, start(tiny, [9, 4]))
        interrupted(step, after)
        assert torch.is_grad_enabled() and (torch.ones(1, requires_grad=True) * 2).requires_grad
        assert_goes_on(tiny, state)


def test_tokens_copied_in_for_a_call_survive_a_sweep_while_it_is_planned(monkeypatch):
    tiny = build("llama")
    state = fd.append(fd.forward(tiny.model, start(tiny, [9])), [3])
    plan, others = call.Plan, [start(tiny, [400], seed=1)]

    def interrupted_by_another_thread(*arguments, **options):
        while others:
            fd.forward(tiny.model, others.pop())
        return plan(*arguments, **options)

    monkeypatch.setattr(call, "Plan", interrupted_by_another_thread)
    original, copied = fd.forward_all(tiny.model, [state, copy.deepcopy(state)])
    assert_close(copied.logits, original.logits)


def test_a_state_from_autocast_rounds_no_other():
    tiny = build("llama")
    tiny.module.float()
    exact = fd.append(fd.forward(tiny.model, start(tiny, [9])), [3])
    with torch.autocast("cpu"):
        rough = fd.append(fd.forward(tiny.model, start(tiny, [90], seed=1)), [3])
    assert_close(fd.forward_all(tiny.model, [exact, rough])[0].logits, fd.forward(tiny.model, exact).logits)
