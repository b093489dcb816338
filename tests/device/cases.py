"""On a device that is not the CPU. Run them alone: `pytest tests/device/cases.py`."""

import copy
import functools
import pickle
from functools import partial

import pytest
import torch

import fdecode as fd
from bench.gpu import laws, stand_in, waits
from tests.laws.test_checks_pass import PROCESSORS
from tests.support import families
from tests.support.families import ALL, EOS, LLAMA, causal, family
from tests.support.loops import LOOPS, run_together, serves

DEVICE = stand_in.device()
WIDE = LLAMA | {"max_position_embeddings": 512, "num_attention_heads": 4, "num_key_value_heads": 2}


def on(device, name, dtype=torch.float32, builder=None):
    """The family's model on that device, and a start for it."""
    family = families.build(name, builder=builder)
    inputs = family.batch(family.rows([2, 6]))
    inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}
    module, known = family.module.to(dtype).to(device), family.model
    if name.startswith("own_cache"):
        options = {"vocab_size": known.vocab_size, "special_tokens": known.special_tokens}
        model = fd.Model(module, **options, cache_length_axis=known.cache_length_axis)
    else:
        model = fd.wrap(module)
    return (
        module,
        model,
        fd.init(model, **inputs, max_new_tokens=[4, 3], seed=0, eos_token_id=[EOS, 5], record="logprobs"),
    )


on_cpu, on_device = functools.cache(partial(on, "cpu")), functools.cache(partial(on, DEVICE))


def count_waits(run):
    return waits.count_waits(DEVICE, run)


def test_the_stand_in_is_strict_and_counts_waits():
    ones = torch.ones(3).to(DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    with pytest.raises(TypeError, match="float64"):
        ones.double()
    reads = [ones.tolist, ones.nonzero, lambda: bool(ones.any()), lambda: ones[ones > 0], lambda: ones.new_tensor([1])]
    assert [count_waits(read) for read in reads] == [1] * len(reads)
    assert count_waits(lambda: fd.extend.to_device(torch.ones(3), DEVICE) + ones) == 0


@pytest.mark.parametrize("name", [each for each in ALL if each != "plain"])  # it has no GRU
@pytest.mark.rotates(1)
def test_the_laws_of_a_model(name):
    _, model, start = on_device(name)
    fd.testing.check_model(model, start=start)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "t5"])
def test_the_laws_in_bfloat16(name):
    _, model, start = on_device(name, torch.bfloat16)
    fd.testing.check_model(model, start=start)


@pytest.mark.slow
def test_the_laws_of_a_combined_model():
    fd.testing.check_model(fd.combine(torch.add, on_device("llama")[1], on_device("mamba")[1]))


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_the_laws_of_a_loop(loop):
    _, model, start = on_device("llama")
    fd.testing.check_step(LOOPS[loop], model, start=start)


_KINDS = ("own_cache", "mamba", "t5", "llava", "gpt2")


@pytest.mark.parametrize(
    ("loop", "name"), [(loop, name) for loop in LOOPS for name in _KINDS if serves(loop, family(name))]
)
@pytest.mark.rotates(4)
def test_a_loop_gives_what_it_gives_on_the_cpu(loop, name):
    ours, expected = (LOOPS[loop](*each(name)[1:]) for each in (on_device, on_cpu))
    assert fd.completions(ours) == fd.completions(expected)
    assert ours.ids.device == DEVICE and ours.new_ids.shape == expected.new_ids.shape
    torch.testing.assert_close(ours.record.raw_logprobs.cpu(), expected.record.raw_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", PROCESSORS)
def test_a_processor_gives_what_it_gives_on_the_cpu_and_only_a_marker_waits(kind):
    states = [
        fd.forward(model, fd.append(start, [[7, 8], [4, 7]])) for _, model, start in (on_device("gpt2"), on_cpu("gpt2"))
    ]
    ours, expected = (PROCESSORS[kind](state.logits, state) for state in states)
    torch.testing.assert_close(ours.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert count_waits(lambda: PROCESSORS[kind](states[0].logits, states[0])) == 2 * (kind == "markers")


def test_settings_on_the_device_and_scoring_need_no_float64():
    def results(model, start):
        state = fd.with_extras(start, heat=[0.5, 2.0])
        process = fd.chain(fd.temperature("heat"), fd.top_k(torch.tensor([3, 9]).to(model.device)))
        done = fd.run(partial(fd.sample_step, model, process=process), state)
        with torch.no_grad():
            scores = fd.token_logprobs(model, done, temperature=0.7), fd.prompt_logprobs(model, done)
        return [each.cpu() for each in (done.new_ids, *scores, fd.score(model, start, [[3], [4, 5, 6]]))]

    torch.testing.assert_close(results(*on_device("gpt2")[1:]), results(*on_cpu("gpt2")[1:]), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_gradients_are_the_cpus(name):
    def gradient(device):
        module, model, start = on(device, name)
        done = LOOPS["sampled"](model, fd.select_rows(start, [0, 0, 1]))
        weight = module.get_input_embeddings().weight
        with torch.autograd.set_multithreading_enabled(False):  # the stand-in's own thread would outlive Python
            fd.token_logprobs(model, done).sum().backward()
        return next(each for each in module.parameters() if each.shape != weight.shape).grad.cpu()

    torch.testing.assert_close(gradient(DEVICE), gradient("cpu"), atol=1e-3, rtol=1e-3)


def test_the_engine_and_a_state_that_was_saved_or_pickled(tmp_path):
    _, model, start = on_device("gpt2")
    expected = fd.completions(LOOPS["greedy"](*on_cpu("gpt2")[1:]))
    begun = fd.greedy_step(model, start)
    fd.save_state(model, begun, tmp_path / "state")
    rows = [
        fd.select_rows(fd.load_state(model, tmp_path / "state"), [0]),
        fd.select_rows(pickle.loads(pickle.dumps(begun)), [1]),
    ]
    assert [fd.completions(each)[0] for each in run_together(model, rows)[0]] == expected


@pytest.mark.parametrize(("search", "most"), [*zip(waits.SEARCHES, [1, 1, 1, 9], strict=True)])
def test_a_step_waits_no_more_often_than_in_transformers(search, most):
    module = copy.deepcopy(on_cpu("llama")[0]).to(DEVICE)
    ours, theirs = waits.waits_in_a_step(module, torch.tensor([[3, 4, 5], [6, 7, 8]]).to(DEVICE), search)
    assert ours == most <= theirs


def test_steps_on_a_users_own_cache_never_wait():
    _, model, start = on_device("own_cache")
    step = partial(fd.sample_step, model, process=PROCESSORS["truncation"])
    begun = step(start)
    assert count_waits(lambda: step(step(begun))) == 0


def test_it_may_be_torchs_default_device():
    def results(model, start):
        process = fd.chain(fd.temperature(0.7), fd.bad_words_ids([[4, 5]]), fd.logit_bias({6: 2.0}))
        drafted = fd.run(
            partial(fd.assisted_step, model, process=process), fd.assisted_init(start, fd.draft_model(model))
        )
        return [
            fd.completions(each)
            for each in (drafted.state, LOOPS["beams"](model, start), LOOPS["contrastive"](model, start))
        ]

    (_, model, start), expected = on_device("gpt2"), results(*on_cpu("gpt2")[1:])
    with DEVICE:
        assert results(model, start) == expected


def test_masked_tokens_leave_the_columns_that_they_leave_on_the_cpu():
    def widths(_, model, state):
        ahead = fd.forward_each(model, state, [[7, 8], [7, 8]], mask=[[1, 0], [0, 1]])
        return [each.new_ids.shape[1] for each in (*ahead, fd.append(ahead[1], [9, 9], mask=[0, 1]))]

    assert widths(*on_device("gpt2")) == widths(*on_cpu("gpt2")) == [0, 1, 1, 1]


def test_what_comes_from_the_host_is_checked_and_sent_with_no_wait():
    pairs = fd.select_rows(on_device("gpt2")[2], [0, 0, 1, 1])
    fd.extend.to_host(pairs)
    assert count_waits(lambda: (fd.extend.select_among(pairs, [[1], [0]]), fd.extend.to_device([1], str(DEVICE)))) == 0
    for bad, cause in (
        (lambda: fd.extend.select_among(pairs, [[-1], [0]]), "holds -1"),
        (lambda: fd.extend.to_device([1], None), "`device` must"),
        (lambda: fd.extend.to_host(torch.ones(1, dtype=torch.cfloat)), "integers or bools"),
    ):
        with pytest.raises(fd.DecodeError, match=cause):
            bad()


def test_indices_that_the_user_writes_into_are_read_again():
    start, rows = on_device("gpt2")[2], torch.tensor([0]).to(DEVICE)
    assert fd.extend.to_host(rows)[0].tolist() == [0] and fd.select_rows(start, rows).length.tolist() == [2]
    rows += 1
    assert fd.extend.to_host(rows)[0].tolist() == [1] and fd.select_rows(start, rows).length.tolist() == [6]
    with pytest.raises(fd.DecodeError, match="holds 2"):
        fd.select_rows(start, rows + 1)


def test_rows_that_are_no_copies_keep_their_own_prompts_in_a_group():
    start = on_device("gpt2")[2]
    picked = fd.extend.select_among(start, torch.tensor([[1, 0, 1]]).to(DEVICE))
    assert picked.ids.tolist() == fd.select_rows(start, [1, 0, 1]).ids.tolist()


def test_a_state_on_the_host_cannot_be_run():
    _, model, start = on_device("gpt2")
    with pytest.raises(fd.DecodeError, match="to_host"):
        fd.forward(model, *fd.extend.to_host(start))


def test_positions_to_keep_are_on_no_device():
    """In a model that is split over GPUs, the output layer is on another than the inputs."""
    module, model, _ = on(DEVICE, "llama")
    seen = []
    module.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["logits_to_keep"]), with_kwargs=True)
    state = fd.forward(model, fd.init(model, [[3], [4]], max_new_tokens=20, eos_token_id=[]))
    state = fd.append(state, [[7] * 9, [8] * 9], mask=[[1] * 9, [1] + [0] * 8])
    logits = fd.forward(model, state).logits
    assert seen[-1] == [0, 8]
    torch.testing.assert_close(logits.cpu(), fd.forward(model, fd.without_cache(state)).logits.cpu())


@pytest.mark.slow
def test_a_device_without_cuda_reads_the_pool_through_torch_and_says_why_it_is_not_fast():
    module = on(DEVICE, "llama", torch.float16, causal("mistral", **WIDE, sliding_window=100))[0]
    explanation = fd.explain(fd.optimize(fd.wrap(module)))
    assert explanation.attention == "torch" and "graphs are for CUDA" in explanation.reasons[0]
    laws.check_long_forks(module, 300)
