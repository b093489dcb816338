"""`after`, `before` and `thinking_budget`, and what an insertion hides from them, from grammars and from stops."""

import re
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import real
from tests.support.families import family
from tests.support.toys import counter, flat

MARKER = [5, 6]


def rows(*completions, prompt=MARKER, **options):
    """Each completion is a list of tokens, in which a nested list is an insertion."""
    states = []
    for completion in completions:
        state = fd.init(flat(10), [prompt], **{"max_new_tokens": 9, "seed": 0} | options)
        for each in completion:
            state = fd.insert(state, [each]) if isinstance(each, list) else fd.append(state, [each])
        states.append(state)
    return fd.concat_rows(states)


def test_a_marker_counts_in_the_completion_since_the_last_insertion():
    state = rows([], [5], [1, 5, 6], [5, 6, 2, 5, 6, 3], [5, 6, [1]], [[5], 6], [[5, 6]], [5, 6, [1], 5, 6, 4])
    seen, has = [], [False, False, True, True, False, False, False, True]

    def raise_all(logits, state):
        seen.append(state)
        return logits.add_(1)

    logits = torch.zeros(8, 10)
    assert fd.after(MARKER, raise_all)(logits, state)[:, 0].tolist() == has
    assert fd.before(MARKER, raise_all)(logits, state)[:, 0].tolist() == [not each for each in has]
    assert [new for new, own in zip(fd.completions(seen[0]), has, strict=True) if own] == [[], [2, 5, 6, 3], [4]]
    assert torch.equal(fd.last_tokens(seen[0], 12), fd.last_tokens(state, 12)) and not logits.any()
    assert torch.equal(*(each.max_new_tokens - each.new_length for each in (seen[0], state)))
    assert fd.completions(seen[1]) == fd.completions(state)


def test_noise_after_a_marker_does_not_repeat_earlier_noise():
    draws = []

    def draw(logits, state):
        draws.append(float(fd.noise(state, 1)))
        return logits

    process = fd.chain(fd.before([2], draw), fd.after([2], draw))
    fd.run(partial(fd.greedy_step, counter(), process=process), fd.init(counter(), [[0]], max_new_tokens=4, seed=0))
    assert len(set(draws)) == 4


def test_a_model_can_run_the_state_that_a_processor_is_given():
    tiny = family("paligemma")
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([2, 4])), max_new_tokens=5, record="logprobs")
    state = fd.append(fd.forward(tiny.model, state), [[5, 6, 7], [8, 9, 9]])
    later = fd.extend.completion_from(state, [1, 3])
    expected = fd.forward(tiny.model, state).logits
    for each in (later, fd.without_cache(later)):
        torch.testing.assert_close(fd.forward(tiny.model, each).logits, expected, atol=1e-4, rtol=0)
    with pytest.raises(fd.DecodeError, match="`start` is past the 3"):
        fd.extend.completion_from(state, 4)


@pytest.mark.parametrize(
    ("completion", "forced"),
    [
        ([1, 2], None),
        ([1, 2, 3], 7),
        ([1, 2, 7], 7),
        ([1, 7, 7], 8),
        ([7, 7, 7, 7], 8),
        ([1, 2, 3, 7, 7, 8], None),
        ([7, 7, 8, 1, 2], None),
        ([1, 2, 3, [4], 1, 2], None),
        ([7, 7, 8, [7], 1, 2, 3], 7),
    ],
)
def test_the_end_is_forced_from_where_the_row_stands(completion, forced):
    logits = fd.thinking_budget(3, [7, 7, 8])(torch.zeros(2, 10), rows(completion, []))
    assert logits[0].isfinite().nonzero().flatten().tolist() == ([*range(10)] if forced is None else [forced])
    assert logits[1].isfinite().all()


def test_a_budget_of_zero_begins_the_end_afresh_after_a_prompt_or_an_insertion():
    state = rows([], [[7]], prompt=[7])
    assert fd.thinking_budget(0, [7, 8])(torch.zeros(2, 10), state).argmax(1).tolist() == [7, 7]


@pytest.mark.parametrize("search", ["sample_step", "beams", "sampled beams", "groups", "contrastive", "drafts"])
def test_budgets_by_row_and_a_rule_behind_the_end_hold_under_every_search(search):
    model = family("llama").model
    process = fd.chain(fd.thinking_budget("think", MARKER), fd.after(MARKER, fd.logit_bias({9: 99.0})))
    state = fd.with_extras(fd.init(model, [[3, 4], [7]], max_new_tokens=6, eos_token_id=[], seed=0), think=[1, 3])
    begin, step = {
        "sample_step": (lambda state: state, fd.sample_step),
        "beams": (partial(fd.beam_init, num_beams=3), fd.beam_step),
        "sampled beams": (partial(fd.beam_sample_init, num_beams=3), fd.beam_step),
        "groups": (partial(fd.group_beam_init, num_beams=2, num_beam_groups=2, diversity_penalty=1.0), fd.beam_step),
        "contrastive": (partial(fd.contrastive_init, penalty_alpha=0.1), fd.contrastive_step),
        "drafts": (partial(fd.assisted_init, drafter=fd.draft_model(family("gpt2").model)), fd.assisted_step),
    }[search]
    done = fd.run(partial(step, model, process=process), begin(state)).state
    for tokens, most in zip(fd.completions(done), (1, 3), strict=True):
        assert tokens.index(5) <= most and tokens[tokens.index(5) :] == [5, 6, 9, 9, 9, 9][: 6 - tokens.index(5)]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: fd.after("</think>", fd.top_k(1)), "tokenizer.encode"),
        (lambda: fd.before([], fd.top_k(1)), "one or more"),
        (lambda: fd.after([[1], [2]], fd.top_k(1)), "one sequence"),
        (lambda: fd.after([1], [fd.top_k(1)]), "fd.chain"),
        (lambda: fd.thinking_budget(-1, [1]), "thinking_budget"),
        (lambda: fd.thinking_budget(5, [10])(torch.zeros(1, 10), rows([])), "vocabulary"),
        (lambda: fd.after([10], fd.top_k(1))(torch.zeros(1, 10), rows([])), "vocabulary"),
    ],
)
def test_bad_arguments_are_refused(build, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        build()


@pytest.mark.real
@pytest.mark.slow
def test_a_grammar_begins_after_the_thinking_and_again_after_an_insertion():
    model, tokenizer = real.optimized(real.DISTILGPT2), real.tokenizer(real.DISTILGPT2)
    end, digits = tokenizer.encode("</think>"), fd.regex(r"\d{3}", tokenizer)
    step = partial(fd.sample_step, model, process=fd.chain(fd.thinking_budget([2, 4], end), fd.after(end, digits)))
    state = fd.run(step, fd.init(model, tokenizer(["I think", "So"]).input_ids, max_new_tokens=30, seed=0))
    assert all(re.fullmatch(r"(?s).+</think>\d{3}", text) for text in fd.texts(state, tokenizer))
    again = fd.run(partial(fd.sample_step, model, process=digits), fd.insert(state, [tokenizer.encode(" or "), []]))
    assert re.fullmatch(r"(?s).+</think>\d{3} or \d{3}", fd.texts(again, tokenizer)[0])
