"""Images in later turns give what a first prompt with all of them gives, and nothing before them runs again."""

import dataclasses
import pickle
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.hf.test_media import WORDS_ONLY, begin, step
from tests.hf.test_shared_media import TOWERS, encoded, pixels
from tests.support.families import IMAGE, assert_close, family
from tests.support.loops import run_together
from tests.support.media import MEDIA, Row, joined

TAKE_LATER = [name for name in MEDIA if name not in ("mllama", "idefics")]
families = pytest.mark.parametrize("name", TAKE_LATER)
towers = pytest.mark.parametrize("name", TOWERS)


def whole(tiny, *parts):
    """One row of these rows and lists of ids, as a processor would give it."""
    ids = [token for part in parts for token in getattr(part, "prompt", part)]
    inputs = [{name: own for name, own in getattr(part, "inputs", {}).items() if "type" not in name} for part in parts]
    inputs = [{name: own[0] for name, own in each.items()} for each in inputs] if tiny.by_row else inputs
    media = {name: own[None] if tiny.by_row else own for name, own in joined(inputs).items()}
    return Row(ids, media | tiny.by_token(torch.tensor([ids]), 1))


def add(tiny, state, rows, how=fd.insert, **options):
    inputs = tiny.batch(rows)
    return how(state, inputs.pop("input_ids"), **inputs, **options)


def check(tiny, state, rows):
    """Each of `rows` is the parts that its row must be made of, where None is whatever the model chose there."""
    state = fd.forward(tiny.model, state)
    for ids, mask, parts, logits in zip(state.ids, state.mask, rows, state.logits, strict=True):
        assert_close(logits, tiny.oracle(as_one(tiny, ids[mask].tolist(), parts)))
    return state


def as_one(tiny, ids, parts):
    row = whole(tiny, *parts)
    return Row(ids, row.inputs | tiny.by_token(torch.tensor([ids]), 1))


def episodes(tiny):
    """Three rows after two more turns, and the parts of each. The last has no image at first."""
    turns = [tiny.rows((1,), (3,), ()), tiny.rows((3,), (), (1, 2)), tiny.rows((), (1,), (3,))]
    state = begin(tiny, turns[0], record="logprobs")
    for count, rows in enumerate(turns[1:], 2):
        state = add(tiny, step(tiny, state), rows)
        state = check(tiny, state, list(zip(*turns[:count], strict=True)))
    return step(tiny, state), list(zip(*turns, strict=True))


@families
def test_an_episode_follows_forks_joins_rewinds_and_files(name, tmp_path):
    tiny = MEDIA[name]
    state, parts = episodes(tiny)
    fd.save_state(tiny.model, state, tmp_path / "state")
    for each in (
        state,
        fd.without_cache(state),
        fd.load_state(tiny.model, tmp_path / "state"),
        pickle.loads(pickle.dumps(state)),
    ):
        check(tiny, each, parts)
    forks = fd.concat_rows([fd.select_rows(state, [2, 0]), fd.without_cache(fd.select_rows(state, [1]))])
    check(tiny, step(tiny, forks), [parts[2], parts[0], parts[1]])
    rewound = fd.rewind(state, [0, len(parts[1][2].prompt) + 1, int(state.new_length[2])])
    check(tiny, step(tiny, step(tiny, rewound)), [parts[0], parts[1][:2], parts[2][:1]])


@families
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_training_pass_has_the_sampled_logprobs_and_the_gradients_of_one_prompt(name, checkpointing):
    tiny = MEDIA[name]
    turns = (
        [tiny.rows((1,), ()), tiny.rows((1,), (1,))]
        if checkpointing
        else [tiny.rows((1,), ()), tiny.rows((2,), (3, 1))]
    )
    state = step(tiny, add(tiny, step(tiny, begin(tiny, turns[0], record="logprobs")), turns[1]))
    module = tiny.build()
    model, weights, alone = fd.wrap(module), [each for each in module.parameters() if each.requires_grad], 0
    for ids, mask, parts in zip(state.ids, state.mask, zip(*turns, strict=True), strict=True):
        row = as_one(tiny, ids[mask].tolist(), parts)
        logprobs = module(input_ids=ids[mask][None], **row.inputs, use_cache=False).logits[0].log_softmax(-1)
        alone += sum(logprobs[at - 1, row.prompt[at]] for at in (len(parts[0].prompt), len(row.prompt) - 1))
    if checkpointing:
        module.train().gradient_checkpointing_enable()
    scored = fd.token_logprobs(model, state) * state.generated_mask
    torch.testing.assert_close(scored, state.record.raw_logprobs, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(each, weights, materialize_grads=True) for each in (scored.sum(), alone)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@towers
@pytest.mark.parametrize("how", [fd.insert, partial(fd.next_turn, max_new_tokens=9)], ids=["insert", "next_turn"])
def test_only_the_new_turn_runs_and_forks_share_it(name, how):
    tiny = MEDIA[name]
    (first, later, other), text = tiny.rows((1,), (3,), (1,)), tiny.row()
    state = fd.select_rows(step(tiny, begin(tiny, [first])), [0] * 4)
    with encoded(tiny.module, TOWERS[name]) as counts, fd.extend.count_calls() as calls:
        state = fd.forward(tiny.model, add(tiny, state, [later, text, later, other], how))
    assert sum(counts) == pixels(later, other)
    assert calls.tokens <= 2 * (max(len(later.prompt), len(other.prompt)) + 1) + len(text.prompt) + 1
    check(tiny, state, [[first, each] for each in (later, text, later, other)])
    assert fd.explain(tiny.model, step(tiny, state)).packed


@towers
def test_rows_that_differ_before_the_same_new_image_encode_it_once(name):
    tiny = MEDIA[name]
    first, later = tiny.rows((1,), (3,))
    state = fd.append(fd.select_rows(fd.forward(tiny.model, begin(tiny, [first])), [0] * 3), [3, 4, 5])
    with encoded(tiny.module, TOWERS[name]) as counts:
        state = fd.forward(tiny.model, add(tiny, state, [later] * 3))
    assert sum(counts) == pixels(later)
    check(tiny, state, [[first, later]] * 3)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "idefics3", "llava_next"])
def test_a_whole_conversation_keeps_the_cache_of_the_images_that_still_match(name):
    tiny = MEDIA[name]
    first, second, third, other = (tiny.row(1) for _ in range(4))
    again = partial(add, tiny, how=partial(fd.next_turn, max_new_tokens=9, whole=True))
    state = fd.forward(tiny.model, again(fd.forward(tiny.model, begin(tiny, [first])), [whole(tiny, first, second)]))
    with fd.extend.count_calls() as calls:
        fd.forward(tiny.model, again(state, [whole(tiny, first, second, third)]))
    assert calls.tokens == len(third.prompt)
    changed = Row(second.prompt, other.inputs), Row(first.prompt, other.inputs)
    for parts in (
        [first, second, third],
        [first, [5], second],
        [first, changed[0]],
        [changed[1], second],
        [[5], first],
        [[5, 6]],
    ):
        check(tiny, step(tiny, again(state, [whole(tiny, *parts)])), [parts])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_donor_lends_up_to_the_first_image_that_differs(name):
    tiny = MEDIA[name]
    first, later = tiny.row(1), tiny.row(3)
    other, start = Row(later.prompt, tiny.row(3).inputs), begin(tiny, [first])
    donor = fd.forward(tiny.model, add(tiny, start, [later]))
    for row, count in ((later, 1), (other, len(other.prompt) - 1)):
        with fd.extend.count_calls() as calls:
            state = fd.forward(tiny.model, fd.with_cache(add(tiny, start, [row]), donor))
        assert calls.tokens == count
        check(tiny, state, [[first, row]])


@pytest.mark.parametrize("name", ["llava", "qwen3_5"])
def test_a_placeholder_that_the_model_chose_stays_a_token(name):
    tiny = MEDIA[name]
    first, later = tiny.rows((1,), (3,))
    state = fd.append(fd.forward(tiny.model, begin(tiny, [first], record="logprobs")), [IMAGE])
    expected = step(tiny, add(tiny, step(tiny, state), [later]))
    assert_close(*(fd.forward(tiny.model, each).logits for each in (expected, fd.without_cache(expected))))
    scored = fd.token_logprobs(tiny.model, expected) * expected.generated_mask
    torch.testing.assert_close(scored, expected.record.raw_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_every_way_to_decode_gives_the_same_tokens(name):
    tiny = MEDIA[name]
    model, (first, later) = tiny.model, tiny.rows((1,), (3,))
    start = add(tiny, begin(tiny, [first], max_new_tokens=4), [later])
    single = begin(tiny, [whole(tiny, first, later)], max_new_tokens=4)
    greedy = partial(fd.greedy_step, model, process=WORDS_ONLY)
    drafted = partial(fd.assisted_step, model, process=WORDS_ONLY)
    turned = fd.next_turn(start, [[]], max_new_tokens=4)
    for search in (
        lambda state: fd.run(greedy, fd.forward(model, state, chunk=2)),
        lambda state: fd.run(drafted, fd.assisted_init(state, fd.draft_model(model))).state,
        lambda state: fd.run(partial(fd.beam_step, model, process=WORDS_ONLY), fd.beam_init(state, num_beams=2)).state,
        lambda state: run_together(model, [state], max_tokens=4)[0][0],
    ):
        results = [search(each) for each in (start, turned, single)]
        assert len({tuple(each.ids[0][each.mask[0]].tolist()) for each in results}) == 1


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_kept_cache_serves_only_its_own_row(order):
    tiny = dataclasses.replace(MEDIA["qwen3_vl"])
    first, later = tiny.rows((1,), (3,))
    state = fd.forward(tiny.model, begin(tiny, [first]))
    with torch.no_grad():
        for each in tiny.module.parameters():
            each.mul_(1.2)
    rows = [fd.keep_cache(tiny.model, state), fd.without_cache(state)]
    alone = torch.cat([fd.forward(tiny.model, add(tiny, rows[at], [later])).logits for at in order])
    assert_close(
        fd.forward(tiny.model, add(tiny, fd.concat_rows([rows[at] for at in order]), [later] * 2)).logits, alone
    )
    assert not torch.allclose(*alone, atol=1e-2)


def square(tiny, after):
    """An image of 3 × 3 tokens, which takes only 3 positions."""
    ids = [5, *[IMAGE] * 9, *after]
    inputs = {"pixel_values": torch.randn(36, 24, dtype=torch.float64), "image_grid_thw": torch.tensor([[1, 6, 6]])}
    return Row(ids, inputs | tiny.by_token(torch.tensor([ids]), 1))


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_5"])
def test_positions_follow_an_image_that_is_added_swapped_and_taken_back(name):
    tiny = MEDIA[name]
    first, images = square(tiny, [6]), [square(tiny, [7]), square(tiny, [])]
    start = fd.select_rows(fd.forward(tiny.model, begin(tiny, [first])), [0, 0])
    state = check(tiny, add(tiny, start, images), rows := [[first, each] for each in images])
    check(tiny, fd.with_logits(state, None), rows)  # the second row's last token is its image's
    check(tiny, step(tiny, fd.select_rows(add(tiny, start, images), [1, 0])), rows[::-1])
    text = fd.append(start, [[3, 4, 5, 6]] * 2)
    check(tiny, fd.append(fd.rewind(state, state.new_length), text.new_ids), [[first]] * 2)
    check(tiny, fd.extend.with_completion(state, fd.extend.completion_of(text)), [[first]] * 2)


def test_equal_later_images_that_require_gradients_each_get_their_own():
    tiny = MEDIA["llava"]
    later, start = tiny.row(1), fd.init(tiny.model, [[3]] * 2, max_new_tokens=1)
    images = [later.inputs["pixel_values"].clone().requires_grad_() for _ in range(2)]
    state = fd.append(fd.insert(start, [later.prompt] * 2, pixel_values=images), [3, 3])
    first, second = torch.autograd.grad(fd.token_logprobs(tiny.model, state)[1].sum(), images, materialize_grads=True)
    assert second.any() and not first.any()


def test_mistakes_are_refused_with_their_cause():
    tiny = MEDIA["qwen3_vl"]
    first, later = tiny.rows((1,), (3,))
    start = begin(tiny, [first])
    state, bare = add(tiny, start, [later]), {name: own for name, own in later.inputs.items() if "type" not in name}
    text = family("llama")
    for mistake, cause in {
        (lambda: fd.insert(start, [later.prompt], pixel_value=1)): "Did you mean `pixel_values`",
        (lambda: fd.insert(start, [later.prompt], **bare)): "marked by `mm_token_type_ids`",
        (lambda: fd.insert(start, [[3, 4]], **bare)): "no placeholder",
        (lambda: fd.insert(start, [later.prompt], pixel_values=[None])): "no media for them",
        (lambda: fd.insert(start, [later.prompt], pixel_values=[None, None])): "each of the 1 rows",
        (lambda: fd.rewind(state, 2)): "only some of the tokens of an image",
        (lambda: fd.next_turn(state, [[*first.prompt, 9, *later.prompt]], max_new_tokens=1, whole=True)): "media too",
        (lambda: fd.insert(fd.init(text.model, [[3]], max_new_tokens=1), [[4]], **bare)): "input for media",
        (
            lambda: fd.insert(
                begin(MEDIA["idefics"], [MEDIA["idefics"].row(1)]), [[IMAGE]], pixel_values=bare["pixel_values"]
            )
        ): "media",
    }.items():
        with pytest.raises(fd.DecodeError, match=cause):
            mistake()
