"""Assisted decoding, beside our plain decoding and transformers' assisted decoding."""

import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import fdecode as fd
from bench.harness import Row, race, require_equal
from bench.models import NAMES, Loaded, load

SPEECH = Path(__file__).parent.parent / "tests" / "data" / "weather.wav"
TEXTS = [
    "The library opens at nine on weekdays and closes at six. Members may borow up to ten books at a time, and may "
    "keep them for three weeks. Late returns cost ten cents a day. The reading room on the second floor is kept "
    "quiet, and the cafe on the ground floor serves tea, coffee and sandwiches until four in the afternoon.",
    "To make the soup, chop two onions and fry them slowly in butter. Add the carrots, the potatoes and a litre of "
    "stock, and let it all simer for half an hour. Blend until smooth, then season with salt and pepper. Serve it "
    "hot with fresh bread, or keep it in the fridge for up to three days and warm it gently.",
    "The train leaves the central station every twenty minutes and reaches the airport in under an hour. Tickets "
    "are cheeper online than at the machine. Bicycles may be taken on board outside the rush hour, and there is "
    "space for luggage at both ends of each carriage. The last train runs shortly after midnight.",
    "Our team met on Monday to plan the next release. We agreed to fix the remaining bugs first, and to write the "
    "documentation afterwords. The new version should be ready by the end of the month. Until then, please report "
    "any problems that you find, and tell us which features you would like to see next.",
]
EDITS = [f"Repeat this text exactly, but fix its spelling mistake:\n\n{text}" for text in TEXTS]
QUESTIONS = ["Write a Python function that checks whether a number is prime.", "Explain why the sky is blue."]
STORY = "Tell me a story about a fox."
LOOKUP = {"prompt_lookup_num_tokens": 20}


def rows(repeats: int) -> Iterator[Row]:
    small, large = load("SmolLM2-135M"), load("SmolLM2-360M")
    pair = {"assistant_model": small.optimized}, {"assistant_model": small.module}
    compare = partial(_compare, repeats)
    yield compare("Lookup, editing, batch 1", large, _chat(large, EDITS[:1]), LOOKUP, LOOKUP)
    yield compare("Lookup, editing, batch 4", large, _chat(large, EDITS), LOOKUP)
    yield compare("Draft 135M, code", large, _chat(large, QUESTIONS[:1]), *pair)
    yield compare("Draft 135M, prose", large, _chat(large, QUESTIONS[1:]), *pair)
    for bits in (8, 4):
        own = {"assistant_model": fd.quantize(large.optimized, bits)}
        yield compare(f"Itself at {bits} bits, code", large, _chat(large, QUESTIONS[:1]), own)
        yield compare(f"Itself at {bits} bits, prose", large, _chat(large, QUESTIONS[1:]), own)
    # Banning repeated pairs makes every guess of the lookup wrong.
    yield compare("Lookup that never hits", large, _chat(large, [STORY]) | {"no_repeat_ngram_size": 2}, LOOKUP)
    yield compare("Useless draft (135M, random)", large, _chat(large, [STORY]), {"assistant_model": _untrained(small)})
    tiny, whisper = load("whisper-tiny"), load("whisper-small")
    yield compare("whisper-small, draft tiny", whisper, _speech(), {"assistant_model": tiny.optimized})


def _compare(
    repeats: int, case: str, target: Loaded, inputs: dict[str, Any], ours: dict[str, Any], theirs: Any = None
) -> Row:
    decode = partial(fd.generate, target.optimized, **inputs)
    contenders: dict[str, Callable[[], Any]] = {"plain": decode, "assisted": partial(decode, **ours)}
    if theirs:
        contenders["transformers"] = partial(target.module.generate, **inputs, **theirs)
    timings = race(contenders, repeats)
    require_equal(case, **{name: timing.result for name, timing in timings.items()})
    assisted, tokens = timings["assisted"], int(decode(**ours, return_dict_in_generate=True).state.new_length.sum())
    return {
        "case": case,
        "plain, tokens/s": timings["plain"].rate(tokens),
        "assisted, tokens/s": assisted.rate(tokens),
        "over our plain": f"{assisted.speedup_over(timings['plain']):.2f}×",
        "over transformers' assisted": f"{assisted.speedup_over(timings['transformers']):.2f}×" if theirs else "–",
    }


def _chat(loaded: Loaded, prompts: list[str]) -> dict[str, Any]:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = loaded.tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return {**inputs, "max_new_tokens": 64}


def _untrained(loaded: Loaded) -> fd.Model:
    torch.manual_seed(0)
    return fd.optimize(fd.wrap(type(loaded.module)(loaded.module.config).eval()))


def _speech() -> dict[str, Any]:
    with wave.open(str(SPEECH)) as audio:
        samples = np.frombuffer(audio.readframes(audio.getnframes()), dtype=np.uint8) / 128 - 1
    extract = transformers.AutoFeatureExtractor.from_pretrained(NAMES["whisper-small"])
    return {**extract(samples, sampling_rate=16_000, return_tensors="pt"), "language": "en"}
