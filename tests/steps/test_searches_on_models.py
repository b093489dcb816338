"""The searches beside transformers: version 5 for plain beams, and stored results of 4.51.3 for the rest."""

import json
import re
import statistics

import pytest
import torch

import fdecode as fd
from tests.support import real
from tests.support.families import assert_close, build, family

GOLDEN = [json.loads(line) for line in (real.DATA / "searches.jsonl").read_text().splitlines()]
SCORES = {"return_dict_in_generate": True, "output_scores": True}


def replayed(search, name):
    """Each stored case, with our completions and scores. Cases with the same options share a batch."""
    model = real.optimized(name)
    cases = [case for case in GOLDEN if (case["search"], case["model"]) == (search, name)]
    assert len(cases) == 6
    for options in {json.dumps(case["options"]) for case in cases}:
        batch = [case for case in cases if json.dumps(case["options"]) == options]
        output = fd.generate(model, [case["input_ids"] for case in batch], **json.loads(options), **SCORES)
        results, count = fd.completions(output.state), len(output.sequences) // len(batch)
        for index, case in enumerate(batch):
            rows = slice(index * count, (index + 1) * count)
            yield case, results[rows], output.sequences_scores[rows].tolist() if "scores" in case else None


@pytest.mark.real
@pytest.mark.parametrize("name", [real.DISTILGPT2, real.T5])
@pytest.mark.rotates(1)
class TestRealModels:
    def test_contrastive_search(self, name):
        for case, results, _ in replayed("contrastive", name):
            assert results == case["new_tokens"]

    def test_group_beam_search(self, name):
        for case, results, scores in replayed("group_beam", name):
            assert results == case["new_tokens"]
            assert scores == pytest.approx(case["scores"], abs=1e-3)

    def test_constrained_beam_search(self, name):
        ours, theirs = [], []
        for case, (new,), (score,) in replayed("constrained_beam", name):
            for words in case["options"]["force_words_ids"]:
                phrases = words if isinstance(words[0], list) else [words]
                assert any(re.search(rf"\b{str(phrase)[1:-1]}\b", str(new)) for phrase in phrases)
            ours.append(score)
            theirs.append(case["scores"][0])
        assert statistics.mean(ours) > statistics.mean(theirs)

    def test_beam_search(self, name):
        module, tokenizer = real.load(name)
        text = "translate English to German: How old are you?" if name == real.T5 else "The lighthouse keeper said"
        arguments = {**tokenizer(text, return_tensors="pt"), **SCORES, "max_new_tokens": 12, "no_repeat_ngram_size": 2}
        arguments |= {"num_beams": 4, "num_return_sequences": 3}
        ours, theirs = fd.generate(module, **arguments), module.generate(**arguments)
        start = ours.sequences.shape[1] - ours.state.new_ids.shape[1]
        for new, expected in zip(fd.completions(ours.state), theirs.sequences[:, start:].tolist(), strict=True):
            assert new == expected[: len(new)]
        assert_close(ours.sequences_scores, theirs.sequences_scores)

    def test_stop_strings_and_grammars_follow_their_hypotheses(self, name):
        module, tokenizer = real.load(name)
        model, prompt = fd.wrap(module), tokenizer("Numbers: 1 2 3")
        state = fd.init(model, **prompt, max_new_tokens=9, stop=fd.stop_strings("7", tokenizer))
        beams, grammar = fd.beam_init(state, 4, num_return_sequences=4), fd.regex(" [0-7]{1,3}x", tokenizer)
        done = fd.run(lambda beams: fd.beam_step(model, beams, process=grammar), beams)
        for text in tokenizer.batch_decode(fd.completions(done.state), skip_special_tokens=True):
            assert re.fullmatch(" ?([0-6]{1,3}x|[0-6]*7[0-7]*)", text)


@pytest.mark.parametrize("name", ["gpt2", "bart"])
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.5])
def test_tokens_scores_and_beam_indices_are_transformers(name, early_stopping, length_penalty):
    tiny = family(name)
    arguments = tiny.batch(tiny.rows([3, 3, 3])) | SCORES | {"max_new_tokens": 9, "eos_token_id": list(range(30, 38))}
    arguments |= {"early_stopping": early_stopping, "length_penalty": length_penalty, "pad_token_id": 1}
    arguments |= {"num_beams": 3, "num_return_sequences": 2}
    ours, theirs = fd.generate(tiny.module, **arguments), tiny.module.generate(**arguments)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.sequences_scores, theirs.sequences_scores)
    assert ours.beam_indices.tolist() == theirs.beam_indices.tolist()


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"num_beams": 3}, 6),
        ({"num_beams": 3, "low_memory": True}, 6),
        ({"num_beams": 3, "do_sample": True, "seed": 0}, 6),
        ({"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0}, 8),
        ({"num_beams": 3, "force_words_ids": [[7]]}, 6),
        ({"penalty_alpha": 0.6, "top_k": 3}, 2),
    ],
)
def test_every_search_runs_from_embeddings_and_shows_its_layers(name, options, rows):
    module = build(name).module
    module.set_attn_implementation("eager")
    ids, options = torch.tensor([[0, 3, 4], [5, 6, 7]]), options | {"min_new_tokens": 4, "max_new_tokens": 4}
    layers = {"output_hidden_states": True, "output_attentions": True, "return_dict_in_generate": True}
    embeds = module.get_input_embeddings()(ids)
    output = fd.generate(module, inputs_embeds=embeds, attention_mask=ids > 0, **options, **layers)
    assert torch.equal(output.sequences[:, -4:], fd.generate(module, ids, **options)[:, -4:])
    for kind in ("hidden_states", "attentions"):
        steps = output[f"decoder_{kind}" if name == "t5" else kind]
        assert [len(step[-1]) for step in steps] == [rows] * 4


@pytest.mark.parametrize("name", ["llama", "mistral", "mamba"])
def test_contrastive_search_follows_its_definition(name):
    tiny, alpha = family(name), 0.7
    (row,), new = tiny.rows([5]), []

    def score(token, probability):
        hidden = tiny.module(torch.tensor([[*row.prompt, *new, token]]), output_hidden_states=True).hidden_states[-1][0]
        return (1 - alpha) * probability - alpha * torch.cosine_similarity(hidden[-1:], hidden[:-1]).max()

    for _ in range(6):
        probabilities, tokens = tiny.oracle(row, new).softmax(0).topk(4)
        new.append(max(zip(tokens.tolist(), probabilities, strict=True), key=lambda pair: score(*pair))[0])
    ids = fd.generate(tiny.model, [row.prompt], penalty_alpha=alpha, top_k=4, max_new_tokens=6, eos_token_id=[])
    assert ids[0, 5:].tolist() == new != tiny.greedy(row, 6)
