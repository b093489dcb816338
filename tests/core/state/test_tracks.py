"""Values that a user's functions compute from the logits of each token."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support.families import assert_close, family
from tests.support.loops import LOOPS, greedy
from tests.support.toys import counter


def place(logits, state):
    return state.length


def matrix(logits, state):
    return logits[:, :6].unflatten(1, (2, 3)) > 0


TRACK = {"entropy": fd.entropy, "top/3": fd.top_logprobs(3), "place": place, "matrix": matrix}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("stop", [None, fd.stop_sequences([[9]])])
def test_tracks_are_those_of_the_raw_logits_under_every_search(loop, stop):
    tiny = family("llama")
    rows = tiny.rows([4, 2])
    state = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=[5, 3], seed=0, track=TRACK, stop=stop)
    done = LOOPS[loop](tiny.model, fd.insert(state, [[], [5, 6]]))
    tracks = done.tracks
    for index, tokens in enumerate(fd.completions(done)):
        row, own = rows[index * 2 // done.batch_size], done.generated_mask[index]
        logits = torch.stack([tiny.oracle(row, tokens[:count]) for count in own.nonzero()[:, 0]])
        assert_close(tracks["entropy"][index, own], torch.distributions.Categorical(logits=logits).entropy())
        assert_close(tracks["top/3"].logprobs[index, own], logits.log_softmax(-1).topk(3).values)
        assert torch.equal(tracks["top/3"].ids[index, own], logits.topk(3).indices)
        assert torch.equal(tracks["place"][index, own], len(row.prompt) + own.nonzero()[:, 0])
        assert torch.equal(tracks["matrix"][index, own], matrix(logits, None))
    for values in (tracks["entropy"], *tracks["top/3"], tracks["place"], tracks["matrix"]):
        assert values.shape[:2] == done.new_ids.shape and not values[~done.generated_mask].any()


@pytest.mark.parametrize("loop", LOOPS)
def test_a_track_of_hidden_states_reads_the_token_before_it_under_every_search(loop):
    def probe(logits, state):
        if (record := state.record).hidden_states is None:
            return logits[:, 0]
        return record.hidden_states[-1][range(state.batch_size), record.positions.argmax(1), 0]

    tiny, options = family("llama"), {"max_new_tokens": 5, "eos_token_id": [], "seed": 0, "record": "hidden_states"}
    state = fd.init(tiny.model, [[3, 4, 5, 3, 4], [6, 6]], **options, track={"probe": probe})
    done = LOOPS[loop](tiny.model, fd.forward(tiny.model, state))
    for ids, mask, values in zip(done.ids, done.mask, done.tracks["probe"], strict=True):
        assert_close(values, tiny.module.model(ids[mask][None]).last_hidden_state[0, -6:-1, 0])


def test_a_track_may_return_one_of_torchs_own_named_tuples():
    model = counter()
    done = greedy(model, fd.init(model, [[0]], max_new_tokens=2, track={"best": lambda logits, _: logits.max(-1)}))
    assert (done.tracks["best"].indices.tolist(), done.tracks["best"].values.tolist()) == ([[1, 2]], [[5, 5]])


def test_they_follow_forks_rewinds_joins_and_turns():
    model = counter()
    first = greedy(model, fd.init(model, [[0], [0, 0, 0]], max_new_tokens=[3, 2], track={"at": place}))
    other = greedy(model, fd.init(model, [[0] * 5], max_new_tokens=1, track={"at": lambda _, state: state.length}))
    joined = fd.concat_rows([other, fd.rewind(fd.select_rows(first, [1, 0, 0]), [0, 2, 0])])
    assert joined.tracks["at"].tolist() == [[5, 0, 0], [3, 4, 0], [1, 0, 0], [1, 2, 3]]
    assert greedy(model, fd.next_turn(joined, [[]] * 4, max_new_tokens=1)).tracks["at"].tolist() == [[6], [5], [2], [4]]
    assert fd.extend.with_record(model, joined, "logprobs").tracks["at"].equal(joined.tracks["at"])
    assert "tracks=['at']" in repr(joined) and fd.init(model, [[0]], max_new_tokens=1).tracks == {}


@pytest.mark.parametrize("stop", [None, fd.stop_sequences([[9]])])
def test_only_the_token_that_follows_the_logits_is_tracked(stop):
    model = counter()
    state = fd.init(model, [[0], [0]], max_new_tokens=4, track={"at": place}, record="logprobs", stop=stop)
    assert fd.append(state, [1, 2]).tracks["at"].tolist() == [[0], [0]]
    grown = fd.append(fd.forward(model, state), [[1, 2], [3, 1]], mask=[[1, 1], [0, 1]])
    assert grown.tracks["at"].tolist() == [[1, 0], [1, 0]]
    assert grown.record.raw_logprobs[0, 0] == grown.record.raw_logprobs[1, 0] < 0
    assert fd.forward_each(model, state, [[1, 2], [3, 4]])[-1].tracks["at"].tolist() == [[1, 2], [1, 2]]


def test_a_function_is_called_once_by_init_and_cannot_harm_the_logits():
    model, calls = counter(), []

    def spoil(logits, state):
        calls.append(logits.shape)
        return logits.zero_()[:, 0]

    state = fd.forward(model, fd.init(model, [[0]], max_new_tokens=1, track={"spoil": spoil}))
    assert calls == [(1, 10)]
    assert fd.completions(greedy(model, state)) == fd.completions(greedy(model, state)) == [[1]]


def test_entropy_and_its_gradient_are_finite_with_banned_tokens():
    logits = torch.tensor([[0.0, 0.0, -torch.inf], [1.0, 0.0, -torch.inf]], requires_grad=True)
    entropy = fd.entropy(logits)
    assert_close(entropy[0], torch.tensor(2.0).log())
    assert torch.autograd.grad(entropy.sum(), logits)[0].isfinite().all()


def test_continuous_batching_keeps_each_prompts_tracks():
    model = counter()
    prompts = [fd.init(model, [[0] * n], max_new_tokens=4 - n, track={"at": place}) for n in (1, 2, 3)]
    done = dict(fd.run_continuous(partial(fd.greedy_step, model), prompts, batch_size=2))
    assert [done[index].tracks["at"].tolist() for index in range(3)] == [[[1, 2, 3]], [[2, 3]], [[3]]]


@pytest.mark.parametrize(
    ("track", "cause"),
    [
        (fd.entropy, "map names to functions"),
        ({"a": fd.top_logprobs}, r"must take \(logits, state\), but takes \(k\)"),
        ({"a": 3}, "map names to functions"),
        ({"a": lambda logits, state: logits.sum()}, "'a' must return a tensor with 1 rows"),
        ({"a": lambda logits, state: (logits, logits)}, "named tuple"),
        ({"a": lambda logits, state: state.ids}, "keep its shape"),
        ({"a": fd.top_logprobs(11)}, "vocabulary has 10"),
    ],
)
def test_bad_tracks_are_refused(track, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        greedy(model := counter(), fd.init(model, [[0]], max_new_tokens=2, track=track))


@pytest.mark.parametrize("track", [None, {"b": fd.top_logprobs(2)}, {"a": fd.top_logprobs(3)}, {"a": fd.entropy}])
def test_states_with_other_tracks_cannot_be_joined(track):
    start = partial(fd.init, counter(), [[0]], max_new_tokens=1)
    with pytest.raises(fd.DecodeError, match="`track`"):
        fd.concat_rows([start(track={"a": fd.top_logprobs(2)}), start(track=track)])


def test_a_token_that_has_no_tracks_is_out_of_the_loss_mask():
    state = fd.forward(model := counter(), fd.init(model, [[1]], max_new_tokens=3, track={"entropy": fd.entropy}))
    state = fd.append(state, [[2, 3]])
    assert state.generated_mask.tolist() == (state.tracks["entropy"] > 0).tolist() == [[True, False]]
