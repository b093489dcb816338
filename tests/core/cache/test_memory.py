"""The pool grows and shrinks by a factor, and between those times nothing in it moves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fdecode as fd
from fdecode.core.cache import pool
from fdecode.tuning.native.kernels import Status
from tests.core.cache.test_pool import assert_goes_on, start
from tests.support.families import build, family


def test_decode_steps_change_no_slots_number_and_seldom_move_the_pool():
    tiny = build("llama")
    state, sizes = fd.forward(tiny.model, start(tiny, [4] * 40, budget=100)), set()
    kept, prompts = [state], state.cache.kv.table.copy()
    while not state.finished.all():
        kept.append(state := fd.forward(tiny.model, fd.greedy_step(tiny.model, state)))
        sizes.add(state.cache.kv.store.allocator.capacity)
    assert all((each.cache.kv.table[:, :4] == prompts).all() for each in kept)
    assert 1 < len(sizes) <= 6


@pytest.mark.parametrize("name", ["llama", "bloom", "optimized llama"])
def test_memory_comes_back_when_a_big_batch_has_gone(name):
    tiny = build(name)
    small = fd.forward(tiny.model, start(tiny, [9]))
    big = fd.forward(tiny.model, fd.concat_rows([small, start(tiny, [100] * 20, seed=1)]))
    last = fd.select_rows(fd.forward(tiny.model, fd.greedy_step(tiny.model, big)), [20])
    token = (before := fd.explain(tiny.model, small)).token_bytes
    del big
    assert before.held_bytes > 1900 * token and fd.explain(tiny.model, small).held_bytes < 150 * token
    for state in (small, last):
        assert_goes_on(tiny, state)


def test_an_idle_engine_holds_little_more_than_it_was_told_to_keep():
    tiny = build("llama")
    with fd.Engine(tiny.model, keep_tokens=110) as engine:
        step = partial(fd.greedy_step, tiny.model)
        futures = [engine.submit(step, start(tiny, [100], seed, budget=3)) for seed in range(24)]
        assert all(future.result().finished.all() for future in futures)
        engine.submit(step, start(tiny, [1], budget=0)).result()  # by now it has let go of the others
        futures.clear()  # only now, since when the pool looks for room depends on the order in which states go
        explanation = fd.explain(tiny.model)
    assert 0 < explanation.held_bytes <= 4 * 110 * explanation.token_bytes


def test_states_that_another_thread_drops_while_the_pool_shrinks_are_given_back_too(monkeypatch):
    tiny, resized = build("llama"), pool._resized
    kept, first, second = ([fd.forward(tiny.model, start(tiny, [100] * rows, seed=rows))] for rows in (1, 40, 6))
    monkeypatch.setattr(pool, "_resized", lambda *given: second.clear() or resized(*given))
    first.clear()
    assert not second and fd.explain(tiny.model).held_bytes < 200 * fd.explain(tiny.model).token_bytes
    assert_goes_on(tiny, kept[0])


def test_a_pool_does_not_shrink_under_a_call():
    tiny = build("llama")
    model = fd.wrap(tiny.module, tokenwise_hooks=True)
    others = []
    tiny.module.model.layers[1].register_forward_pre_hook(lambda *_: others.clear())
    big = fd.forward(model, start(tiny, [100] * 20, seed=1))
    state, others[:] = fd.forward(model, start(tiny, [9])), [big]
    del big
    state = fd.forward(model, fd.append(state, [5]))
    assert fd.explain(model).held_bytes < 100 * fd.explain(model).token_bytes
    assert_goes_on(tiny, state)


def test_a_kept_exception_does_not_stop_the_pool_from_shrinking():
    tiny = build("llama")
    small = fd.forward(tiny.model, start(tiny, [9]))
    with (
        mock.patch("torch.nn.functional.silu", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt) as kept,
    ):
        fd.forward(tiny.model, start(tiny, [9], seed=1))
    fd.forward(tiny.model, start(tiny, [100] * 20, seed=2))
    explanation = fd.explain(tiny.model, small)
    assert kept.traceback and explanation.held_bytes < 150 * explanation.token_bytes


def test_no_table_is_added_during_a_sweep():
    """The sweep would see neither the new table, nor one that was dropped after it."""
    tiny, asked = build("llama"), threading.Event()
    kv = fd.forward(tiny.model, start(tiny, [9])).cache.kv
    with ThreadPoolExecutor(1) as threads:
        with kv.store.lock:
            added = threads.submit(lambda: asked.set() or type(kv)(kv.store, kv.table))
            with pytest.raises(TimeoutError):
                added.result(0.1 * asked.wait())
        assert added.result().table is kv.table


class FullAfter(TorchDispatchMode):
    """Has room for so many more buffers of over 1,000 slots."""

    def __init__(self, count):
        super().__init__()
        self.left = count

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.new_empty.default and len(args[1]) == 3 and args[1][1] > 1000:
            if not self.left:
                raise torch.OutOfMemoryError("out of memory")
            self.left -= 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("buffers", [0, 3])
def test_a_pool_that_cannot_grow_says_so_and_leaves_every_state_good(buffers):
    tiny = build("llama")
    state, big = fd.forward(tiny.model, start(tiny, [9])), start(tiny, [100] * 20, seed=1)
    held = fd.explain(tiny.model).held_bytes
    with FullAfter(buffers), pytest.raises(fd.DecodeError, match=r"cannot grow.*out of memory") as caught:
        fd.forward(tiny.model, big)
    assert isinstance(caught.value, torch.OutOfMemoryError) and fd.explain(tiny.model).held_bytes == held
    assert_goes_on(tiny, state)
    assert_goes_on(tiny, big)


NO_MEMORY = RuntimeError("DefaultCPUAllocator: can't allocate memory")


def test_our_kernels_run_out_of_memory_as_torch_does():
    tiny = build("optimized llama")
    state = start(tiny, [9])
    with (
        mock.patch.object(tiny.model.parts.method.kernels, "run", return_value=Status.OUT_OF_MEMORY),
        pytest.raises(fd.DecodeError, match="no memory left") as caught,
    ):
        fd.forward(tiny.model, state)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    assert_goes_on(tiny, state)


def test_a_lack_of_memory_is_not_taken_for_a_lack_of_the_fast_step():
    model = build("llama").model
    with (
        mock.patch("fdecode.hf.tuning.fast_step.record_step", side_effect=NO_MEMORY),
        pytest.raises(RuntimeError, match="allocate memory"),
    ):
        fd.optimize(model)


@pytest.mark.parametrize("given", ["an image", "embeddings"])
def test_a_lack_of_memory_is_not_blamed_on_the_inputs(given):
    tiny = family("llava") if given == "an image" else build("bloom")
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([6])), max_new_tokens=3)
    if given == "embeddings":
        state = fd.append(fd.forward(tiny.model, state), [5], embeds=torch.zeros(1, tiny.module.config.hidden_size))
    with mock.patch("torch.nn.functional.linear", side_effect=NO_MEMORY), pytest.raises(torch.OutOfMemoryError):
        fd.forward(tiny.model, state)
