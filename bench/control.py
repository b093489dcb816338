"""What processors, grammars and streaming cost."""

import time
from collections.abc import Iterator
from functools import partial

import torch
import transformers

import fdecode as fd
from bench.harness import Row, Timing, race, require_equal
from bench.models import load

SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
        "required": ["name", "age", "city"],
        "additionalProperties": False,
    },
}


def rows(repeats: int) -> Iterator[Row]:
    for case, base, measured in (_chain(repeats), _grammar(repeats), _streaming(repeats)):
        yield {
            "A, against B": case,
            "A, ms": f"{measured.median * 1e3:.3g}",
            "B, ms": f"{base.median * 1e3:.3g}",
            "time of A over B": f"{base.speedup_over(measured):.3f}",
        }


def _idle_model(vocab_size: int) -> fd.Model:
    return fd.Model(lambda *_: None, vocab_size=vocab_size)


def _chain(repeats: int) -> tuple[str, Timing, Timing]:
    generator = torch.Generator().manual_seed(0)
    ids, logits = torch.randint(300, (8, 2000), generator=generator), 3 * torch.randn(8, 150_000, generator=generator)
    state = fd.init(_idle_model(150_000), ids, max_new_tokens=1)
    ours = fd.chain(
        fd.repetition_penalty(1.2), fd.no_repeat_ngram_size(3), fd.temperature(0.8), fd.top_k(50), fd.top_p(0.9)
    )
    theirs = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.2),
            transformers.NoRepeatNGramLogitsProcessor(3),
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(50),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    timings = race({"theirs": partial(theirs, ids, logits), "ours": partial(ours, logits, state)}, 4 * repeats)
    require_equal("chain", **{name: timing.result.isfinite() for name, timing in timings.items()})
    return "A chain of five processors, against transformers' same chain", timings["theirs"], timings["ours"]


def _grammar(repeats: int) -> tuple[str, Timing, Timing]:
    """The two steps alternate on the same states, so that both see the same context and the same noise."""
    smol, steps = load("SmolLM2-135M"), 64
    messages = [{"role": "user", "content": "List twenty people in JSON, with name, age and city."}]
    prompt = smol.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    plain, guided = Timing([], None), Timing([], None)
    for seed in range(repeats):
        grammar = fd.json_schema(SCHEMA, smol.tokenizer)  # a new one, which remembers nothing
        state = fd.forward(smol.optimized, fd.init(smol.optimized, **prompt, max_new_tokens=steps + 1, seed=seed))
        state, seconds = fd.sample_step(smol.optimized, state, process=grammar), [0.0, 0.0]
        for _ in range(steps):
            started = time.perf_counter()
            fd.sample_step(smol.optimized, state)
            between = time.perf_counter()
            state = fd.sample_step(smol.optimized, state, process=grammar)
            seconds = [seconds[0] + between - started, seconds[1] + time.perf_counter() - between]
        plain.seconds.append(seconds[0] / steps)
        guided.seconds.append(seconds[1] / steps)
    return "A SmolLM2-135M step under a JSON schema, against a plain step", plain, guided


def _streaming(repeats: int) -> tuple[str, Timing, Timing]:
    smol = load("SmolLM2-135M")
    script, model = smol.prompts(1, 1500).repeat(1, 7), _idle_model(len(smol.tokenizer))
    start = fd.init(model, [[1]], max_new_tokens=10_100, stop=fd.stop_strings(["Beautiful is worse"], smol.tokenizer))
    early, late = Timing([], None), Timing([], None)
    for _ in range(4 * repeats):
        pieces = fd.stream(lambda state: fd.append(state, script[:, int(state.new_length)]), start, smol.tokenizer)
        clock = [time.perf_counter() for _ in pieces]
        early.seconds.append((clock[150] - clock[50]) / 100)
        late.seconds.append((clock[10_050] - clock[9950]) / 100)
    return "Streaming token 10,000 with a stop string, against token 100", early, late
