"""What planning and the pool cost: beside other states, through `forward_all`, and in memory that is given back."""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers

import fdecode as fd
from bench import engine
from bench.harness import Row, race
from bench.meters import resident_bytes
from bench.models import load

MODEL, OTHERS, STEPS = "SmolLM2-135M", 500_000, 50
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def rows(repeats: int) -> Iterator[Row]:
    for way, make in (("`wrap`", fd.wrap), ("`optimize`", lambda module: fd.optimize(fd.wrap(module)))):
        alone, crowded = (make(_tiny()) for _ in range(2))
        prompts = torch.randint(256, (OTHERS // 50_000, 500, 100), generator=torch.Generator().manual_seed(0))
        others = [fd.forward(crowded, fd.init(crowded, each, max_new_tokens=1)) for each in prompts]
        plain, through_all, beside = race(
            {
                "forward": partial(_decode, alone, partial(fd.forward, alone)),
                "forward_all": partial(_decode, alone, lambda state, model=alone: fd.forward_all(model, [state])[0]),
                "beside": partial(_decode, crowded, partial(fd.forward, crowded)),
            },
            10 * repeats,
        ).values()
        step = f"{plain.median / STEPS * 1e6:.0f} µs"
        for case, timing in (("through `forward_all`", through_all), (f"beside {OTHERS:,} cached tokens", beside)):
            yield _row(f"A step of a tiny model, {way}, {case}", f"{plain.speedup_over(timing):.2f}×", f"alone, {step}")
        del others
    model = load(MODEL).optimized
    fd.generate(model, [[1]], max_new_tokens=2)
    yield _memory("A state of 9 tokens, after a batch of 64 × 150 has gone", model, _after_a_batch)
    yield _memory("An idle engine with `keep_tokens=1024`, after 64 requests", model, _idle_engine)


def _row(case: str, ours: str, beside: str) -> Row:
    return {"case": case, "cost": ours, "beside": beside}


def _tiny() -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TINY)).eval()


def _decode(model: fd.Model, forward: Callable[[fd.State], fd.State]) -> None:
    state = fd.init(model, [[1, 2, 3]], max_new_tokens=STEPS, eos_token_id=[])
    for _ in range(STEPS):
        state = fd.append(state := forward(state), fd.greedy(state.logits))


def _memory(case: str, model: fd.Model, leave: Callable[[fd.Model], Iterator[None]]) -> Row:
    gc.collect()
    before = resident_bytes()
    for _ in leave(model):
        rise, explained = resident_bytes() - before, fd.explain(model)
    held = f"{explained.held_bytes / 1e6:.1f} MB held, {max(0, rise) / 1e6:.0f} MB resident"
    return _row(case, held, f"its tokens, {explained.used_bytes / 1e6:.1f} MB")


def _after_a_batch(model: fd.Model) -> Iterator[None]:
    small = fd.forward(model, fd.init(model, load(MODEL).prompts(1, 9), max_new_tokens=1))
    prompts = torch.randint(1000, (64, 150), generator=torch.Generator().manual_seed(0))
    fd.forward(model, fd.init(model, prompts, max_new_tokens=1))
    yield
    del small


def _idle_engine(model: fd.Model) -> Iterator[None]:
    (system, questions, budgets), step = engine.workload(), partial(fd.greedy_step, model)
    with fd.Engine(model, keep_tokens=1024) as running:
        states = (
            fd.init(model, system + own, max_new_tokens=most, eos_token_id=[])
            for own, most in zip(questions, budgets, strict=True)
        )
        futures = [running.submit(step, state) for state in states]
        while futures:
            futures.pop().result()
        time.sleep(0.5)  # for its thread to fall asleep
        yield
