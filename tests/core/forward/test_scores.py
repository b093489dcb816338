"""`score` and `prompt_logprobs`."""

import pytest
import torch

import fdecode as fd
from tests.support.families import ALL, EOS, LLAMA, VOCAB, WIDTH, Row, assert_close, build, causal, family
from tests.support.spies import Memory, tokens_run
from tests.support.toys import counter


def expected(tiny, row, new, choice):
    steps = [tiny.oracle(row, [*new, *choice[:at]]).log_softmax(-1)[token] for at, token in enumerate(choice)]
    return float(sum(steps))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.rotates(10)
def test_scores_ignore_budgets_eos_stops_and_finished_rows(name):
    tiny, new = family(name), [[5, EOS], [6], [7, 8]]
    rows, choices = tiny.rows([4, 1, 3]), [[[9, EOS, 9, 4], [9], []], [], [[EOS, 5], [9, 9, 3]]]
    start = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=[4, 1, 3], eos_token_id=EOS)
    start = fd.with_stop(start, fd.stop_sequences([[9]]))
    pending = fd.append(fd.forward(tiny.model, fd.append(fd.forward(tiny.model, start), [5, 6, 7])), [EOS, 0, 8])
    table = [[expected(tiny, *each[:2], choice) for choice in each[2]] for each in zip(rows, new, choices, strict=True)]
    table = torch.tensor([own + [-torch.inf] * (3 - len(own)) for own in table])
    for state in (pending, fd.forward(tiny.model, pending), fd.without_cache(pending)):
        assert_close(fd.score(tiny.model, state, choices), table)
    assert_close(
        fd.score(tiny.model, pending, choices[0])[1, 0], torch.tensor(expected(tiny, rows[1], [6], choices[0][0]))
    )


def test_each_token_runs_once_and_the_last_of_a_choice_never():
    tiny, choices = family("llama"), [[5, 6, 7], [5, 6, 8, 9], [10]]
    state = fd.init(tiny.model, [[3] * 20, [3] * 20, [4]], max_new_tokens=[1, 1, 2])
    with tokens_run(tiny.module) as counts:
        fd.score(tiny.model, state, choices)
        state = fd.forward(tiny.model, state)
        fd.score(tiny.model, state, [[5], [6]])
        fd.score(tiny.model, fd.forward(tiny.model, fd.append(state, [7, 7, 7])), [[5]])
    assert counts == [21, 2 * 3, 21, 1, 1]


def test_long_choices_hold_few_logits_at_a_time():
    tiny = family("gemma3")
    state, choices = fd.init(tiny.model, [[3]], max_new_tokens=0), torch.randint(VOCAB, (40, 30))
    with tokens_run(tiny.module) as counts:
        scores = fd.score(tiny.model, state, [*choices, [5, 6]])
    assert len(counts) > 3 and max(counts) <= 512
    logits = tiny.module(torch.cat([torch.full((40, 1), 3), choices], dim=1)).logits[:, :-1]
    assert_close(scores[0, :40], logits.log_softmax(-1).gather(2, choices[..., None]).sum((1, 2)))


@pytest.mark.slow
def test_many_choices_hold_few_logits_at_a_time():
    model = build("wide", builder=causal("llama", **LLAMA | {"vocab_size": 4096})).model
    state, choices = fd.forward(model, fd.init(model, [[3]], max_new_tokens=1)), torch.randint(4096, (4000, 2))
    with Memory(peaks=True) as memory:
        scores = fd.score(model, state, [*choices.tolist(), *choices[:, :1].tolist()])
    assert memory.peak_bytes < 0.5 * 4000 * 4096 * 8
    assert_close(scores[:, [7, 3999, 4007]], fd.score(model, state, [choices[7], choices[-1], choices[7, :1]]))


def test_given_logits_count_and_a_choice_may_fill_the_last_position():
    model = counter(max_positions=3)
    state = fd.with_logits(fd.init(model, [[0]], max_new_tokens=1), torch.zeros(1, 10))
    assert_close(fd.score(model, state, torch.tensor([[[4]]])), torch.tensor([[0.1]]).log())
    assert fd.score(model, state, [[1, 2, 3]]).isfinite().all() and fd.score(model, state, []).shape == (1, 0)
    assert fd.score(model, fd.select_rows(state, []), [[1]]).shape[0] == 0


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ([1, 2], "lists of token ids"),
        (["yes", "no"], "lists of token ids"),
        ([[[1]]], "each of the 2"),
        ([[[1]], [2]], "each of the 2"),
        ([[10]], "vocabulary"),
        ([[1, 2, 3, 4]], "3 positions"),
    ],
)
def test_bad_choices_are_refused(choices, cause):
    model = counter(max_positions=3)
    with pytest.raises(fd.DecodeError, match=cause):
        fd.score(model, fd.init(model, [[0], [0]], max_new_tokens=1), choices)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.rotates(10)
def test_prompt_logprobs_are_laid_out_as_the_prompts(name):
    tiny = family(name)
    rows = tiny.rows([5, 1, 3])
    state = fd.append(fd.init(tiny.model, **tiny.batch(rows, "right"), max_new_tokens=2), [5, 6, 7])
    ours, first = fd.prompt_logprobs(tiny.model, state), 4 if name in ("llava", "paligemma") else 1
    assert ours.shape == (3, state.ids.shape[1] - 1)
    for values, row in zip(ours, rows, strict=True):
        assert not values[: len(values) - len(row.prompt) + 1].any()
        for at in range(first, len(row.prompt) * (name != "paligemma")):  # whose prompt sees its own future
            logits = tiny.oracle(Row(row.prompt[:at], row.inputs))
            assert_close(values[at - len(row.prompt)], logits.log_softmax(-1)[row.prompt[at]])


def test_prompt_logprobs_run_shared_tokens_once_and_skip_embeddings():
    tiny = family("llama")
    with tokens_run(tiny.module) as counts:
        fd.prompt_logprobs(
            tiny.model, fd.init(tiny.model, [[3] * 20 + [4, 5], [3] * 20 + [6, 7], [8]], max_new_tokens=0)
        )
    assert counts == [22]
    state = fd.init(tiny.model, inputs_embeds=torch.randn(1, 3, WIDTH), max_new_tokens=2)
    scored = fd.prompt_logprobs(tiny.model, fd.next_turn(state, [[5, 6]], max_new_tokens=0))
    assert_close(scored, torch.cat([torch.zeros(1, 3), fd.token_logprobs(tiny.model, fd.append(state, [[5, 6]]))], 1))


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_both_have_the_gradients_of_a_plain_pass(name):
    module, ids = build(name).module, torch.tensor([[3, 4, 5, 6, 7], [3, 4, 5, 6, 8]])
    model, weight = fd.wrap(module, differentiable=True), module.get_input_embeddings().weight
    plain = module(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum()
    scored = fd.score(model, fd.init(model, [[3]], max_new_tokens=0), ids[:, 1:]).sum()
    whole = fd.prompt_logprobs(fd.wrap(module), fd.init(model, ids, max_new_tokens=0)).sum()
    expected, *ours = (torch.autograd.grad(each, weight)[0] for each in (plain, scored, whole))
    for gradient in ours:
        assert_close(gradient, expected)


@pytest.mark.parametrize("name", ["llama", "jamba", "t5", "plain"])
def test_scoring_is_counted_whether_it_is_packed_or_not(name):
    tiny = family(name)
    state = fd.append(fd.init(tiny.model, **tiny.batch(tiny.rows([4])), max_new_tokens=3), [[5, 6, 7]])
    with fd.extend.count_calls() as counts:
        fd.token_logprobs(tiny.model, state)
    assert counts.calls == 1 and counts.tokens in (6, 7)
