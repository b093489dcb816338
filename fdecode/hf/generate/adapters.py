"""Use transformers' logits processors and stopping criteria as ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.base.shapes import take_columns
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.public import DecodeError, State, Stop
from fdecode.extend import require_values
from fdecode.processors.compose import Processor
from fdecode.processors.matching import history
from fdecode.processors.rule import Logits

LogitsProcessor: TypeAlias = Callable[[Int[Tensor, "_ _"], Float[Tensor, "_ _"]], Float[Tensor, "_ _"]]
StoppingCriterion: TypeAlias = Callable[[Int[Tensor, "_ _"], PyTree], Bool[Tensor, "_"] | bool]


def processor(process: LogitsProcessor | Sequence[LogitsProcessor]) -> Processor:
    """Adapt a transformers `LogitsProcessor`, or a list of them.

    It is called for each live row alone, without padding. For one that needs the whole batch, use
    `generate(logits_processor=...)`. If it remembers nothing, mark it with `fd.rowwise` before you adapt it.

    >>> from transformers import TopKLogitsWarper
    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.hf.processor(TopKLogitsWarper(1))(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[2.0, -inf, -inf]]
    """
    return RowProcessor(_as_list(process, "process"))


def stop(criteria: StoppingCriterion | Sequence[StoppingCriterion]) -> Stop:
    """Adapt a transformers `StoppingCriteria`, or a list of them. It sees each row alone, as in `processor`.

    >>> from transformers import MaxLengthCriteria
    >>> state = fd.init(counter, [[0]], max_new_tokens=9, stop=fd.hf.stop(MaxLengthCriteria(3)))
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter), state))
    [[1, 2]]
    """
    return RowStop(_as_list(criteria, "criteria"))


def _as_list(given: object, name: str) -> tuple[Any, ...]:
    items = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, items)):
        raise DecodeError(f"`{name}` must be callable, or a list of callables; got {given!r:.60}.")
    return items


def _rows(state: State) -> list[Int[Tensor, "1 _"]]:
    require_values(state.new_ids, "An adapted transformers object")
    return [tokens[tokens >= 0][None] for tokens in history(state)]


@dataclass(frozen=True)
class RowProcessor:
    processors: tuple[LogitsProcessor, ...]

    @property
    def rowwise_if(self) -> tuple[object, ...]:
        return self.processors  # some of transformers' remember their calls

    def __call__(self, logits: Logits, state: State) -> Logits:
        rows = zip(_rows(state), logits.clone().split(1), state.finished.tolist(), strict=True)
        return torch.cat([scores if done else _applied(self.processors, ids, scores) for ids, scores, done in rows])


@dataclass(frozen=True)
class RowStop:
    criteria: tuple[StoppingCriterion, ...]

    @property
    def rowwise_if(self) -> tuple[object, ...]:
        return self.criteria

    def __call__(self, state: State) -> Bool[Tensor, "batch"]:
        return torch.cat([_met(self.criteria, ids, None) for ids in _rows(state)])


def batch_processor(processors: LogitsProcessor | Sequence[LogitsProcessor], prompt_width: int) -> Processor:
    """A processor that calls these as `generate` does: on the padded batch, with `prompt_width` prompt columns."""
    processors = _as_list(processors, "logits_processor")
    return lambda logits, state: _applied(processors, _padded(state, prompt_width), logits)


def batch_stop(
    criteria: StoppingCriterion | Sequence[StoppingCriterion], prompt_width: int, scores: Callable[[], PyTree]
) -> Stop:
    """A stop that calls these on the padded batch. `scores` gives the scores so far, if they are kept."""
    criteria = _as_list(criteria, "stopping_criteria")
    return lambda state: _met(criteria, _padded(state, prompt_width), scores())


def _padded(state: State, prompt_width: int) -> Int[Tensor, "batch length"]:
    """`state.ids`, with each live row's last token in the last column, although a draft may have left it behind."""
    behind = (state.new_ids.shape[1] - state.new_length).masked_fill(state.finished, 0)
    columns = torch.arange(-prompt_width, state.new_ids.shape[1], device=behind.device)
    columns = columns + state.prompt.ids.shape[1] - behind[:, None]
    return take_columns(state.ids, columns).where(columns >= 0, state.pad)


def _applied(processors: tuple[LogitsProcessor, ...], ids: Int[Tensor, "batch length"], scores: Logits) -> Logits:
    for process in processors:
        scores = process(ids, scores)
    return scores


def _met(
    criteria: tuple[StoppingCriterion, ...], ids: Int[Tensor, "batch length"], scores: PyTree
) -> Bool[Tensor, "batch"]:
    met = ids.new_zeros(len(ids), dtype=torch.bool)
    for criterion in criteria:
        met = met | criterion(ids, scores)  # an older criterion gives one bool for all rows
    return met
