"""`with_cache`."""

from dataclasses import replace

import peft
import pytest
import torch

import fdecode as fd
from tests.support.families import WIDTH, Row, assert_close, build, family
from tests.support.spies import calls_to, token_counts, tokens_run


def start(tiny, rows):
    return fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=5)


def ran(tiny, state):
    with calls_to(tiny.module) as calls:
        state = fd.forward(tiny.model, state)
    return sum(token_counts(calls)), state.logits


def test_each_row_takes_its_longest_match_unless_it_has_more():
    tiny = family("llama")
    a, b, c = (row.prompt for row in tiny.rows([20, 20, 20]))
    donors = [fd.forward(tiny.model, start(tiny, [Row(each) for each in rows])) for rows in ([a[:5], b], [a[:15]])]
    own = fd.forward(tiny.model, start(tiny, [Row(a[:18])]))
    rows = [Row(a), Row(b[:8] + c[:2]), Row(c[:3]), Row(b), Row(a)]
    state = fd.concat_rows([start(tiny, rows[:4]), fd.next_turn(own, [a[18:]], max_new_tokens=5)])
    with tokens_run(tiny.module) as counts:
        state = fd.forward(tiny.model, fd.with_cache(state, start(tiny, [Row(c)]), *donors))
    assert counts == [5 + 2 + 3 + 1 + 2]
    assert_close(state.logits, torch.stack([tiny.oracle(row) for row in rows]))


@pytest.mark.parametrize(
    "name", ["bloom", "mamba", "jamba", "t5", "whisper", "llava", "own_cache", "own_cache_no_axis"]
)
def test_any_kind_of_cache_is_lent_to_a_row_that_goes_on_from_it(name):
    tiny = family(name)
    row, other = tiny.rows([6, 6])
    donor, longer = fd.forward(tiny.model, start(tiny, [other, row])), replace(row, prompt=[*row.prompt, 7, 8])
    count, logits = ran(tiny, fd.with_cache(start(tiny, [longer]), donor))
    assert count == 2
    assert_close(logits[0], tiny.oracle(longer))


@pytest.mark.parametrize("name", ["t5", "whisper", "llava", "paligemma"])
def test_the_same_ids_with_another_source_or_image_are_another_prefix(name):
    tiny = family(name)
    row, other = tiny.rows([6, 6])
    state = start(tiny, [replace(other, prompt=row.prompt)])
    assert fd.with_cache(state, fd.forward(tiny.model, start(tiny, [row]))).cache is None


@pytest.mark.parametrize("name", ["inputs_embeds", "token_type_ids", "position_ids"])
def test_a_prefix_ends_where_anything_about_a_token_differs(name):
    tiny, ids = family("gpt2"), {} if name == "inputs_embeds" else {"input_ids": [[3] * 6]}
    given = torch.randn(1, 6, WIDTH).double() if name == "inputs_embeds" else torch.arange(6)[None]
    changed = given.clone()
    changed[0, 4] += 1
    donor, state = (fd.init(tiny.model, **ids, **{name: each}, max_new_tokens=1) for each in (given, changed))
    count, logits = ran(tiny, fd.with_cache(state, fd.forward(tiny.model, donor)))
    assert count == 2
    assert_close(logits, fd.forward(tiny.model, state).logits)
    both = fd.forward(tiny.model, fd.concat_rows([donor, state])).logits
    assert_close(both, torch.cat([fd.forward(tiny.model, donor).logits, logits]))


def test_a_prefix_under_another_adapter_is_not_taken():
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    module = peft.get_peft_model(build("llama").module, config).eval()
    model, state = fd.wrap(module), fd.init(fd.wrap(module), [[3, 4, 5]], max_new_tokens=1)
    adapted = fd.forward(model, state)
    with module.disable_adapter():
        plain = fd.forward(model, state)
        assert_close(plain.logits[0], family("llama").oracle(Row([3, 4, 5])))
        with pytest.raises(fd.DecodeError, match="other weights"):
            fd.forward(model, fd.with_cache(state, adapted))
    with pytest.raises(fd.DecodeError, match="different weights"):
        fd.with_cache(state, adapted, plain)


def test_a_donor_from_other_weights_is_refused():
    ours, other = (
        fd.forward(each.model, start(each, each.rows([4]))) for each in (family("llama"), family("llama", 1))
    )
    with pytest.raises(fd.DecodeError, match="different weights"):
        fd.with_cache(ours, other)
    fresh = start(family("llama"), family("llama").rows([4]))  # with no cache, it belongs to no weights yet
    with pytest.raises(fd.DecodeError, match="other weights"):
        fd.forward(family("llama").model, fd.with_cache(fresh, other))
    with pytest.raises(fd.DecodeError, match="`donors` must be"):
        fd.with_cache(ours, [ours])
