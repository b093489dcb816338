"""`concat_rows`. The walk of law 2 joins states of every family, too."""

import pytest
import torch

import fdecode as fd
from tests.support.families import ALL, Row, build, family
from tests.support.loops import greedy, sampled
from tests.support.spies import calls_to, token_counts
from tests.support.toys import counter


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("plain", "own_cache_no_axis", "bart")])
def test_joined_rows_keep_their_caches_and_keys(name):
    tiny = family(name)
    starts = [
        fd.init(tiny.model, **tiny.batch([row]), max_new_tokens=5, seed=1, eos_token_id=[]) for row in tiny.rows([9, 2])
    ]
    parts = [fd.sample_step(tiny.model, starts[0]), fd.forward(tiny.model, starts[1])]
    parts[0] = fd.forward(tiny.model, parts[0])
    with calls_to(tiny.module) as calls:
        joined = sampled(tiny.model, fd.concat_rows(parts))
    assert len(calls) == 4 and max(token_counts(calls)) == 2
    assert fd.completions(joined) == [fd.completions(sampled(tiny.model, part))[0] for part in parts]


def test_rows_with_and_without_embeddings_or_images_share_a_batch():
    tiny = family("llava")
    (seen,), text = tiny.rows([2]), Row([3, 4, 5])
    embeds = tiny.module.get_input_embeddings()(torch.tensor([text.prompt]))
    inputs = [{"input_ids": text.prompt}, tiny.batch([seen]), {"inputs_embeds": embeds}]
    states = [fd.init(tiny.model, **each, max_new_tokens=3) for each in inputs]
    alone = [fd.completions(greedy(tiny.model, state))[0] for state in states]
    assert fd.completions(greedy(tiny.model, fd.concat_rows(states))) == alone


@pytest.mark.parametrize(
    ("options", "named"), [({"eos_token_id": 1}, "eos"), ({"record": "logprobs"}, "record"), ({"stop": bool}, "stop")]
)
def test_states_that_differ_are_refused(options, named):
    with pytest.raises(fd.DecodeError, match=named):
        fd.concat_rows([fd.init(counter(), [1], max_new_tokens=1, **each) for each in ({}, options)])


def test_caches_of_different_weights_are_refused():
    models = [build("gpt2", seed).model for seed in (0, 1)]
    with pytest.raises(fd.DecodeError, match="different weights"):
        fd.concat_rows([fd.forward(model, fd.init(model, [3], max_new_tokens=1)) for model in models])
