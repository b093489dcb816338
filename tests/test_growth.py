"""Work grows with the input, and not with its square. It is counted, never timed."""

import cProfile
import pstats
from types import SimpleNamespace

import pytest
import torch

import fdecode as fd
from fdecode.core.base import shape_checks
from tests.support import real
from tests.support.families import LLAMA, build, causal
from tests.support.spies import Memory
from tests.support.toys import counter, scripted, streamed


@pytest.fixture(autouse=True)
def _without_shape_checks(monkeypatch):
    monkeypatch.setattr(shape_checks, "ENABLED", False)


def calls_in(run):
    profile = cProfile.Profile()
    profile.runcall(run)
    return pstats.Stats(profile).total_calls


class Counting:
    """A tokenizer that counts the tokens that it decodes."""

    def __init__(self, tokenizer):
        self.tokenizer, self.decoded = tokenizer, 0

    def __len__(self):
        return len(self.tokenizer)

    def decode(self, ids, **options):
        self.decoded += len(ids)
        return self.tokenizer.decode(ids, **options)


def test_joining_many_states():
    model = build("gpt2").model
    state = fd.forward(model, fd.init(model, [[3, 4]], position_ids=[[0, 1]], max_new_tokens=1))
    few, many = (calls_in(lambda count=count: fd.concat_rows([state] * count)) for count in (50, 400))
    assert many < 9 * few


@pytest.mark.parametrize("stop", [None, fd.stop_sequences([[9, 9]])])
@pytest.mark.rotates(1)
def test_appending_many_tokens(stop):
    made = []
    for count in (300, 1200):
        state = fd.init(counter(), [[1]] * 8, max_new_tokens=[count] * 7 + [9], record="logprobs", stop=stop)
        tokens = torch.arange(8 * count).view(8, -1) % 10
        with Memory() as memory:
            assert fd.append(state, tokens).new_length.tolist() == [count] * 7 + [9]
        made.append(memory.made_bytes)
    assert made[1] < 5 * made[0]


@pytest.mark.real
@pytest.mark.parametrize("text", ["\udce3", "\udc80a\udcf0\udc9f", "🎉\udcf0"])
def test_streaming_bytes_that_are_not_utf8(text):
    tokenizer = real.tokenizer(real.DISTILGPT2)
    letters = {byte: chr(byte) if byte > 0xA0 else chr(256 + byte - 0x7F + 33) for byte in range(0x7F, 256)}
    tokens = tokenizer.convert_tokens_to_ids(
        [letters.get(byte, chr(byte)) for byte in text.encode(errors="surrogateescape")]
    )
    counting, row = Counting(tokenizer), [*tokens * (600 // len(tokens)), *tokenizer.encode("日本語")]
    assert "".join(streamed(counting, [row])[0]) == tokenizer.decode(row)
    assert counting.decoded < 30 * len(row)


def test_streaming_with_a_long_stop_string():
    class Text(str):
        def __getitem__(self, index):
            sliced.append(len(piece := super().__getitem__(index)))
            return piece

    letters = SimpleNamespace(decode=lambda ids, **_: "".join("abcdefghij"[token] for token in ids))
    counting, sliced, row = Counting(letters), [], [1, 2] * 500 + [3] * 9
    for string, expected in ((Text("bc" * 50_000 + "a"), "bc" * 500 + "d" * 9), ("bc" * 400 + "d", "bc" * 100)):
        steps = fd.stream(*scripted([row], 10, stop=fd.stop_strings(string, counting)), letters)
        assert "".join(pieces[0] for _, pieces in steps) == expected
    assert counting.decoded + sum(sliced) < 300 * len(row)


def test_dry_on_long_rows():
    state = fd.init(counter(), torch.arange(8 * 5000).view(8, -1) % 7, max_new_tokens=1)
    peaks = []
    for process in (fd.dry(breakers=[8, 9] * 20), fd.repetition_penalty(1.2)):
        with Memory(peaks=True) as memory:
            assert process(torch.ones(8, 10), state).min() < 1
        peaks.append(memory.peak_bytes)
    assert peaks[0] < 2 * peaks[1]


@pytest.mark.parametrize("options", [{"num_beams": 10**6}, {"num_return_sequences": 10**9, "do_sample": True}])
def test_too_many_rows_are_refused_before_any_call(options):
    model = fd.Model(lambda *_: pytest.fail("it was called"), vocab_size=50_000)
    with pytest.raises(fd.DecodeError, match=f"`{next(iter(options))}` is .* at most 85,899"):
        fd.generate(model, [[1]], max_new_tokens=2, **options)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("backward", [False, True])
def test_scoring_holds_the_logits_of_few_positions(kind, backward):
    model = build(kind, builder=causal(kind, **LLAMA | {"vocab_size": 8000})).model
    tokens = torch.arange(24 * 100).view(24, -1) + 3
    state = fd.append(fd.init(model, [[3]] * 24, max_new_tokens=100), tokens)
    with Memory(peaks=True) as memory, torch.set_grad_enabled(backward):
        logprobs = fd.token_logprobs(model, state)
        if backward:
            logprobs.sum().backward()
    assert memory.peak_bytes < 0.5 * tokens.numel() * 8000 * 8
