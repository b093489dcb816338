"""Many requests to one engine, some cancelled and some failing. The others must get their own tokens."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch
import transformers
from jaxtyping import Float

import fdecode as fd
from bench.harness import Row, require_equal
from bench.meters import resident_bytes

REQUESTS, CLIENTS, READINGS, VOCAB = 10_000, 100, 5, 256
TIMED = False
BANNED, RAISES, STALE = 1, 2, 3  # the ways to fail


def rows(repeats: int) -> Iterator[Row]:
    model, other = _tiny(0), _tiny(1)
    step = partial(fd.sample_step, model, process=_faults)
    results, readings = asyncio.run(_serve(model, other, step))
    for index, tokens in enumerate(results):
        if not _is_cancelled(index):
            alone = "failed" if _fault(index) else fd.completions(fd.run(step, _request(model, other, index)))[0]
            require_equal(f"request {index}", served=tokens, alone=alone)
    counts = Counter(each if isinstance(each, str) else "got their own tokens" for each in results)
    yield {
        **{name: f"{count:,}" for name, count in counts.most_common()},
        f"resident MB after each {REQUESTS // READINGS:,}": ", ".join(f"{each / 1e6:.0f}" for each in readings),
    }


def _tiny(seed: int) -> fd.Model:
    """Each token takes 4 kB of cache, so a leak of all would be over a gigabyte, and of the cancelled ones 100 MB."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, initializer_range=0.1, **sizes)
    return fd.wrap(transformers.LlamaForCausalLM(config).double().eval())


def _is_cancelled(index: int) -> bool:
    return index % 10 == 3


def _fault(index: int) -> int:
    return 1 + index // 100 % 3 if index % 100 == 57 else 0


def _faults(logits: Float[torch.Tensor, "batch vocab"], state: fd.State) -> Float[torch.Tensor, "batch vocab"]:
    fault = state.extras["fault"] * (state.new_length == 1)
    if (fault == RAISES).any():
        raise RuntimeError("A processor's own fault.")
    return logits.masked_fill((fault == BANNED)[:, None], -torch.inf)


def _request(model: fd.Model, other: fd.Model, index: int) -> fd.State:
    """One of 8 system prompts of 16 tokens, up to 40 tokens of its own, and a budget."""
    chance = random.Random(index)
    prompt = [*range(index % 8, 128, 8), *chance.choices(range(VOCAB), k=chance.randint(1, 40))]
    budget = 1000 if _is_cancelled(index) else chance.randint(2, 8)
    state = fd.init(model, prompt, max_new_tokens=budget, eos_token_id=[], seed=index)
    state = fd.with_extras(state, fault=[_fault(index)])
    return fd.forward(other, state) if _fault(index) == STALE else state


async def _serve(model: fd.Model, other: fd.Model, step: partial[fd.State]) -> tuple[list[list[int] | str], list[int]]:
    results: list[list[int] | str] = [""] * REQUESTS
    indices, readings = iter(range(REQUESTS)), []

    async def client() -> None:
        for index in indices:
            patience = random.Random(index).uniform(0, 0.8) if _is_cancelled(index) else None  # waiting or running
            try:
                state = await asyncio.wait_for(engine.run(step, _request(model, other, index)), patience)
                results[index] = fd.completions(state)[0]
            except TimeoutError:
                results[index] = "cancelled"
            except (fd.DecodeError, RuntimeError):
                results[index] = "failed"
            if (index + 1) % (REQUESTS // READINGS) == 0:
                readings.append(resident_bytes())

    async with fd.Engine(model) as engine:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return results, readings
