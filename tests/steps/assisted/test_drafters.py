"""Trees, suffixes, forced tokens, and a length for each row."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fdecode as fd
from tests.support import tokenizers
from tests.support.drafters import branching
from tests.support.families import CORE, SUBJECTS, assert_close, family
from tests.support.loops import greedy
from tests.support.toys import counter, oracle_drafter

COUNTER = counter()


def steps(model, state, drafter, process=None, do_sample=False, **schedule):
    step = partial(fd.assisted_step, model, process=process, do_sample=do_sample)
    return list(fd.iterate(step, fd.assisted_init(state, drafter, **schedule)))


def guesses(drafter, rows, count=6):
    state = fd.init(COUNTER, rows, max_new_tokens=9)
    return drafter(fd.DraftRequest(COUNTER, state, count, lambda *_: None), None)[0].tolist()


def test_a_tree_runs_each_token_once_and_keeps_its_longest_right_branch():
    tiny = family("llama")
    state = fd.greedy_step(tiny.model, fd.init(tiny.model, [[3, 4], [5]], max_new_tokens=9, eos_token_id=[]))
    (_, a, b, c, *_), _ = plain = fd.completions(greedy(tiny.model, state))
    x = next(token for token in range(3, 9) if token not in (a, b, c))
    tree = [[[a, x, x], [x, b, c], [a, b, -1], [a, b, x], [a, b, x]], [[-1, a, a]] * 5]
    with fd.extend.count_calls() as counts:
        done = fd.assisted_step(tiny.model, fd.assisted_init(state, lambda *_: (tree, None)))
    assert (done.drafted.tolist(), done.accepted.tolist(), counts.calls, counts.tokens) == ([8, 0], [2, 0], 1, 10)
    assert fd.completions(done.state) == [plain[0][:4], plain[1][:2]]
    assert fd.extend.cached_length(done.state).tolist() == (done.state.length - 1).tolist()


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.rotates(1, name=CORE[:3])
@pytest.mark.parametrize("is_marked", [True, False])
def test_trees_are_invisible(name, is_marked):
    tiny, process = family(name), fd.repetition_penalty(1.3)
    process = process if is_marked else lambda *given, own=process: own(*given)
    options = {"max_new_tokens": [9, 9, 6], "eos_token_id": [], "seed": 0, "record": "logprobs"}
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([2, 6, 4])), **options)
    plain = fd.run(partial(fd.sample_step, tiny.model, process=process), state)
    done = steps(tiny.model, state, branching(plain, [[], [1, 6], [4]]), process, True, adaptive=False)[-1]
    assert fd.completions(done.state) == fd.completions(plain) and done.state.key.equal(plain.key)
    assert_close(done.state.record.processed_logprobs, plain.record.processed_logprobs)
    assert done.accepted[0] == 6 if is_marked else done.accepted.all()


@given(tree=st.lists(st.lists(st.integers(-1, 4), min_size=3, max_size=3), max_size=5))
def test_any_tree_gives_its_longest_right_branch(tree):
    start = fd.assisted_init(
        fd.init(COUNTER, [[0]], max_new_tokens=9), lambda *_: (torch.tensor(tree).long().view(1, len(tree), 3), None)
    )
    right = max((n for branch in tree for n in range(4) if branch[:n] == [1, 2, 3][:n]), default=0)
    assert fd.completions(fd.assisted_step(COUNTER, start).state) == [list(range(1, right + 2))]


def test_a_row_whose_guesses_are_poor_costs_the_others_nothing():
    state = fd.init(COUNTER, [[0], [0], [0]], max_new_tokens=100)
    rounds = steps(COUNTER, state, oracle_drafter(greedy(COUNTER, state), [[], range(100), range(100)]))
    assert sum(not each.finished[0] for each in rounds) < 12 and rounds[-1].drafted[1:].max() < 14


@pytest.mark.parametrize("width", [1, 0])
def test_a_costly_drafter_that_never_hits_or_never_guesses_is_soon_left_alone(width):
    def drafter(request, memo):
        return fd.last_tokens(request.state, width), (memo or 0) + 1

    drafter.cost = torch.tensor(0.4)
    assert steps(COUNTER, fd.init(COUNTER, [[0], [5]], max_new_tokens=100), drafter)[-1].memo == 3


def test_a_drafted_eos_leaves_the_experts_and_the_cache_of_plain_decoding():
    model = family("mixtral").model
    eos = fd.completions(greedy(model, fd.init(model, [[3, 4]], max_new_tokens=3, eos_token_id=[])))[0][-1]
    plain = greedy(model, state := fd.init(model, [[3, 4]], max_new_tokens=9, eos_token_id=eos, record="experts"))
    (done,) = steps(model, state, oracle_drafter(plain, [[]]))
    assert done.state.record.experts.equal(plain.record.experts)
    assert fd.extend.cached_length(done.state) == fd.extend.cached_length(plain)


def test_suffixes_are_found_in_the_row_in_its_batch_and_in_other_states():
    earlier = fd.append(fd.init(COUNTER, [[7, 1, 2], [8, 8, 1, 2]], max_new_tokens=2), [[3, 4], [5, 6]])
    rows = [[0, 7, 1, 2], [8, 8, 1, 2], [4, 0, 9, 9, 4, 0], [6, 9, 9], [3, 5]]
    found = guesses(fd.suffix_lookup(earlier), rows, count=3)
    assert found == [[3, 4, -1], [5, 6, -1], [9, 9, 4], [4, 0, -1], [-1, -1, -1]]
    assert guesses(fd.suffix_lookup(), [[1]]) == [[-1] * 6]


def test_most_of_the_longest_matches_are_followed_and_a_short_one_earns_a_short_draft():
    prefix = [each % 7 for each in range(200)]
    ends = [[1, 1, 1], [2, 3, 4], [2, 3, 5], [2, 3, 4], [1, 2, 2]]
    earlier = fd.init(COUNTER, [*([8, *prefix, *end] for end in ends), *[[9, *prefix, 9]] * 9], max_new_tokens=0)
    assert guesses(fd.suffix_lookup(earlier), [[8, *prefix]], count=4) == [[2, 3, 4, -1]]
    assert guesses(fd.suffix_lookup(earlier), [[8, 2, 3]]) == [[4, 5, 6, -1, -1, -1]]


def test_a_run_that_is_repeated_takes_a_few_calls():
    tiny = family("llama")
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([3, 6])), max_new_tokens=40, eos_token_id=[])
    plain = greedy(tiny.model, state)
    rounds = steps(tiny.model, state, fd.suffix_lookup(plain))
    assert fd.completions(rounds[-1].state) == fd.completions(plain) and len(rounds) <= 6


SCHEMA = {"type": "object", "properties": {"is_red": {"type": "boolean"}, "colour": {"enum": ["a", "b"]}}}
SCHEMA |= {"required": ["is_red", "colour"], "additionalProperties": False}


@pytest.mark.parametrize("wrapped", [lambda grammar: grammar, lambda grammar: fd.rowwise(partial(grammar.__call__))])
@pytest.mark.parametrize("inner", [None, lambda request, memo: ([[0]] * 2, None)])
def test_a_schemas_keys_are_drafted_even_while_a_useless_drafter_pauses(wrapped, inner):
    tokenizer = tokenizers.tokenizer_of("byte level")
    model = counter(len(tokenizer))
    process = fd.chain(wrapped(fd.json_schema(SCHEMA, tokenizer)), fd.temperature(3.0), fd.top_p(0.9))
    state = fd.init(model, [[5], [6]], max_new_tokens=60, eos_token_id=tokenizer.eos_token_id, seed=0)
    plain = fd.run(partial(fd.sample_step, model, process=process), state)
    rounds = steps(model, state, fd.forced_tokens(inner), process, True)
    assert fd.completions(rounds[-1].state) == fd.completions(plain) and len(rounds) <= 4 < plain.new_length.min() / 5
    assert inner or rounds[-1].accepted.equal(rounds[-1].drafted)


def test_forced_tokens_are_no_credit_to_the_drafter():
    def wrong(request, memo):
        return [[0]], (memo or 0) + 1

    wrong.cost = 0.4
    process = fd.rowwise(fd.prefix_allowed_tokens_fn(lambda row, ids: [7] if len(ids) % 5 else [1, 8]))
    rounds = steps(COUNTER, fd.init(COUNTER, [[0]], max_new_tokens=100), fd.forced_tokens(wrong), process)
    assert (len(rounds), rounds[-1].memo) == (20, 2)


def test_a_drafter_goes_on_after_the_forced_tokens_and_a_head_only_if_it_has_guessed_them():
    process = fd.prefix_allowed_tokens_fn(lambda row, ids: [7] if len(ids) in (2, 3) else list(range(9)))
    state = fd.append(fd.init(COUNTER, [[0]], max_new_tokens=9), [1])
    (first, *_) = steps(COUNTER, state, fd.forced_tokens(fd.draft_model(COUNTER)), fd.rowwise(process), draft_tokens=1)
    assert fd.completions(first.state) == [[1, 7, 7, 8, 0]]

    model = family("llama").model
    state = fd.init(model, [[3], [4]], max_new_tokens=9, eos_token_id=[])
    plain = fd.run(partial(fd.greedy_step, model, process=process), state)
    head = oracle_drafter(plain, [[], [2]])
    head.layers = [-1]
    assert steps(model, state, fd.forced_tokens(head), process)[1].accepted.tolist() == [3, 2]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda state: fd.suffix_lookup([state]), "separate arguments"),
        (lambda state: fd.suffix_lookup(fd.assisted_init(state, fd.prompt_lookup())), "Pass its `.state`"),
        (lambda state: fd.forced_tokens(fd.top_k(2)), "cannot be a processor"),
        (lambda state: fd.assisted_init(state, fd.suffix_lookup), "`fd.suffix_lookup` itself"),
        (lambda state: fd.generate(COUNTER, [[0]], assistant_model="head"), "`assistant_model` must be a module"),
        (
            lambda state: fd.assisted_step(
                COUNTER, replace(fd.assisted_init(state, fd.prompt_lookup()), state=fd.select_rows(state, [0, 0]))
            ),
            "other rows",
        ),
        (lambda state: fd.forced_tokens("lookup"), "cannot be a str"),
        (lambda state: steps(COUNTER, state, lambda *_: ([[[[1]]]], None)), r"\[1, branches, n\]"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        call(fd.init(COUNTER, [[0]], max_new_tokens=3))
