"""The laws on a device: `fd.testing`'s checks, and rows that are long enough to share a read of their prefix."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers.initialization import no_init_weights

import fdecode as fd
from bench.gpu.shapes import prompts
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


def checks(module: Any, *, steps: bool) -> Iterator[tuple[str, Callable[[], None]]]:
    """The `steps` are compared by their tokens, so those are left to float32: random weights give many near ties."""
    model = fd.wrap(module)
    yield "the model", partial(fd.testing.check_model, model)
    if not model.is_encoder_decoder:
        yield "long forks", partial(check_long_forks, module)
    if steps and module.dtype is torch.float32:
        for name, step in (
            ("sampling", partial(fd.sample_step, process=_PROCESS)),
            ("beams", _beams),
            ("drafts", _assisted),
        ):
            yield name, partial(fd.testing.check_step, step, model)
