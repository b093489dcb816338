"""Hand-written loops that the engine batches, beside one batch of as many rows."""

import asyncio
from collections.abc import Iterator
from functools import partial

import fdecode as fd
from bench.harness import Row, race, require_equal
from bench.models import load

MODEL, LOOPS, PROMPT_TOKENS, STEPS = "SmolLM2-135M", 32, 32, 64


def rows(repeats: int) -> Iterator[Row]:
    loaded = load(MODEL)
    for name, model, samples in (
        ("`optimize`, greedy", loaded.optimized, False),
        ("`optimize`, sampled", loaded.optimized, True),
        ("`wrap`, greedy", fd.wrap(loaded.module), False),
    ):
        options = {"max_new_tokens": STEPS, "eos_token_id": [], "seed": list(range(LOOPS))}
        state = fd.init(model, loaded.prompts(LOOPS, PROMPT_TOKENS), **options)
        contenders = {"batch": _one_batch, "loops": lambda *given: asyncio.run(_own_loops(*given))}
        batch, loops = race(
            {key: partial(run, model, state, samples) for key, run in contenders.items()}, repeats
        ).values()
        require_equal(name, batch=batch.result, loops=loops.result)
        yield {
            "": name,
            "one batch, tokens/s": batch.rate(LOOPS * STEPS),
            "32 loops, tokens/s": loops.rate(LOOPS * STEPS),
            "of its speed": f"{loops.speedup_over(batch):.0%}",
        }


def _choose(state: fd.State, samples: bool) -> fd.State:
    return fd.append(state, fd.sample(state.logits, state) if samples else fd.greedy(state.logits))


def _one_batch(model: fd.Model, state: fd.State, samples: bool) -> list[list[int]]:
    while not state.finished.all():
        state = _choose(fd.forward(model, state), samples)
    return fd.completions(state)


async def _own_loops(model: fd.Model, prompts: fd.State, samples: bool) -> list[list[int]]:
    async def loop(state: fd.State) -> list[int]:
        while not state.finished.all():
            state = _choose(await engine.forward(state), samples)
        return fd.completions(state)[0]

    async with fd.Engine(model) as engine:
        return await asyncio.gather(*(loop(fd.select_rows(prompts, [row])) for row in range(LOOPS)))
