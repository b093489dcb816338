"""What each short cut for the CPU saves. One that saves nothing here should be deleted."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch

import fdecode as fd
from bench.harness import Row, race
from fdecode.core.base import tracing

VOCAB, PROMPT, CALLS = 49_152, 200, 20


def rows(repeats: int) -> Iterator[Row]:
    cases = {batch: _cases(batch) for batch in (1, 8)}
    for name in cases[1]:
        row = {"call": name}
        for batch, calls in cases.items():
            timings = race({"on": partial(_repeat, calls[name]), "off": partial(_without, calls[name])}, 3 * repeats)
            row[f"batch {batch}, µs"] = f"{timings['on'].median / CALLS * 1e6:.0f}"
            row[f"without, batch {batch}"] = f"{timings['on'].speedup_over(timings['off']):.1f}×"
        yield row


def _cases(batch: int) -> dict[str, Callable[[], object]]:
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(batch, VOCAB, generator=generator)
    ids = torch.randint(VOCAB, (batch, PROMPT), generator=generator)
    model = fd.Model(lambda ids, *_: (logits[:1, None].expand(len(ids), 1, -1), ()), vocab_size=VOCAB)
    state = fd.init(model, ids, max_new_tokens=9, eos_token_id=2, seed=0)
    cut, tokens = fd.top_k(50)(logits, state), fd.greedy(logits)
    processors = {
        "`temperature`": fd.temperature(0.7),
        "`top_k`": fd.top_k(50),
        "`top_p`": fd.top_p(0.9),
        "`repetition_penalty`": fd.repetition_penalty(1.2),
        "`min_new_tokens`": fd.min_new_tokens(5),
    }
    return {
        "`forward`, around the model": partial(fd.forward, model, fd.greedy_step(model, state)),
        **{name: partial(process, logits, state) for name, process in processors.items()},
        "`top_p` after `top_k`": partial(fd.top_p(0.9), cut, state),
        "`greedy`": partial(fd.greedy, logits),
        "`sample`": partial(fd.sample, logits, state),
        "`sample` after `top_k`": partial(fd.sample, cut, state),
        "`noise`, one number": partial(fd.noise, state, 1),
        "`append`": partial(fd.append, state, tokens),
        "`beam_step`, 4 beams": partial(fd.beam_step, model, fd.beam_step(model, fd.beam_init(state, 4))),
    }


def _repeat(call: Callable[[], object]) -> None:
    for _ in range(CALLS):
        call()


def _without(call: Callable[[], object]) -> None:
    """Every short cut asks `on_host`, which is False for a traced tensor."""
    with mock.patch.object(tracing, "is_traced", lambda: True):
        _repeat(call)
