"""Assisted decoding, beside our plain decoding and transformers' assisted decoding."""

import copy
import tempfile
import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import fdecode as fd
from bench.harness import Row, Timing, race, require_equal
from bench.models import NAMES, Loaded, load
from examples import draft_head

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
QUESTIONS = [
    "Write a Python function that checks whether a number is prime.",
    "Explain why the sky is blue.",
    "A shop sells pens at 3 dollars each. What do 14 pens cost? Think step by step.",
    "What should I see on a weekend in Rome?",
]
BOOKS = [f"Describe the novel {title} in JSON." for title in ("Moby-Dick", "Emma", "Dracula", "Middlemarch")]
_FIELDS = dict.fromkeys(("title", "author_name", "genre", "original_language", "main_character", "country"), "string")
_FIELDS |= {"publication_year": "integer", "page_count": "integer", "is_series": "boolean", "has_film": "boolean"}
BOOK = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": [*_FIELDS],
    "additionalProperties": False,
}
WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
STORY = "Tell me a story about a fox."
LOOKUP = {"prompt_lookup_num_tokens": 20}


def rows(repeats: int) -> Iterator[Row]:
    for cases in (lookups, models, schemas, reruns, misses, heads):
        yield from cases(repeats)


def lookups(repeats: int) -> Iterator[Row]:
    large, lookup = load("SmolLM2-360M"), fd.prompt_lookup()
    one, compare = _chat(large, EDITS[:1]), partial(_compare, repeats, large.optimized)
    yield compare("Lookup, editing, batch 1", one, lookup, theirs=partial(large.module.generate, **one, **LOOKUP))
    yield compare("Lookup, editing, batch 4", _chat(large, EDITS), lookup)
    yield compare("The same, after the prompts have run", _chat(large, EDITS), lookup, prefilled=True)
    yield _in_engine(repeats, "Lookup, editing, 4 requests to an engine", large, lookup)


def models(repeats: int) -> Iterator[Row]:
    small, large = load("SmolLM2-135M"), load("SmolLM2-360M")
    compare = partial(_compare, repeats, large.optimized)
    tasks = {task: _chat(large, [question]) for task, question in zip(("code", "prose"), QUESTIONS, strict=False)}
    for task, inputs in tasks.items():
        theirs = partial(large.module.generate, **inputs, assistant_model=small.module)
        yield compare(f"Draft 135M, {task}", inputs, fd.draft_model(small.optimized), theirs=theirs)
    for bits in (8, 4):
        own = fd.draft_model(fd.quantize(large.optimized, bits))
        yield from (compare(f"Itself at {bits} bits, {task}", inputs, own) for task, inputs in tasks.items())
    tiny, whisper = fd.draft_model(load("whisper-tiny").optimized), load("whisper-small").optimized
    yield _compare(repeats, whisper, "whisper-small, draft tiny", _speech(), tiny)


def schemas(repeats: int) -> Iterator[Row]:
    large = load("SmolLM2-360M")
    compare = partial(_compare, repeats, large.optimized, process=fd.json_schema(BOOK, large.tokenizer))
    one, four = (_chat(large, BOOKS[:count]) | {"max_new_tokens": 160} for count in (1, 4))
    yield compare("Forced tokens, a schema of ten fields, batch 1", one, fd.forced_tokens())
    yield compare("Forced tokens, a schema of ten fields, batch 4", four, fd.forced_tokens())


def reruns(repeats: int) -> Iterator[Row]:
    large = load("SmolLM2-360M")
    four, groups = _chat(large, QUESTIONS), _chat(large, [each for each in QUESTIONS for _ in range(8)])

    def earlier(inputs: dict[str, Any], step: Callable[..., fd.State]) -> fd.Drafter:
        return fd.suffix_lookup(fd.run(partial(step, large.optimized), fd.init(large.optimized, **inputs, seed=1)))

    greedy = earlier(four, fd.greedy_step)
    yield _compare(repeats, _updated(large, 1e-4, torch.bfloat16), "Suffixes, greedy again, bfloat16", four, greedy)
    compare = partial(_compare, repeats, _updated(large, 1e-5, torch.float32))
    yield compare("Suffixes, greedy again, float32", four, greedy)
    for inputs in (four, groups):
        case = f"Suffixes, sampled with fresh seeds, {len(inputs['input_ids'])} rows"
        yield compare(case, inputs, earlier(inputs, fd.sample_step), do_sample=True)


def misses(repeats: int) -> Iterator[Row]:
    small, large = load("SmolLM2-135M"), load("SmolLM2-360M")
    compare, story = partial(_compare, repeats, large.optimized), _chat(large, [STORY])
    # Banning repeated pairs makes every guess of a lookup wrong.
    for name, inputs in {"batch 1": story, "batch 4": _chat(large, QUESTIONS)}.items():
        yield compare(f"Lookup that never hits, {name}", inputs, fd.prompt_lookup(), process=fd.no_repeat_ngram_size(2))
    yield compare("Useless draft (135M, random)", story, fd.draft_model(_untrained(small)))
    yield compare("Useless draft (135M, sure and wrong)", story, fd.draft_model(_misled(small)))
    yield compare("Useless head (EAGLE-3, random)", story, _saved(draft_head.new_head(large.module.config)))
    yield compare(
        "Forced tokens, where nothing is forced", story, fd.forced_tokens(), process=fd.regex(".+", large.tokenizer)
    )


def heads(repeats: int) -> Iterator[Row]:
    small = load("SmolLM2-135M")
    head = _saved(draft_head.train(small.module, small.tokenizer))
    for name, inputs in {"batch 1": _chat(small, QUESTIONS[1:2]), "batch 4": _chat(small, QUESTIONS)}.items():
        yield _compare(repeats, small.optimized, f"The recipe's head for the 135M, {name}", inputs, head)


def _compare(
    repeats: int,
    target: fd.Model,
    case: str,
    inputs: dict[str, Any],
    drafter: fd.Drafter,
    *,
    process: fd.Processor | None = None,
    do_sample: bool = False,
    prefilled: bool = False,
    theirs: Callable[[], Any] | None = None,
) -> Row:
    start = partial(fd.init, target, **inputs, seed=0)
    start = partial(copy.copy, fd.forward(target, start())) if prefilled else start
    plain = partial(fd.sample_step if do_sample else fd.greedy_step, target, process=process)
    assisted = partial(fd.assisted_step, target, process=process, do_sample=do_sample)
    contenders = {
        "plain": lambda: [fd.run(plain, start())],
        "assisted": lambda: [fd.run(assisted, fd.assisted_init(start(), drafter))],
    }
    timings = race(contenders | ({"transformers": theirs} if theirs else {}), repeats)
    if theirs:
        require_equal(case, ours=timings["plain"].result[0].ids, transformers=timings["transformers"].result)
    return _row(case, timings)


def _in_engine(repeats: int, case: str, loaded: Loaded, drafter: fd.Drafter) -> Row:
    model = loaded.optimized
    states = [fd.init(model, **_chat(loaded, [prompt])) for prompt in EDITS]

    def serve(step: Callable[..., Any], begin: Callable[[fd.State], Any]) -> list[Any]:
        with fd.Engine(model) as engine:
            return [each.result() for each in [engine.submit(partial(step, model), begin(state)) for state in states]]

    assisted = partial(serve, fd.assisted_step, partial(fd.assisted_init, drafter=drafter))
    return _row(
        case, race({"plain": partial(serve, fd.greedy_step, lambda state: state), "assisted": assisted}, repeats)
    )


def _row(case: str, timings: dict[str, Timing]) -> Row:
    plain, assisted, theirs = map(timings.get, ("plain", "assisted", "transformers"))
    assert plain and assisted
    ours = [fd.completions(each.state) for each in assisted.result]
    require_equal(case, plain=[fd.completions(each) for each in plain.result], assisted=ours)
    tokens = sum(int(each.new_length.sum()) for each in plain.result)
    accepted, drafted = (
        sum(int(getattr(each, name).sum()) for each in assisted.result) for name in ("accepted", "drafted")
    )
    return {
        "case": case,
        "tokens": tokens,
        "accepted, of drafted": f"{accepted} of {drafted}",
        "plain, tokens/s": plain.rate(tokens),
        "over our plain": f"{assisted.speedup_over(plain):.2f}×",
        "over transformers' assisted": f"{assisted.speedup_over(theirs):.2f}×" if theirs else "–",
    }


def _chat(loaded: Loaded, prompts: list[str]) -> dict[str, Any]:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = loaded.tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return {**inputs, "max_new_tokens": 64}


def _saved(head: fd.hf.Eagle3) -> fd.Drafter:
    """As a published one is: in bfloat16, and loaded from its checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        head.bfloat16().save_pretrained(folder)
        return fd.draft_head(folder)


def _untrained(loaded: Loaded) -> fd.Model:
    torch.manual_seed(0)
    return fd.optimize(fd.wrap(type(loaded.module)(loaded.module.config).eval()))


def _misled(loaded: Loaded) -> fd.Model:
    """Its output layer has the ids in reverse."""
    module = copy.deepcopy(loaded.module)
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.flip(0))
    return fd.optimize(fd.wrap(module))


def _updated(loaded: Loaded, rate: float, stored: torch.dtype) -> fd.Model:
    """After one step of Adam on other text. Under 1e-4 it would leave most weights of bfloat16 as they are."""
    module, ids = copy.deepcopy(loaded.module), loaded.prompts(4, 64)
    module(ids, labels=ids).loss.backward()
    torch.optim.Adam(module.parameters(), lr=rate).step()
    for parameter in module.parameters():
        parameter.data, parameter.grad = parameter.data.to(stored).float(), None
    return fd.optimize(fd.wrap(module))


def _speech() -> dict[str, Any]:
    with wave.open(str(SPEECH)) as audio:
        samples = np.frombuffer(audio.readframes(audio.getnframes()), dtype=np.uint8) / 128 - 1
    extract = transformers.AutoFeatureExtractor.from_pretrained(NAMES["whisper-small"])
    prefix = load("whisper-small").tokenizer.convert_tokens_to_ids(WHISPER_PROMPT)
    features = extract(samples, sampling_rate=16_000, return_tensors="pt")
    return {**features, "decoder_input_ids": [prefix], "max_new_tokens": 64}
