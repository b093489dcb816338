"""Which random key a search's candidates and winners have."""

from functools import partial

import torch

import fdecode as fd
from tests.support.families import family
from tests.support.toys import flat


def test_contrastive_candidates_draw_apart_and_the_winner_keeps_its_rows_key():
    model, draws = family("gpt2").model, []

    def stop(state):
        draws.append(fd.noise(state, 1)[:, 0].tolist())
        return torch.zeros_like(state.finished)

    start = fd.init(model, [[3, 4]], max_new_tokens=3, seed=0, eos_token_id=[], stop=stop)
    done = fd.run(partial(fd.contrastive_step, model), fd.contrastive_init(start, top_k=4)).state
    assert [len(set(each)) for each in draws] == [4, 4, 4]
    assert torch.equal(fd.noise(done, 2), fd.noise(fd.append(start, done.new_ids), 2))


def test_a_scorer_sees_other_noise_for_each_extension_of_a_beam():
    model, distinct = flat(), []

    def score(candidates, logprobs):
        distinct.append(len(fd.noise(candidates, 1).unique()) == candidates.batch_size > 2)
        return logprobs

    beams = fd.beam_init(fd.init(model, [[0]], max_new_tokens=3, seed=0), num_beams=2)
    fd.run(partial(fd.beam_step, model, score=score), beams)
    assert distinct == [True] * 3
