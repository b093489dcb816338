"""`fd.testing` finds the faults that people write, and names the law. `tests/laws` shows that it passes right code."""

import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import toys
from tests.support.families import VOCAB, build, family, sensitive

MODULE = sensitive(toys.Transformer(VOCAB))
COUNT = itertools.count()


def broken(law):
    return pytest.raises(AssertionError, match=rf"(?s)^Law {law} \(.+\) is broken: .+The case:\n")


def writes_in_place(ids, positions, mask, cache):
    buffer = torch.zeros(len(ids), 64, dtype=torch.long) if cache is None else cache
    buffer[:, mask.shape[1] - ids.shape[1] : mask.shape[1]] = ids
    return MODULE(buffer[:, : mask.shape[1]], (mask.cumsum(1) - 1).clamp(min=0), mask, None)[0], buffer


def forgets_its_cache(ids, positions, mask, cache):
    logits, new = MODULE(ids, positions, mask, cache)
    return logits, new if cache is None else None


def counts_columns(ids, positions, mask, cache):
    return MODULE(ids, torch.arange(mask.shape[1])[None, -ids.shape[1] :], mask, cache)


def sees_later_drafts(ids, positions, mask, cache):
    logits, new = MODULE(ids, positions, mask, cache)
    return logits if cache is None else logits[:, -1:].roll(ids.shape[1] - 1, -1).expand_as(logits), new


@pytest.mark.parametrize(
    ("law", "fn", "options"),
    [
        (1, writes_in_place, {"cache_length_axis": None}),
        (1, lambda *inputs: (MODULE(*inputs)[0] + 1e-9 * torch.rand(()), None), {}),
        (2, lambda ids, _, mask, cache: MODULE(ids, torch.arange(ids.shape[1])[None], mask, cache), {}),
        (3, lambda ids, positions, mask, cache: MODULE(ids, positions, torch.ones_like(mask), cache), {}),
        (3, counts_columns, {}),
        (4, sees_later_drafts, {}),
        (5, lambda *inputs: (MODULE(*inputs)[0] * torch.nan, None), {}),
        (5, MODULE, {"cache_length_axis": 2}),
        (6, forgets_its_cache, {}),
    ],
)
def test_a_faulty_model_is_found(law, fn, options):
    with broken(law) as failure:
        fd.testing.check_model(fd.Model(fn, vocab_size=VOCAB, **{"cache_length_axis": 1} | options))
    assert len(str(failure.value).splitlines()) < 25


def test_a_ban_by_a_large_number_hides_no_fault():
    def banning(*inputs):
        logits, cache = counts_columns(*inputs)
        return logits.index_fill(2, torch.tensor(7), -1e9), cache

    with broken(3):
        fd.testing.check_model(fd.Model(banning, vocab_size=VOCAB, cache_length_axis=1))


def test_members_are_checked_and_their_rounding_is_allowed_for():
    with broken(6):
        fd.testing.check_model(
            fd.combine(torch.add, family("llama").model, fd.Model(forgets_its_cache, vocab_size=VOCAB))
        )
    module = build("llama").module.float()
    module.lm_head.weight.data *= 300
    fd.testing.check_model(fd.combine(torch.sub, fd.wrap(module), fd.optimize(fd.wrap(module), compile=False)))
    with broken(6):
        fd.testing.check_step(
            lambda model, state: fd.greedy_step(model, fd.without_cache(state)),
            fd.combine(torch.add, family("llama").model, family("gpt2").model),
        )


def test_the_case_is_a_program_that_shows_the_fault():
    model = fd.Model(counts_columns, vocab_size=VOCAB, cache_length_axis=1)
    names = {"fd": fd, "model": model, "start": fd.init(model, [[3, 4, 5], [6]], max_new_tokens=4)}
    with broken(3) as failure:
        fd.testing.check_model(model, start=names["start"])
    exec(str(failure.value).split("The case:")[1].replace("\n    ", "\n"), names)
    _, batch, _, alone, *_ = str(failure.value).split("`")
    assert not torch.allclose(eval(batch, names), eval(alone, names), atol=1e-2)


@pytest.mark.parametrize("positions", [4, 9])
@pytest.mark.rotates(1)
def test_a_model_with_few_positions_passes(positions):
    module = sensitive(toys.Transformer(5, positions=positions))
    model = fd.Model(module, vocab_size=5, max_positions=positions, cache_length_axis=1)
    for seed in range(3):
        fd.testing.check_model(model, seed=seed)
    fd.testing.check_step(fd.sample_step, model)
    fd.testing.check_processor(fd.top_k(2), model)


def writes_into_its_state(logits, state):
    state.max_new_tokens.add_(1)
    return logits


@pytest.mark.parametrize(
    ("law", "process"),
    [
        (1, lambda logits, state: logits + next(COUNT)),
        (1, lambda logits, state: logits + 1e-9 * torch.rand(())),
        (1, writes_into_its_state),
        (2, lambda logits, state: logits * (1 + (state.cache is None))),
        (3, lambda logits, state: logits - logits.mean()),
        (3, lambda logits, state: logits.scatter(1, state.ids[:, -1:], -torch.inf)),
        (3, lambda logits, state: logits / state.ids.shape[1]),
        (3, lambda logits, state: logits * state.length.item()),
        (5, lambda logits, state: logits[0]),
        (5, lambda logits, state: logits.log()),
    ],
)
def test_a_faulty_processor_is_found(law, process):
    with broken(law):
        fd.testing.check_processor(process)


def choosing(choose):
    def step(model, state):
        state = fd.forward(model, state)
        return fd.append(state, choose(state))

    return step


@pytest.mark.parametrize(
    ("law", "step"),
    [
        (1, choosing(lambda state: torch.multinomial(state.logits.softmax(-1), 1)[:, 0])),
        (1, choosing(lambda state: torch.full_like(state.length, 3 + next(COUNT) % 97))),
        (2, lambda model, state: fd.append(fd.forward(model, state), 5 + (state.cache is None) + 0 * state.length)),
        (3, choosing(lambda state: fd.greedy(state.logits - state.logits.mean(0) * 0.9))),
        (3, choosing(lambda state: fd.sample(state.logits, fd.reseed(state, 0)))),
        (5, lambda model, state: fd.forward(model, state)),
        (5, lambda model, state: fd.greedy_step(model, state).new_ids),
        (6, lambda model, state: fd.append(state, fd.greedy(fd.forward(model, state).logits))),
    ],
)
def test_a_faulty_step_is_found(law, step):
    with broken(law):
        fd.testing.check_step(step)


def test_right_steps_that_score_feed_hidden_states_or_assume_float32_pass():
    def latent(model, state):
        state = fd.forward(model, fd.extend.with_record(model, fd.with_logits(state, None), "hidden_states"))
        hidden = state.record.hidden_states[-1][range(state.batch_size), state.record.positions.argmax(1)]
        return fd.append(state, fd.greedy(state.logits), embeds=hidden / 9)

    def scoring(model, state):
        state = fd.greedy_step(model, state)
        return fd.with_extras(state, total=fd.token_logprobs(model, state).sum(1))

    def drafted(model, state):
        return fd.run(partial(fd.assisted_step, model), fd.assisted_init(state, fd.draft_model(model))).state

    for step in (latent, scoring, drafted):
        fd.testing.check_step(step)
    fd.testing.check_processor(lambda logits, state: logits.scatter_add(1, state.new_ids, -state.new_mask.float()))


def test_bad_arguments_are_no_broken_law():
    model = toys.counter()
    for call, cause in [
        (lambda: fd.testing.check_model(MODULE), "fd.wrap"),
        (lambda: fd.testing.check_model(family("whisper").model), "start="),
        (lambda: fd.testing.check_model(model, start=fd.init(model, [[0]], max_new_tokens=0)), "finished"),
        (lambda: fd.testing.check_step(model), "`step`"),
        (lambda: fd.testing.check_step(fd.greedy_step, start=fd.init(model, [[0]], max_new_tokens=1)), "`model`"),
        (lambda: fd.testing.check_processor(3), "`process`"),
    ]:
        with pytest.raises(fd.DecodeError, match=cause):
            call()


@pytest.mark.slow
def test_they_need_neither_pytest_nor_transformers_and_leave_the_generator():
    program = """import sys; sys.modules.update(pytest=None, transformers=None, hypothesis=None)
import torch, fdecode as fd
model, before = fd.wrap(torch.nn.Embedding(9, 9)), torch.get_rng_state()
fd.testing.check_model(model), fd.testing.check_step(fd.sample_step), fd.testing.check_processor(fd.xtc())
sys.exit(not before.equal(torch.get_rng_state()))"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
