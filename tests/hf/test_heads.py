"""Heads guess what transformers' own do at batch 1, from any batch, any runner and any checkpoint."""

import copy
import dataclasses
import json
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import fdecode as fd
from fdecode.tuning.layers import linear
from fdecode.tuning.layers.blocked import BlockedLinear
from tests.support.families import LLAMA, family
from tests.support.heads import KINDS, pair
from tests.support.loops import greedy
from tests.support.toys import counter, oracle_drafter

PROMPTS = [[3, 4, 5, 6, 7, 8, 9], [10, 11], [12, 13, 14, 15]]


@pytest.fixture(autouse=True)
def where_multi_token_layers_are(monkeypatch):
    """The classes name the layer that follows the last of their published models."""
    for kind in (hf.Glm4MoeForCausalLM, hf.DeepseekV3ForCausalLM):
        monkeypatch.setattr(kind, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.[234].*"])


class Spy:
    """It notes the logits of a head, but hands on other guesses, so that the rows move on unequally."""

    def __init__(self, head, guesses):
        self.head, self.guesses, self.layers, self.seen = head, guesses, head.layers, []

    def __call__(self, request, memo):
        logits = []

        def choose(scores, state):
            logits.append(scores)
            return request.choose(scores, state)

        tokens, memo = self.head(replace(request, choose=choose), memo)
        for row in range(request.state.batch_size):
            if request.counts[row] == 3:
                ids = request.state.ids[row, request.state.mask[row]].tolist()
                self.seen.append((ids, torch.stack(logits)[:, row], tokens[row]))
        return self.guesses(request, None)[0], memo


def start(model):
    return fd.init(model, PROMPTS, max_new_tokens=[10, 10, 6], eos_token_id=[], seed=0)


def check_guesses(own, head, model=None):
    model = model or own.model
    plain = greedy(model, start(model))
    spy = Spy(head, oracle_drafter(plain, [[], [2, 3, 5], [1]]))
    done = fd.run(partial(fd.assisted_step, model), fd.assisted_init(start(model), spy, adaptive=False))
    assert fd.completions(done.state) == fd.completions(plain) and len(spy.seen) >= 6
    for ids, logits, tokens in spy.seen:
        expected = own.reference(ids)
        torch.testing.assert_close(logits[: len(expected)], expected.to(logits), atol=2e-3, rtol=1e-3)
        assert tokens[: len(expected)].tolist() == expected.argmax(-1).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_the_guesses_are_those_of_a_row_alone_with_no_cache(kind):
    check_guesses(pair(kind), fd.draft_head(pair(kind).head))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.rotates(1)
def test_a_head_from_a_checkpoint_beside_the_fast_step(kind, tmp_path):
    own = pair(kind, optimized=True)
    assert fd.explain(own.model).fast
    check_guesses(own, fd.draft_head(own.save(tmp_path)))


def test_a_head_beside_a_live_model_is_on_our_matmuls(tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST", 0)
    own = pair("eagle", optimized=True)
    head, live = fd.draft_head(own.save(tmp_path)), fd.optimize(fd.wrap(own.module), live=True)
    check_guesses(dataclasses.replace(own, model=live), head)
    assert any(isinstance(layer, BlockedLinear) for layer in head.beside(live).module.modules())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.rotates(2)
def test_an_old_state_gives_the_same_again_and_can_be_pickled(kind):
    own = pair(kind)
    step, head = partial(fd.assisted_step, own.model), fd.draft_head(own.head)
    rounds = fd.iterate(step, fd.assisted_init(start(own.model), head, adaptive=False))
    states, memos = zip(*((each, pickle.loads(pickle.dumps(each.memo))) for each in rounds), strict=True)
    again = step(states[2])
    torch.testing.assert_close([again.memo, *(each.memo for each in states)], [memos[3], *memos], atol=0, rtol=0)
    assert fd.completions(again.state) == fd.completions(states[3].state)
    assert pickle.loads(pickle.dumps(fd.draft_head(pair("eagle").head))).layers(pair("eagle").model) == (2, 4, 5)


@pytest.mark.parametrize("kind", ["multi-token", "dflash", "gemma"])
def test_generate_takes_transformers_options(kind, tmp_path):
    own = pair(kind)
    own.save(tmp_path)
    module = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "target", experts_implementation="eager")
    draft = {"use_mtp": True} if kind == "multi-token" else {"assistant_model": own.head}
    draft |= {"speculation_type": "dflash"} if kind == "dflash" else {}
    options = {"max_new_tokens": 8, "eos_token_id": [], "do_sample": True, "seed": 0, "num_return_sequences": 2}
    with fd.extend.count_calls() as plain:
        expected = fd.generate(module, PROMPTS, **options)
    with fd.extend.count_calls() as drafted:
        assert fd.generate(module, PROMPTS, **options, **draft).equal(expected)
    assert drafted.tokens > plain.tokens and drafted.calls <= plain.calls


def test_a_module_is_followed_when_it_is_trained_or_cast():
    own = replace(pair("eagle"), module=copy.deepcopy(pair("eagle").module), head=copy.deepcopy(pair("eagle").head))
    model, head = fd.wrap(own.module), fd.draft_head(own.head)
    check_guesses(own, head, model)
    own.module.float(), own.head.float().fc.weight.data.neg_()
    check_guesses(own, head, model)


def test_eagle_in_the_other_published_layouts(tmp_path):
    own = pair("eagle")
    folder = own.save(tmp_path)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    weights |= {"t2d": torch.ones(48).bool(), "embed_tokens.weight": own.module.model.embed_tokens.weight.detach()}
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    numbered = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}}
    (folder / "config.json").write_text(json.dumps(config | numbered))
    check_guesses(own, fd.draft_head(folder))

    save_file(
        {key.replace("midlayer", "layers.0"): each for key, each in weights.items()}, folder / "model.safetensors"
    )
    nested = {"transformer_layer_config": config, "draft_vocab_size": 24, "architectures": ["Eagle3Speculator"]}
    (folder / "config.json").write_text(json.dumps(nested))
    check_guesses(own, fd.draft_head(folder))

    save_file(weights | {"input_norm.weight": torch.ones(3)}, folder / "model.safetensors")
    with pytest.raises(fd.DecodeError, match="has `input_norm"):
        fd.draft_head(folder)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: family("llama").model, "no `num_mtp_layers`"),
        (lambda: pair("multi-token").model, "not loaded from one"),
        (lambda: counter(), "neither a head nor"),
        (lambda: "./no/such/folder", "no/such/folder"),
        (lambda: 3, "got a int"),
    ],
)
def test_what_is_no_head_is_refused(source, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        fd.draft_head(source())


@pytest.mark.parametrize(
    ("target", "head", "cause"),
    [
        ("llama", lambda: fd.hf.Eagle3(hf.LlamaConfig(**LLAMA | {"hidden_size": 32})), "for a model of width 32"),
        ("llama", lambda: fd.hf.Eagle3(hf.LlamaConfig(**LLAMA | {"vocab_size": 480})), "with 480 tokens"),
        ("llama", lambda: pair("dflash").head, "name hidden state 3, but this model has 3"),
        ("llama", lambda: pair("gemma").head, "layers share"),
        (
            "llama",
            lambda: hf.MuseGlimmerAssistantModel(hf.MuseGlimmerAssistantConfig(**LLAMA, target_layer_ids=[0])),
            "masks",
        ),
        ("t5", lambda: pair("eagle").head, "decoder-only"),
    ],
)
def test_a_head_for_another_model_is_refused(target, head, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        fd.generate(family(target).model, [[3, 4]], max_new_tokens=4, eos_token_id=[], assistant_model=head())
