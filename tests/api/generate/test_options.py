"""The options of `generate` that control the output, and transformers' objects."""

import pytest
import torch
import transformers as hf

import fdecode as fd
from fdecode.api.generate import options
from tests.support import real
from tests.support.families import EOS, family
from tests.support.toys import counter

FIELDS = [name for name in vars(hf.GenerationConfig()) if not name.startswith("_") and name != "transformers_version"]
CONSTRAINTS = {
    "sequence_bias": [[[5], 2.0], [[5, 6], 3.0]],
    "repetition_penalty": 1.3,
    "encoder_repetition_penalty": 1.2,
    "no_repeat_ngram_size": 2,
    "encoder_no_repeat_ngram_size": 1,
    "bad_words_ids": [[7], [8, 9], [EOS]],
    "min_length": 7,
    "forced_bos_token_id": 11,
    "forced_eos_token_id": 12,
    "exponential_decay_length_penalty": (7, 1.1),
    "suppress_tokens": [13],
    "begin_suppress_tokens": [14, 15],
    "renormalize_logits": True,
    "prefix_allowed_tokens_fn": lambda row, ids: [token for token in range(48) if token != 20 + len(ids)],
    "logits_processor": [hf.SequenceBiasLogitsProcessor({(16,): 0.0}).__call__, lambda ids, scores: 2 * scores],
}
SAMPLING = {"temperature": 3.0, "top_k": 30, "top_p": 0.95, "min_p": 0.1, "typical_p": 0.9}
SAMPLING |= {"epsilon_cutoff": 0.02, "eta_cutoff": 0.05}
SCORES = {"return_dict_in_generate": True, "output_scores": True}


@pytest.mark.parametrize("name", FIELDS)
def test_every_field_of_the_installed_config_is_honoured_or_refused_by_name(name):
    assert name in options.KNOWN, "decide what to do with transformers' new field"
    config = hf.GenerationConfig()
    setattr(config, name, 7)
    if name in options.REFUSED:
        with pytest.raises(fd.DecodeError, match=f"`{name}=7`"):
            fd.generate(counter(), [[1]], config)
    elif name in options.WITHOUT_EFFECT:
        assert torch.equal(fd.generate(counter(), [[1]], config), fd.generate(counter(), [[1]]))
    else:
        assert getattr(options.resolve({name: 7}, {}), name) == 7


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("extra", [{}, {"remove_invalid_values": True}, {"min_new_tokens": 2}])
def test_all_constraints_together_give_transformers_scores(name, extra):
    module, ids = family(name).module, torch.tensor([[3, 4, 5]])
    arguments = CONSTRAINTS | SCORES | extra | {"max_new_tokens": 9}
    ours, theirs = fd.generate(module, ids, **arguments), module.generate(ids, **arguments)
    assert torch.equal(ours.sequences, theirs.sequences)
    for mine, expected in zip(ours.scores, theirs.scores, strict=True):
        torch.testing.assert_close(mine.exp().float(), expected.exp(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("chosen", [*({name: value} for name, value in SAMPLING.items()), SAMPLING])
def test_sampling_options_apply_in_transformers_order(chosen):
    module, ids = family("gpt2").module, torch.tensor([[3, 4, 5], [6, 7, 8]])
    arguments = chosen | SCORES | {"do_sample": True, "max_new_tokens": 1, "repetition_penalty": 1.3}
    ours, theirs = fd.generate(module, ids, **arguments), module.generate(ids, **arguments)
    torch.testing.assert_close(ours.scores[0].float(), theirs.scores[0], atol=1e-5, rtol=1e-5)


class Recorder:
    """A streamer, a criterion and a processor that keep what they are given."""

    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(("put", value.tolist()))

    def end(self):
        self.seen.append("end")

    def process(self, ids, scores):
        self.seen.append(("process", ids.tolist()))
        return scores

    def stop(self, ids, scores):
        self.seen.append(("stop", ids.tolist()))
        return torch.tensor([ids.shape[1] == 6, False])


def test_users_objects_are_called_as_transformers_calls_them():
    module, ids, seen = family("gpt2").module, torch.tensor([[0, 0, 3, 4], [0, 5, 6, 7]]), []
    for generate in (fd.generate, type(module).generate):
        spy = Recorder()
        objects = {"streamer": spy, "logits_processor": [spy.process], "stopping_criteria": [spy.stop]}
        generate(module, ids, attention_mask=(ids > 0).long(), max_new_tokens=4, min_new_tokens=4, **objects)
        seen.append(spy.seen)
    assert seen[0] == seen[1]


def test_a_streamer_is_ended_after_an_error():
    spy = Recorder()
    with pytest.raises(fd.DecodeError, match="row 0 at step 0"):
        fd.generate(counter(), [[1]], suppress_tokens=range(10), streamer=spy)
    assert spy.seen[-1] == "end"


def test_max_time_ends_the_loop():
    assert fd.generate(counter(), [[1]], max_time=0, max_new_tokens=10**9).tolist() == [[1, 2]]


def test_the_allowed_tokens_callback_gets_the_prompts_index():
    arguments = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 1}
    ids = fd.generate(counter(), [[1], [1]], prefix_allowed_tokens_fn=lambda row, _: [7 + row], **arguments)
    assert ids[:, 1].tolist() == [7, 7, 8, 8]


@pytest.mark.real
def test_stop_strings_are_transformers():
    module, tokenizer = real.load(real.DISTILGPT2)
    arguments = {**tokenizer("Once upon a", return_tensors="pt"), "stop_strings": ["zzz", " tim"]}
    ours = fd.generate(module, **arguments, tokenizer=tokenizer)
    assert torch.equal(ours, module.generate(**arguments, tokenizer=tokenizer))
    assert ours.shape[1] < 25
    with pytest.raises(fd.DecodeError, match="`tokenizer`"):
        fd.generate(module, **arguments)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("gpt2", {"position_ids": torch.tensor([[4, 5, 6]])}),
        ("gpt2", {"token_type_ids": torch.tensor([[4, 5, 6]])}),
        ("t5", {"decoder_start_token_id": [4, 5]}),
    ],
)
def test_inputs_for_each_row_or_for_all_rows_are_taken_as_transformers_takes_them(name, inputs):
    module, ids = family(name).module, torch.tensor([[3, 4, 5], [6, 7, 8]])
    ours = fd.generate(module, ids, **inputs, max_new_tokens=4)
    assert torch.equal(ours, module.generate(ids, **inputs, max_new_tokens=4))
    assert not torch.equal(ours, fd.generate(module, ids, max_new_tokens=4))


def test_one_source_serves_several_decoder_prompts():
    module, source, prompts = family("t5").module, torch.tensor([[3, 4, 5]]), torch.tensor([[0, 6], [0, 7], [0, 8]])
    expected = fd.generate(module, source.expand(3, -1), decoder_input_ids=prompts, max_new_tokens=3)
    for given in ({"input_ids": source}, {"encoder_outputs": module.encoder(source)}):
        assert torch.equal(fd.generate(module, **given, decoder_input_ids=prompts, max_new_tokens=3), expected)
