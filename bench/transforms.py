"""`torch.compile` and `vmap` over whole steps, beside eager loops."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from jaxtyping import Int
from torch._inductor.utils import fresh_cache
from torch.func import stack_module_state, vmap

import fdecode as fd
from bench.harness import Row, Timing, race, require_equal

STEPS, MEMBERS = 48, 8
PROMPT = [list(range(32))]
PROCESS = fd.chain(fd.temperature(0.8), fd.top_k(50))


def rows(repeats: int) -> Iterator[Row]:
    yield _compiled(repeats)
    yield _mapped(repeats)


def _small_model(seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **sizes)).eval()


def _decode(step: Any, model: fd.Model) -> Int[torch.Tensor, "batch new"]:
    state = fd.init(model, PROMPT, max_new_tokens=STEPS, eos_token_id=[], seed=0)
    for _ in range(STEPS):
        state = step(model, state, process=PROCESS)
    return state.new_ids


def _compiled(repeats: int) -> Row:
    model = fd.wrap(_small_model(0))
    compiled = partial(_decode, torch.compile(fd.sample_step, fullgraph=True), model)
    with fresh_cache():
        started = time.perf_counter()
        compiled()
        compiling = time.perf_counter() - started
        eager, ours = race({"eager": partial(_decode, fd.sample_step, model), "compiled": compiled}, repeats).values()
    return _row("`torch.compile`", eager, ours, STEPS, f"{compiling:.0f} s")


def _mapped(repeats: int) -> Row:
    members = [_small_model(seed) for seed in range(MEMBERS)]
    stacked, _ = stack_module_state(members)
    contenders = {
        "loop": lambda: torch.stack([_decode(fd.sample_step, fd.wrap(member)) for member in members]),
        "vmap": partial(vmap(lambda params: _decode(fd.sample_step, fd.wrap(members[0], params=params))), stacked),
    }
    return _row(f"`vmap` over {MEMBERS} parameter sets", *race(contenders, repeats).values(), STEPS * MEMBERS, "–")


def _row(case: str, eager: Timing, ours: Timing, tokens: int, compiling: str) -> Row:
    require_equal(case, eager=eager.result, transformed=ours.result)
    return {
        "transform": case,
        "eager loop, tokens/s": eager.rate(tokens),
        "transformed, tokens/s": ours.rate(tokens),
        "speed-up": f"{ours.speedup_over(eager):.2f}×",
        "time to compile": compiling,
    }
