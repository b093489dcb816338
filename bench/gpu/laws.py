"""The laws on a device: `fd.testing`'s checks, and rows that are long enough to share a read of their prefix."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers.initialization import no_init_weights

import fdecode as fd
from bench.gpu.shapes import SHAPES, prompts
from fdecode.testing.case import default_tolerance

_PROCESS = fd.chain(fd.repetition_penalty(1.3), fd.temperature(0.8), fd.top_k(20), fd.top_p(0.9))


def _beams(model: fd.Model, state: fd.State) -> fd.State:
    return fd.run(partial(fd.beam_step, model), fd.beam_init(state, num_beams=3)).state


def _assisted(model: fd.Model, state: fd.State) -> fd.State:
    return fd.run(partial(fd.assisted_step, model), fd.assisted_init(state, fd.draft_model(model))).state


def check_long_forks(module: Any, length: int = 600) -> None:
    """Two prompts fork, go their own ways and swap places. Each row must get the logits of an uncached pass."""
    model, ids = fd.wrap(module), prompts(2, length, module.device)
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


def checks(shape: str, *, steps: bool) -> Iterator[tuple[str, Callable[[Any], None]]]:
    """Functions of the module. The `steps` are compared by their tokens, which needs float32 with random weights."""
    yield "the model", lambda module: fd.testing.check_model(fd.wrap(module))
    if "decoder_start_token_id" not in SHAPES[shape]:
        yield "long forks", check_long_forks
    loops = {"sampling": partial(fd.sample_step, process=_PROCESS), "beams": _beams, "drafts": _assisted}
    for name, step in loops.items() if steps else ():
        yield name, lambda module, step=step: fd.testing.check_step(step, fd.wrap(module))
