"""All six laws, as `fd.testing` checks them for users: on every family, every loop and every processor."""

import copy

import pytest
import torch

import fdecode as fd
from tests.support import real
from tests.support.families import ALL, CORE, EOS, SUBJECTS, family
from tests.support.loops import LOOPS, serves

CASES = [(name, loop) for name in ALL for loop in LOOPS if serves(loop, family(name))]
PROCESSORS = {
    "truncation": fd.chain(fd.temperature(0.7), fd.top_k(9), fd.top_p(0.9), fd.typical_p(0.9), fd.min_p(0.01)),
    "cutoffs": fd.chain(fd.epsilon_cutoff(1e-3), fd.eta_cutoff(1e-3), fd.top_n_sigma(3.0), fd.xtc(), fd.mirostat()),
    "repetition": fd.chain(fd.repetition_penalty(1.3), fd.encoder_repetition_penalty(1.1), fd.presence_penalty(1.0)),
    "n-grams": fd.chain(
        fd.frequency_penalty(1.0), fd.dry(), fd.no_repeat_ngram_size(2), fd.encoder_no_repeat_ngram_size(2)
    ),
    "lengths": fd.chain(fd.min_new_tokens(2), fd.min_length(4), fd.exponential_decay_length_penalty(1, 1.1)),
    "forced": fd.chain(fd.forced_bos_token_id(4), fd.forced_eos_token_id(1)),
    "bans": fd.chain(fd.suppress_tokens([3], at_start=True), fd.bad_words_ids([[4, 5]]), fd.logit_bias({6: 2.0})),
    "markers": fd.chain(
        fd.before([5, 6], fd.min_new_tokens(9)), fd.thinking_budget(1, [5, 6]), fd.after([5, 6], fd.xtc())
    ),
}


def start(tiny, side):
    inputs = tiny.batch(tiny.rows([2, 6]), side)
    return fd.init(tiny.model, **inputs, max_new_tokens=[4, 3], seed=0, eos_token_id=[EOS, 5], record="logprobs")


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.rotates(2, name=CORE)
def test_a_family(name):
    fd.testing.check_model(family(name).model, start=start(family(name), "right"))


@pytest.mark.parametrize(("name", "loop"), CASES)
@pytest.mark.rotates(4)
def test_a_loop(name, loop):
    side = "left" if len(loop) % 2 else "right"
    fd.testing.check_step(LOOPS[loop], family(name).model, start=start(family(name), side))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.rotates(1)
def test_a_loop_on_the_small_models(loop):
    fd.testing.check_step(LOOPS[loop], seed=1)


def test_a_step_with_a_tool_and_tracks():
    def step(model, state):
        state = fd.sample_step(model, state)
        return fd.insert(state, [[7, 8] * (token % 2) for token in fd.last_tokens(state, 1)[:, 0].tolist()])

    tiny = family("gemma3")
    track = {"entropy": fd.entropy, "top": fd.top_logprobs(2)}
    rows = fd.init(tiny.model, [[3], [4, 5, 6]], max_new_tokens=5, eos_token_id=[], seed=0, track=track)
    fd.testing.check_step(step, tiny.model, start=rows)


@pytest.mark.parametrize("kind", PROCESSORS)
def test_processors(kind):
    fd.testing.check_processor(PROCESSORS[kind])


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "optimized", "quantized", "combined", "t5"])
def test_real_models(kind):
    model = fd.wrap(real.load(real.T5 if kind == "t5" else real.SMOLLM)[0])
    make = {
        "bfloat16": lambda: fd.wrap(copy.deepcopy(real.load(real.SMOLLM)[0]).to(torch.bfloat16)),
        "optimized": lambda: real.optimized(real.SMOLLM),
        "quantized": lambda: fd.quantize(model),
        "combined": lambda: fd.combine(lambda one, other: one - other / 2, real.optimized(real.SMOLLM), model),
    }
    fd.testing.check_model(make.get(kind, lambda: model)())


@pytest.mark.real
@pytest.mark.slow
def test_a_grammar():
    model, tokenizer = real.optimized(real.DISTILGPT2), real.tokenizer(real.DISTILGPT2)
    fd.testing.check_processor(fd.regex(r"(yes|no)+ \d", tokenizer), model)
