"""Images, videos and sounds follow their rows, however a family lays them out."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.census import tiny
from tests.support import families
from tests.support.families import IMAGE, assert_close
from tests.support.media import MEDIA, VIDEO, Row
from tests.support.spies import calls_to, token_counts

WORDS_ONLY = fd.suppress_tokens([IMAGE, VIDEO])
# The sizes of each row's items. In the second, as many items as rows must not pass for one each.
BATCHES = {"ragged": [(1, 2), (3,), ()], "as many as rows": [(), (3, 1, 2), ()], "alike": [(1,), (1,), (1,)]}


def begin(family, rows, **options):
    state = fd.init(
        family.model, **family.batch(rows), **{"max_new_tokens": 9, "eos_token_id": [], "seed": 0} | options
    )
    return fd.with_extras(state, row=range(len(rows)))


def check(family, rows, state):
    state = fd.forward(family.model, state)
    for row, new, logits in zip(state.extras["row"].tolist(), fd.completions(state), state.logits, strict=True):
        assert_close(logits, family.oracle(rows[row], new))
    return state


def step(family, state):
    return fd.sample_step(family.model, state, process=fd.chain(WORDS_ONLY, fd.temperature(3.0)))


def assert_follows(family, rows):
    start = begin(family, rows)
    for picks in ([2, 0, 0], [1], [2], [1, 0]):
        check(family, rows, step(family, fd.select_rows(start, picks)))
    stepped = check(family, rows, step(family, step(family, check(family, rows, start))))
    forks = check(family, rows, step(family, fd.select_rows(stepped, [1, 2, 1, 0])))
    rewound = check(family, rows, fd.rewind(forks, [3, 1, 0, 2]))
    for other in (fd.select_rows(stepped, [2, 0]), fd.select_rows(start, [1, 2])):
        check(family, rows, step(family, fd.concat_rows([other, rewound])))
    check(family, rows, fd.without_cache(fd.with_logits(forks, None)))
    for each in fd.forward_each(family.model, fd.select_rows(start, [1, 0, 2]), [[5, 6]] * 3):
        check(family, rows, each)


@pytest.mark.parametrize("sizes", BATCHES)
@pytest.mark.parametrize("name", MEDIA)
@pytest.mark.rotates(len(MEDIA) // 2)
def test_media_follow_their_rows_through_forks_rewinds_joins_and_drafts(name, sizes):
    family = MEDIA[name]
    assert_follows(family, family.rows(*BATCHES[sizes]))


@pytest.mark.parametrize("name", MEDIA)
def test_beams_and_scores_are_those_of_each_row_alone(name):
    family = MEDIA[name]
    rows = family.rows(*BATCHES["ragged"])
    beams = fd.beam_init(begin(family, rows, max_new_tokens=3), num_beams=3, num_return_sequences=2, length_penalty=0)
    done = fd.run(partial(fd.beam_step, family.model, process=WORDS_ONLY), beams)
    expected = [
        [family.oracle(rows[index // 2], new[:at]).log_softmax(-1)[token] for at, token in enumerate(new)]
        for index, new in enumerate(fd.completions(done.state))
    ]
    assert_close(done.scores, torch.tensor(expected).sum(1))
    assert_close(fd.token_logprobs(family.model, done.state), torch.tensor(expected))


@pytest.mark.parametrize("name", MEDIA)
def test_states_that_were_made_apart_can_be_joined_and_saved(name, tmp_path):
    family = MEDIA[name]
    rows = [family.row(*own) for own in BATCHES["ragged"]]
    states = [fd.with_extras(begin(family, [row]), row=[index]) for index, row in enumerate(rows)]
    check(family, rows, fd.concat_rows(states[::-1]))
    joined = check(family, rows, step(family, fd.concat_rows([step(family, state) for state in states])))
    fd.save_state(family.model, fd.select_rows(joined, [2, 0, 1, 0]), tmp_path / "state")
    check(family, rows, fd.select_rows(fd.load_state(family.model, tmp_path / "state"), [3, 2, 0]))


@pytest.mark.parametrize("name", MEDIA)
def test_a_cache_is_lent_only_with_the_same_media(name):
    family = MEDIA[name]
    row, other = family.row(1, 2), family.row(1, 2)
    rows = [row, Row(row.prompt, other.inputs)]
    assert (family.oracle(rows[0]) - family.oracle(rows[1])).abs().max() > 0.01
    donor = fd.forward(family.model, begin(family, [family.row(2, 1), row]))
    state = fd.append(begin(family, rows), [[5, 6]] * 2)
    check(family, rows, fd.with_cache(state, donor))
    check(family, rows, fd.with_cache(fd.select_rows(state, [1]), donor))
    with calls_to(family.module) as calls:
        check(family, rows, fd.with_cache(fd.select_rows(state, [0]), donor))
    assert token_counts(calls)[0] == 2


def test_rows_whose_media_cannot_be_told_apart_stay_together(tmp_path):
    """Three sounds of unlike lengths, and one run of placeholders in each of two rows."""
    family = MEDIA["qwen2_audio"]
    rows = [family.row(1, 2), family.row(3), family.row()]
    rows[0] = Row([token for token in rows[0].prompt if token == IMAGE] + [5], rows[0].inputs)
    assert_follows(family, rows)
    state = begin(family, rows)
    with calls_to(family.module) as calls:
        fd.forward(family.model, fd.select_rows(state, [1]))
    assert len(calls[0]["input_features"]) == 3
    fd.save_state(family.model, state, tmp_path / "whole")
    check(family, rows, fd.select_rows(fd.load_state(family.model, tmp_path / "whole"), [1, 2]))
    with pytest.raises(fd.DecodeError, match="media"):
        fd.save_state(family.model, fd.select_rows(state, [1]), tmp_path / "part")


def test_plain_text_joins_rows_with_a_multimodal_rope():
    family = MEDIA["qwen2_vl"]
    rows = [family.row(3, 2), family.row(words=4)]
    text = fd.init(family.model, [rows[1].prompt], max_new_tokens=9, eos_token_id=[], seed=0)
    states = [fd.with_extras(text, row=[1]), begin(family, rows[:1])]
    check(family, rows, fd.concat_rows(states))
    check(family, rows, step(family, fd.concat_rows([step(family, state) for state in states])))


def test_sizes_that_say_nothing_of_the_placeholders_mislead_nobody():
    """The rows' placeholders are as 1 to 2, and so by chance are the first two images' areas to the third's."""
    family = MEDIA["llava_next"]
    rows = [family.row(2), family.row(2, 2), family.row()]
    rows[0].inputs["image_sizes"][:], rows[1].inputs["image_sizes"][:] = 2, torch.tensor([[2, 2], [4, 4]])
    assert_follows(family, rows)


def test_an_encoder_takes_one_image_in_every_row_or_its_outputs():
    module = tiny.build("T5Gemma2ForConditionalGeneration", {}).eval()
    image, text, pixels = [module.config.image_token_index] * 4 + [5], [6] * 5, torch.randn(2, 3, 32, 32)
    even, uneven = (torch.tensor(rows) for rows in ([image + text, text + image], [image + image, text + text]))
    options = {"max_new_tokens": 3, "do_sample": False}
    expected = module.generate(even, pixel_values=pixels, **options)
    assert torch.equal(fd.generate(module, even, pixel_values=pixels, **options), expected)
    with pytest.raises(fd.DecodeError, match="`encoder_outputs`"):
        fd.generate(module, uneven, pixel_values=pixels)
    encoded = module.get_encoder()(input_ids=uneven, pixel_values=pixels)
    expected = module.generate(uneven, pixel_values=pixels, **options)
    assert torch.equal(fd.generate(module, encoder_outputs=encoded, **options), expected)


@pytest.mark.parametrize("name", ["llava", "paligemma"])
def test_a_draft_in_the_first_call_may_hold_the_placeholder(name):
    tiny = families.family(name)
    rows, drafts = tiny.rows([2, 4]), [[families.IMAGE, 3], [3, families.IMAGE]]
    states = fd.forward_each(tiny.model, fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=9), drafts)
    for count, state in enumerate(states):
        expected = [tiny.oracle(row, draft[:count]) for row, draft in zip(rows, drafts, strict=True)]
        families.assert_close(state.logits, torch.stack(expected))
