"""Read the rows of states into plain Python values."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import StrEnum

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.public import Finish, State, last_tokens
from fdecode.core.state.identity import row_contexts
from fdecode.core.state.tracks import fields_of
from fdecode.extend import encoder_tokens
from fdecode.processors.tracks import TopLogprobs

EMBEDDING = -1  # in place of an id, for a part of a prompt that was given as embeddings
LOGPROB, SAMPLED = "log-probability", "log-probability as sampled"


class Kind(StrEnum):
    PROMPT = "prompt"
    NEW = "new"
    INSERTED = "inserted"


@dataclass(frozen=True, eq=False)
class Row:
    """The lists after `prompt` have an entry for each new token."""

    name: str
    notes: str  # why it ended, and those of its extras that are one number
    context: Hashable  # its images, its adapter or its encoder's input. Rows that differ in this share no token
    prompt: list[int]  # after the encoder's tokens, if it has any
    new: list[int]
    inserted: list[bool]
    generated: list[bool]
    figures: dict[str, list[float]]  # log-probabilities, and the tracks that are one number
    likeliest: list[list[tuple[int, float]]] | None  # ids and log-probabilities, from a track of `top_logprobs`

    def tokens(self) -> Iterator[tuple[int, Kind, int | None]]:
        """Each token's id, its kind, and its index among the figures if it has any."""
        yield from ((token, Kind.PROMPT, None) for token in self.prompt)
        for index, token in enumerate(self.new):
            yield token, Kind.INSERTED if self.inserted[index] else Kind.NEW, index if self.generated[index] else None


def rows_of(state: State, name: str) -> Iterator[Row]:
    figures = {key: values.tolist() for key, values in _figures_of(state).items()}
    extras = {key: values.flatten().tolist() for key, values in state.extras.items() if values.numel() == len(values)}
    top = next((track for track in state.tracks.values() if isinstance(track, TopLogprobs)), None)
    sources, lengths, new_lengths = encoder_tokens(state), state.length.tolist(), state.new_length.tolist()
    tokens, reasons = last_tokens(state, max(lengths, default=0)).cpu(), state.finish_reason.tolist()
    inserted, generated = state.inserted_mask.tolist(), state.generated_mask.tolist()
    for row, context in enumerate(row_contexts(state) if lengths else ()):
        own, start = tokens[row, tokens.shape[1] - lengths[row] :].tolist(), lengths[row] - new_lengths[row]
        source = [] if sources is None else [token for token in sources[row].tolist() if token >= 0]
        is_root = reasons[row] == Finish.LENGTH and not new_lengths[row]  # it was given no budget
        notes = [Finish(reasons[row]).name.lower()] if reasons[row] and not is_root else []
        yield Row(
            name=_row_name(name, row, state.batch_size),
            notes=", ".join(notes + [f"{key} {number(values[row])}" for key, values in extras.items()]),
            context=context,
            prompt=source + own[:start],
            new=own[start:],
            inserted=inserted[row],
            generated=generated[row],
            figures={key: values[row] for key, values in figures.items()},
            likeliest=top and _pairs(top.ids[row].tolist(), top.logprobs[row].tolist()),
        )


def _row_name(state_name: str, row: int, rows: int) -> str:
    if not state_name:
        return str(row)
    return state_name if rows == 1 else f"{state_name}/{row}"


def _figures_of(state: State) -> dict[str, Shaped[Tensor, "batch new"]]:
    """All that the state has one number of for each new token. A named tuple's field is "track.field"."""
    found: dict[str, Tensor] = {}
    for name, track in state.tracks.items():
        if isinstance(track, Tensor):
            found[name] = track
        elif not isinstance(track, TopLogprobs):
            found |= {f"{name}.{field}": values for field, values in zip(fields_of(type(track)), track, strict=True)}
    raw, sampled = state.record.raw_logprobs, state.record.processed_logprobs
    recorded = {} if raw is None else {LOGPROB: raw}
    if raw is not None and sampled is not None and not torch.equal(raw, sampled):
        recorded[SAMPLED] = sampled
    shape = state.new_ids.shape
    return recorded | {name: values.reshape(shape) for name, values in found.items() if values.shape[2:].numel() == 1}


def number(value: float) -> str:
    """Three digits, but every digit before the point."""
    return str(value) if isinstance(value, int) else f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:z.3g}"


def _pairs(ids: list[list[int]], logprobs: list[list[float]]) -> list[list[tuple[int, float]]]:
    return [list(zip(*each, strict=True)) for each in zip(ids, logprobs, strict=True)]
