"""The laws on a device: `fd.testing`'s checks, rows that share a read of their prefix, and a model that is trained."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.initialization import no_init_weights

import fdecode as fd
from bench.gpu.shapes import prompts
from fdecode.core.forward.packed.batch import Scoring, Segment
from fdecode.core.forward.packed.triton_attention import TritonAttention
from fdecode.testing.case import default_tolerance

_PROCESS = fd.chain(fd.repetition_penalty(1.3), fd.temperature(0.8), fd.top_k(20), fd.top_p(0.9))


def _beams(model: fd.Model, state: fd.State) -> fd.State:
    return fd.run(partial(fd.beam_step, model), fd.beam_init(state, num_beams=3)).state


def _assisted(model: fd.Model, state: fd.State) -> fd.State:
    return fd.run(partial(fd.assisted_step, model), fd.assisted_init(state, fd.draft_model(model))).state


def check_long_forks(module: Any, length: int = 600, make: Callable[[Any], fd.Model] = fd.wrap) -> None:
    """Two prompts fork, go their own ways and swap places. Each row must get the logits of an uncached pass."""
    model, ids = make(module), prompts(2, length, module.device) % 30 + 3
    state = fd.init(model, [ids[0], ids[1, : length // 2]], max_new_tokens=9, eos_token_id=[], seed=0)
    state = fd.forward(model, state)
    for rows, count in (([0, 0, 0, 1, 1], 1), ([0, 1, 2, 3, 4], 3), ([4, 0, 0, 2, 3], 1), ([0, 1, 2, 3, 4], 1)):
        state = fd.select_rows(state, rows)
        state = fd.forward(model, fd.append(state, (fd.noise(state, count) * 30).long() + 3))
    with no_init_weights():
        exact = type(module)(module.config).eval()  # in float32, on the CPU
    exact.load_state_dict({name: each.cpu() for name, each in module.state_dict().items()})
    for row, mask, logits in zip(state.ids, state.mask, state.logits, strict=True):
        with torch.no_grad():
            expected = exact(row[mask][None].cpu(), use_cache=False, logits_to_keep=1).logits[0, -1]
        slack = default_tolerance(model) * float(expected.abs().max())
        torch.testing.assert_close(logits.cpu(), expected, atol=slack, rtol=0)


def _with_graphs(module: Any, compile: bool | None = None) -> fd.Model:
    model = fd.optimize(fd.wrap(module), live=True, compile=compile)
    assert not (explanation := fd.explain(model)).reasons, explanation
    return model


def _check_training(module: Any) -> None:
    """Rollouts in bfloat16 have the log-probabilities that the float32 module gives them, after each update too."""
    live = fd.optimize(fd.wrap(module), live=True, dtype=torch.bfloat16)
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-3, foreach=False)
    start = fd.init(live, prompts(2, 4, module.device), max_new_tokens=3, eos_token_id=[], seed=0, record="logprobs")
    for _ in range(3):
        state = fd.run(partial(fd.sample_step, live), start)
        scores = fd.token_logprobs(live, state)
        torch.testing.assert_close(state.record.raw_logprobs.cpu(), scores.detach().cpu(), atol=0.1, rtol=0.02)
        with torch.autograd.set_multithreading_enabled(False):  # the stand-in's own thread would outlive Python
            scores.sum().backward()
        optimizer.step(), optimizer.zero_grad()
    assert (explanation := fd.explain(live)).fast, explanation


def _check_same_bits(module: Any) -> None:
    """The attention kernel gives a token the same bits in a prefill, alone, and beside rows that share its prefix."""
    config, slots = module.config, np.arange(1, 301)
    like = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=module.dtype)
    queries = like(1, 40, config.num_attention_heads, config.head_dim).to(module.device)
    keys, values = like(2, config.num_key_value_heads, 301, config.head_dim).to(module.device)
    calls = [(0, [Segment(slots, 40, 0)]), (39, [Segment(slots, 1, 0)])]
    calls.append((37, [Segment(slots[:270], 2, 0), Segment(slots, 1, 2)]))
    with torch.no_grad():
        first, *others = (
            TritonAttention(segments).attend(queries[:, start:], keys, values, Scoring(0.1))[0, -1]
            for start, segments in calls
        )
    assert all(torch.equal(first, each) for each in others)


def checks(*, has_graphs: bool, is_tiny: bool) -> Iterator[tuple[str, torch.dtype, str, Callable[[Any], None]]]:
    """For each, a shape, a type, a name and a function of the module.

    Loops are compared by their tokens, and experts by their choices, which needs float32 with random weights.
    """
    make, llama = _with_graphs if has_graphs else fd.wrap, "Llama 3.2 1B"
    forks = partial(check_long_forks, length=20 if is_tiny else 600, make=make)
    for shape in (llama, "Gemma 3 270M", "GPT-2"):
        yield shape, torch.bfloat16, "the model", lambda module: fd.testing.check_model(make(module))
        yield shape, torch.bfloat16, "long forks", forks
    if has_graphs and not is_tiny:
        yield llama, torch.bfloat16, "long forks, fused", partial(forks, make=partial(_with_graphs, compile=True))
    yield "t5-small", torch.bfloat16, "the model", lambda module: fd.testing.check_model(fd.wrap(module))
    yield "Qwen3 30B-A3B", torch.float32, "long forks", forks
    yield "Qwen3.5 0.8B", torch.float32, "long forks", forks
    yield llama, torch.float32, "long forks", forks
    loops = {"sampling": partial(fd.sample_step, process=_PROCESS), "beams": _beams, "drafts": _assisted}
    for name, step in loops.items():
        yield llama, torch.float32, name, lambda module, step=step: fd.testing.check_step(step, make(module))
    if has_graphs:
        yield llama, torch.float32, "training", _check_training
        yield "Llama 3.1 8B", torch.bfloat16, "the same bits", _check_same_bits
