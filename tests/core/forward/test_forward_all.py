"""`forward_all`, and `forward` in chunks."""

import pytest
import torch

import fdecode as fd
from tests.support.families import ALL, LLAMA, WIDTH, Row, assert_close, build, causal, family
from tests.support.spies import Memory, calls_to, hooked_on, token_counts, tokens_run

CACHED_TEXT = ["llama", "gemma3", "gpt2", "bloom", "jamba", "mamba"]


def start(tiny, rows, **options):
    return fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=5, **options)


def assert_logits(tiny, state, rows):
    assert_close(state.logits, torch.stack([tiny.oracle(row) for row in rows]))


def test_states_that_could_not_be_joined_run_in_one_call():
    tiny = family("llama")
    rows = tiny.rows([5, 9, 2, 7])
    embeds = tiny.module.get_input_embeddings()(torch.tensor([rows[3].prompt])).detach()
    states = [
        start(tiny, rows[:2], stop=fd.stop_sequences([[4]]), record="logprobs"),
        fd.with_extras(start(tiny, rows[1:3], eos_token_id=[7], record="hidden_states"), reward=[1, 2]),
        done := fd.forward(tiny.model, start(tiny, rows[:1])),
    ]
    with tokens_run(tiny.module) as counts:
        results = fd.forward_all(tiny.model, iter(states))
    assert counts == [5 + 9 + 2]
    assert_logits(tiny, results[0], rows[:2])
    assert_logits(tiny, results[1], rows[1:3])
    assert results[2] is done and results[0].record.hidden_states is None
    assert results[1].record.hidden_states[0].shape == (2, 9, WIDTH)
    mixed = fd.forward_all(tiny.model, [states[0], fd.init(tiny.model, inputs_embeds=embeds, max_new_tokens=1)])
    assert_logits(tiny, mixed[1], rows[3:])
    assert fd.forward_all(tiny.model, []) == []


@pytest.mark.parametrize("name", CACHED_TEXT)
def test_max_tokens_serves_the_nearest_first_and_loses_nothing(name):
    tiny = family(name)
    rows = tiny.rows([30, 3, 12])
    states, done = [start(tiny, [row]) for row in rows], []
    while any(state.logits is None for state in states):
        with tokens_run(tiny.module) as counts:
            states = fd.forward_all(tiny.model, states, max_tokens=10)
        done.append((sum(counts), [state.logits is not None for state in states]))
    assert [count for count, _ in done] == [10, 10, 10, 10, 5]
    assert [flags for _, flags in done[:2]] == [[False, True, False], [False, True, True]]
    for state, row in zip(states, rows, strict=True):
        assert_logits(tiny, state, [row])


@pytest.mark.parametrize("name", [name for name in ALL if name != "plain"])
def test_no_call_of_a_watched_model_passes_the_chunk(name):
    tiny = family(name)
    rows = tiny.rows([11, 3, 2])
    state = start(tiny, rows)
    with hooked_on(tiny.module), calls_to(tiny.module) as calls:
        state = fd.forward(tiny.model, state, chunk=5)
    assert_logits(tiny, state, rows)
    blocks = [len(row.prompt) for row in rows] if name == "paligemma" else []  # its whole prompt is two-way
    assert all(count <= 5 or count in blocks for count in token_counts(calls))


def test_a_packed_chunk_counts_the_tokens_of_all_rows():
    tiny = family("gemma3")
    rows = tiny.rows([11, 3, 9])
    with tokens_run(tiny.module) as counts:
        state = fd.forward(tiny.model, start(tiny, rows), chunk=10)
    assert_logits(tiny, state, rows)
    assert counts == [10, 10, 3]


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_long_prompt_is_chunked_unless_someone_could_see_it(name):
    tiny = family(name)
    rows = tiny.rows([1100])
    with tokens_run(tiny.module) as counts:
        state = fd.forward(tiny.model, start(tiny, rows))
        fd.forward(tiny.model, start(tiny, rows, record="hidden_states"))
        with hooked_on(tiny.module):
            fd.forward(tiny.model, start(tiny, rows))
    assert counts == [512, 512, 76, 1100, 1100]
    assert_logits(tiny, state, rows)


def test_a_prompt_that_makes_a_rope_rescale_is_not_chunked():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    tiny = build("dynamic", builder=causal("llama", **LLAMA, rope_parameters=rope))
    rows = tiny.rows([600])
    assert_logits(tiny, fd.forward(tiny.model, start(tiny, rows)), rows)


@pytest.mark.parametrize("name", ["llama", "bloom", "lfm2"])
def test_one_long_prompt_among_short_ones_is_no_dearer_than_one_by_one(name):
    tiny, costs = family(name), []
    rows = tiny.rows([2200, *[5] * 7])
    for batches in ([rows], [[row] for row in rows]):
        with tokens_run(tiny.module) as counts, Memory(peaks=True) as memory:
            for state in (start(tiny, batch) for batch in batches):
                for _ in range(3):
                    state = fd.greedy_step(tiny.model, state)
        costs.append((sum(counts), memory.peak_bytes, memory.attention_reads))
    assert all(together <= 1.2 * apart for together, apart in zip(*costs, strict=True)), costs


def test_watched_states_get_one_call_each():
    tiny = family("llama")
    rows = tiny.rows([5, 2, 3])
    with hooked_on(tiny.module), calls_to(tiny.module) as calls:
        fd.forward_all(tiny.model, [start(tiny, rows[:2]), start(tiny, rows[2:])])
    assert [call["input_ids"].shape for call in calls] == [(2, 5), (1, 3)]


@pytest.mark.parametrize(
    ("name", "call", "cause"),
    [
        ("llama", lambda model, state: fd.forward(model, state, chunk=0), "`chunk` must be"),
        ("llama", lambda model, state: fd.forward_all(model, [state], max_tokens=1.5), "`max_tokens` must be"),
        ("llama", lambda model, state: fd.forward_all(model, [state], max_tokens=1), "has 2 rows"),
        ("llama", fd.forward_all, "list of states"),
        (
            "bart",
            lambda model, state: fd.forward_all(model, fd.forward_all(model, [state], max_tokens=4), max_tokens=4),
            "unequal",
        ),
        ("plain", lambda model, state: fd.forward(model, state, chunk=4), "keeps no cache"),
        ("plain", lambda model, state: fd.forward_all(model, [state], max_tokens=4), "keeps no cache"),
    ],
)
def test_limits_that_cannot_be_kept_are_refused(name, call, cause):
    tiny = family(name)
    with pytest.raises(fd.DecodeError, match=cause):
        call(tiny.model, start(tiny, tiny.rows([9, 2])))


def test_states_that_wait_take_the_prefix_that_another_runs():
    tiny = family("llama")
    rows = [Row([*tiny.rows([20])[0].prompt, last]) for last in (3, 4, 5, 6)]
    states = [start(tiny, [row]) for row in rows]
    with tokens_run(tiny.module) as counts:
        for _ in range(3):
            states = fd.forward_all(tiny.model, states, max_tokens=8)
    assert counts == [8, 8, 8]
    assert_logits(tiny, fd.concat_rows(states), rows)
