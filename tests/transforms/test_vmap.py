"""`vmap` over whole steps equals a Python loop."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.func import stack_module_state, vmap

import fdecode as fd
from tests.support import real
from tests.support.families import assert_close, build, family
from tests.support.loops import greedy
from tests.support.toys import counter

NAMES = ["gpt2", "llama", "t5", "mistral", "gemma3", "bart", "own_cache"]


INPUTS = {name: family(name).batch(family(name).rows([2, 5])) for name in NAMES}


def start(tiny, model=None, seed=0):
    return fd.init(model or tiny.model, **INPUTS[tiny.name], max_new_tokens=[6, 3], seed=seed, record="logprobs")


def six_steps(step, model, state, process=None):
    for _ in range(6):
        state = step(model, state, process=process)
    return state.new_ids, state.new_length, state.record.processed_logprobs


def assert_is_a_loop(function, batched, each):
    mapped = vmap(function)(batched)
    for ours, looped in zip(mapped, zip(*map(function, each), strict=True), strict=True):
        assert_close(ours, torch.stack(looped))
    assert len(mapped[0].unique(dim=0)) > 1


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("prefilled", [False, True])
def test_over_seeds(name, prefilled):
    tiny, seeds = family(name), torch.arange(3)

    def decode(seed):
        return six_steps(fd.sample_step, tiny.model, fd.reseed(state, seed) if prefilled else start(tiny, seed=seed))

    state = fd.forward(tiny.model, start(tiny))
    assert_is_a_loop(decode, seeds, seeds)


@pytest.mark.parametrize("name", NAMES[:3])
def test_over_processor_parameters(name):
    tiny, values = family(name), torch.tensor([0.0, 0.5, 1.0])

    def decode(value):
        history = (
            fd.repetition_penalty(1 + value),
            fd.no_repeat_ngram_size(2),
            fd.dry(value),
            fd.frequency_penalty(value),
        )
        cuts = (
            fd.top_k((9 * value).long()),
            fd.top_p(1 - value / 9),
            fd.min_p(value / 9),
            fd.typical_p(0.9),
            fd.xtc(value),
        )
        return six_steps(fd.sample_step, tiny.model, start(tiny), fd.chain(*history, fd.temperature(3 * value), *cuts))

    assert_is_a_loop(decode, values, values)


@pytest.mark.parametrize("name", NAMES[:5])
@pytest.mark.rotates(10)
@pytest.mark.parametrize("step", [fd.greedy_step, fd.sample_step])
@pytest.mark.parametrize("inside", [False, True])
def test_over_stacked_parameters(name, step, inside):
    tiny, modules = family(name), [family(name, seed).module for seed in range(2)]
    state = start(tiny)

    def decode(params):
        model = fd.wrap(tiny.module, params=params)
        return six_steps(step, model, start(tiny, model) if inside else state)

    assert_is_a_loop(decode, stack_module_state(modules)[0], [dict(module.named_parameters()) for module in modules])


def test_a_whole_state_comes_out_of_vmap_and_goes_back_in():
    tiny = family("llama")
    states = vmap(lambda seed: fd.sample_step(tiny.model, fd.reseed(start(tiny), seed)))(torch.arange(3))
    ids = vmap(lambda state: fd.sample_step(tiny.model, state).new_ids)(states)
    assert torch.equal(ids[2], fd.sample_step(tiny.model, fd.sample_step(tiny.model, start(tiny, seed=2))).new_ids)


@pytest.mark.parametrize("name", ["gpt2", "t5", "plain"])
def test_params_replace_the_weights_safely_from_several_threads(name):
    tiny, others = build(name), [family(name, seed) for seed in (1, 2, 3)]
    (row,), own = tiny.rows([3]), list(tiny.module.parameters())

    def decode(other):
        model = fd.wrap(tiny.module, params=dict(other.module.named_parameters()))
        return fd.completions(greedy(model, fd.init(model, **tiny.batch([row]), max_new_tokens=8, eos_token_id=[])))[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(decode, others * 3)) == [other.greedy(row, 8) for other in others] * 3
    assert all(now is before for now, before in zip(tiny.module.parameters(), own, strict=True))


@pytest.mark.parametrize(
    ("params", "named"),
    [({"lm_head.wieght": torch.zeros(1)}, "lm_head.weight"), ({"lm_head.weight": torch.zeros(1)}, "48")],
)
def test_params_that_do_not_fit_are_refused(params, named):
    with pytest.raises(fd.DecodeError, match=named):
        fd.wrap(family("gpt2").module, params=params)


@pytest.mark.real
def test_what_cannot_be_vmapped_is_refused_with_the_reason():
    tokenizer = real.tokenizer(real.SMOLLM)
    cases = [
        (counter(), {}, fd.regex("a", tokenizer), "grammar"),
        (counter(), {"stop": fd.stop_strings("a", tokenizer)}, None, "stop_strings"),
        (fd.optimize(family("gpt2").model), {}, None, "optimized"),
        (family("bloom").model, {}, None, "This model cannot run under `vmap`"),
    ]
    for model, options, process, reason in cases:
        state = fd.init(model, [[3]], max_new_tokens=9, **options)
        with pytest.raises(fd.DecodeError, match=reason):
            vmap(lambda seed: six_steps(fd.sample_step, model, fd.reseed(state, seed), process)[0])(torch.arange(2))  # noqa: B023


def test_prompts_are_mapped_by_their_indices():
    tiny = family("llama")
    with pytest.raises(fd.DecodeError, match="select_rows"):
        vmap(lambda ids: fd.init(tiny.model, ids, max_new_tokens=1, seed=0).ids)(torch.tensor([[3], [4]]))
    mapped = vmap(lambda row: six_steps(fd.sample_step, tiny.model, fd.select_rows(start(tiny), row[None]))[0][0])
    assert torch.equal(mapped(torch.arange(2)), six_steps(fd.sample_step, tiny.model, start(tiny))[0])


@pytest.mark.parametrize("read", [fd.completions, lambda state: fd.run(lambda state: state, state)])
def test_loops_and_lists_need_values_and_say_so(read):
    state = fd.init(counter(), [[1]], max_new_tokens=2)
    with pytest.raises(fd.DecodeError, match="`vmap`"):
        vmap(lambda token: read(fd.append(state, token[None])))(torch.arange(2))


def test_over_insertions_and_soft_tokens_with_tracks_markers_and_two_models():
    model = fd.combine(torch.add, family("llama").model, family("gpt2").model)
    process = fd.chain(fd.thinking_budget(1, [5, 6]), fd.after([5, 6], fd.presence_penalty(3.0)))
    first = fd.init(model, [[3, 4], [7]], max_new_tokens=7, seed=0, track={"top": fd.top_logprobs(2)})

    def decode(token):
        state = fd.insert(fd.sample_step(model, first), token.expand(2, 2), mask=[[1, 1], [0, 1]])
        state = fd.append(state, [8, 8], embeds=token.double().sin().expand(2, 16))
        for _ in range(4):
            state = fd.sample_step(model, state, process=process)
        return state.new_ids[:, :8], state.generated_mask[:, :8], state.tracks["top"].logprobs[:, :8]

    assert_is_a_loop(decode, torch.tensor([9, 10]), torch.tensor([9, 10]))
