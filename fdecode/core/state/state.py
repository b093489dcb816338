"""The state of a batch being decoded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve, mark_dynamic, own_fields, state_dataclass, static
from fdecode.core.base.shapes import first_columns, resize_token_type_ids
from fdecode.core.base.tables import text_table
from fdecode.core.base.tracing import is_readable, on_host
from fdecode.core.cache.cache import Cache
from fdecode.core.cache.slots import Index
from fdecode.core.model.model import Model
from fdecode.core.model.serials import process_serial
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.media import MediaKinds, media_kinds
from fdecode.core.state.per_token import INSERTED, RAW
from fdecode.core.state.prompt import Prompt
from fdecode.core.state.record import Record
from fdecode.core.state.tracks import Tracked

ENDLESS = 2**62  # a budget that cannot overflow as it grows


class Finish(IntEnum):
    """Why a row ended. When one token gives several reasons, the greatest counts.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=5, eos_token_id=1), [1])
    >>> fd.Finish(int(state.finish_reason)).name
    'EOS'
    """

    NONE = 0
    LENGTH = 1
    STOP = 2
    EOS = 3
    FAILED = 4


@runtime_checkable
class Stop(Protocol):
    """Any function from a state to a bool for each row, given to `init` or `with_stop`. It is asked at every token."""

    def __call__(self, state: State, /) -> Bool[Tensor, "batch"]: ...


@dataclass(frozen=True)
class Limits:
    """What the model can take. A state carries them, since `next_turn` is given no model."""

    prompt_vocab_size: int
    max_positions: int | None
    media: MediaKinds

    def check_length(self, length: Int[Tensor, "batch"], budget: Int[Tensor, "batch"]) -> None:
        if self.max_positions is None or not is_readable(budget) or not is_readable(length):
            return
        row = int((length + budget.clamp(max=2**60)).argmax())
        prompt, new = int(length[row]), int(budget[row])
        if prompt + new > self.max_positions:
            raise DecodeError(
                f"A prompt of {prompt} tokens plus `max_new_tokens` of {new} makes {prompt + new}, but the model has "
                f"{self.max_positions} positions. Shorten one of them."
            )


def limits_of(model: Model) -> Limits:
    return Limits(model.parts.prompt_vocab_size or model.vocab_size, model.max_positions, media_kinds(model))


@state_dataclass
class State:
    """A batch of rows: their prompts, what has been generated, and the model's cache. `init` makes one.

    It never changes: every function returns a new one, and the old one stays good. Do not write into its tensors.

    >>> state = fd.append(fd.init(counter, [[7, 8]], max_new_tokens=2), [9])
    >>> state.ids.tolist(), state.new_ids.tolist(), state.finished.tolist()
    ([[7, 8, 9]], [[9]], [False])
    >>> state
    State(batch_size=1, finished=0, logits=False, cache=False)
      row  prompt  new  left  end  new ids
        0       2    1     1    -  9

    Attributes:
        new_ids: The completions, left-aligned and filled with the pad id.
        new_length: How many new tokens each row has.
        max_new_tokens: How many it may have.
        finish_reason: Each row's `Finish`.
        logits: The model's raw scores for the next token, 0 in finished rows. None until `forward`.
        record: What `init(record=...)` asked for.
        extras: The tensors of `with_extras`.
        stop: The `Stop` that `init` or `with_stop` was given, or None.
        cache: Opaque. It belongs to one set of weights.
    """

    prompt: Prompt
    new_ids: Int[Tensor, "batch new"]
    new_length: Int[Tensor, "batch"]
    max_new_tokens: Int[Tensor, "batch"]
    finish_reason: Int[Tensor, "batch"]
    key: Int[Tensor, "batch 2"]
    endings: Int[Tensor, "ids"]  # the `Finish` that each id causes; the last entry is for ids outside the vocabulary
    pad: Int[Tensor, ""]
    record: Record
    extras: Mapping[str, Shaped[Tensor, "batch ..."]]
    limits: Limits = static()
    stop: Stop | None = static()
    logits: Float[Tensor, "batch vocab"] | None = None
    cache: Cache | None = None
    logits_version: WeightsVersion | None = static(None)  # of the weights that gave the logits, if a model did

    @property
    def ids(self) -> Int[Tensor, "batch length"]:
        """The prompts, then the completions. On an encoder-decoder, the decoder's."""
        return torch.cat([self.prompt.ids, self.new_ids], dim=1)

    @property
    def mask(self) -> Bool[Tensor, "batch length"]:
        """Which columns of `ids` count."""
        return torch.cat([self.prompt.mask, self.new_mask], dim=1)

    @property
    def token_type_ids(self) -> Int[Tensor, "batch length"] | None:
        """The type of each column of `ids`, if the prompt had types."""
        types = self.prompt.types.get("token_type_ids")
        return None if types is None else resize_token_type_ids(types, self.prompt.ids.shape[1] + self.new_ids.shape[1])

    @property
    def new_mask(self) -> Bool[Tensor, "batch new"]:
        """Which columns of `new_ids` count."""
        return first_columns(self.new_length, self.new_ids.shape[1])

    @property
    def inserted_mask(self) -> Bool[Tensor, "batch new"]:
        """Which columns of `new_ids` `insert` put in."""
        inserted = self.record.per_token.get(INSERTED)
        return torch.zeros_like(self.new_ids, dtype=torch.bool) if inserted is None else inserted

    @property
    def generated_mask(self) -> Bool[Tensor, "batch new"]:
        """Which columns of `new_ids` the model chose: the loss mask.

        It leaves out padding and what `insert` put in. If "logprobs" are recorded, it also leaves out the tokens that
        have none, since they were appended without logits.
        """
        inserted, raw, mask = self.record.per_token.get(INSERTED), self.record.per_token.get(RAW), self.new_mask
        mask = mask if inserted is None else mask & ~inserted
        return mask if raw is None else mask & ~raw.isnan()

    @property
    def tracks(self) -> dict[str, Tracked]:
        """What each function of `init(track=...)` gave for each new token, as `[batch, new, ...]`."""
        return {tracker.name: tracker.read(self.record.per_token) for tracker in self.record.trackers}

    @property
    def length(self) -> Int[Tensor, "batch"]:
        """How many tokens each row has, its prompt included."""
        return self.prompt.length + self.new_length

    @property
    def finished(self) -> Bool[Tensor, "batch"]:
        """Which rows have ended, for any reason."""
        return self.finish_reason.bool()

    @property
    def batch_size(self) -> int:
        """How many rows it has."""
        return self.new_length.shape[0]

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""
        return self.endings.shape[0] - 1

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        return self.new_length.device

    @property
    def state(self) -> State:
        """Itself. The loops take anything with `.finished` and `.state`."""
        return self

    def __copy__(self) -> State:
        return self

    def __getstate__(self) -> tuple[int, dict[str, object]]:
        return process_serial(), own_fields(self) | {"cache": self.cache and self.cache.compact()}

    def __setstate__(self, pickled: tuple[int, dict[str, object]]) -> None:
        """Another process cannot tell whether its weights are those that made the cache, so it recomputes that."""
        process, fields = pickled
        self.__dict__.update(fields if process == process_serial() else fields | {"cache": None})

    def __repr__(self) -> str:
        if not isinstance(self.new_length, Tensor) or self.new_length.ndim != 1 or not is_readable(self.new_length):
            return "State(<under a transform>)"
        return _summary(self)


class Result(NamedTuple):
    """Of running a model: the logits of each row's wanted tokens or its last, and the state with its new cache."""

    logits: Float[Tensor, "_batch ... _vocab"] | None  # None if a limit on the tokens came first
    state: State
    places: Int[Tensor, "_batch _wanted"] | None = None  # on the host: of the wanted logits, if those are one table

    def by_row(self) -> Result:
        """With its logits as `[batch, wanted, vocab]`."""
        if self.logits is None or self.places is None:
            return self
        own = Index(self.places.flatten().tolist()).select(self.logits)
        return Result(own.unflatten(0, self.places.shape), self.state)


def with_results_of(state: State, ran: State) -> State:
    """The state with the cache and the routing of another, which has run its first tokens."""
    record = evolve(state.record, routing=ran.record.routing) if "experts" in state.record.kinds else state.record
    return evolve(state, cache=ran.cache and evolve(ran.cache, pending=None), record=record)


def _summary(state: State) -> str:
    """A line on the whole state, and a table of its first rows."""
    rows, logprobs = slice(16), state.record.raw_logprobs
    names = {"record": sorted(state.record.kinds), "tracks": list(state.tracks), "extras": sorted(state.extras)}
    facts = [f"batch_size={state.batch_size}", f"finished={int(state.finished.sum())}"]
    facts += [f"logits={state.logits is not None}", f"cache={state.cache is not None}"]
    facts += [f"{field}={values}" for field, values in names.items() if values]
    lengths = state.new_length[rows].tolist()
    columns: dict[str, Sequence[object]] = {
        "row": range(len(lengths)),
        "prompt": state.prompt.length[rows].tolist(),
        "new": lengths,
        "left": ["any" if n > ENDLESS // 2 else n for n in (state.max_new_tokens - state.new_length)[rows].tolist()],
        "end": [Finish(reason).name.lower() if reason else "-" for reason in state.finish_reason[rows].tolist()],
    }
    if logprobs is not None:
        columns["logprob"] = [f"{total:.2f}" for total in logprobs[rows].sum(1).tolist()]
    columns["new ids"] = [_brief(ids[:n]) for ids, n in zip(state.new_ids[rows].tolist(), lengths, strict=True)]
    more = [f"and {state.batch_size - len(lengths)} more rows"] if state.batch_size > len(lengths) else []
    return "\n  ".join([f"State({', '.join(facts)})", *text_table(columns), *more])


def _brief(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids if len(ids) <= 8 else [*ids[:4], "...", *ids[-3:]]))


def logits_of(state: State) -> Float[Tensor, "batch vocab"]:
    """Those of a state that has been through `forward`."""
    assert state.logits is not None
    return state.logits


def zero_finished(logits: Float[Tensor, "batch vocab"], state: State) -> Float[Tensor, "batch vocab"]:
    """The logits as a state holds them. On the host, only finished rows are touched."""
    if not on_host(logits):
        return logits.masked_fill(state.finished[:, None], 0)
    return logits.index_fill(0, state.finish_reason.nonzero()[:, 0], 0) if any(state.finish_reason.tolist()) else logits


def mark_sizes(state: State) -> None:
    """`mark_dynamic` for what has a batch or a length."""
    per_row = (state.new_ids, state.new_length, state.max_new_tokens, state.finish_reason, state.key)
    mark_dynamic((per_row, state.prompt, state.record, state.extras, state.cache))


def inserted_count(state: State) -> Int[Tensor, "batch"] | int:
    """How many of each row's new tokens were inserted. Its `max_new_tokens` has grown by as many."""
    inserted = state.record.per_token.get(INSERTED)
    return 0 if inserted is None else inserted.sum(1)


def check_state(state: object) -> None:
    """Raise a `DecodeError` unless `state` is a `State`.

    >>> fd.extend.check_state([[1, 2]])
    Traceback (most recent call last):
    fdecode.DecodeError: `state` must be an `fd.State`, got list. Make one with `fd.init`.
    """
    if not isinstance(state, State):
        advice = "Pass its `.state`." if hasattr(state, "state") else "Make one with `fd.init`."
        raise DecodeError(f"`state` must be an `fd.State`, got {type(state).__name__}. {advice}")


def check_runnable(state: State) -> None:
    check_state(state)
    if state.prompt.stripped:
        raise DecodeError(
            "This `state` holds only tokens, as from `fd.extend.tokens_only` or `to_host`, or in a beam search's "
            "scorer. No model can run it. Use the state that it was made from."
        )


def check_stop(stop: object) -> None:
    if stop is not None and not callable(stop):
        raise DecodeError(f"`stop` must be a function from a state to a bool for each row, got {stop!r}.")


def finish_reasons_by_id(eos: Int[Tensor, "eos"], vocab_size: int) -> Int[Tensor, "ids"]:
    """The `endings` of a state with these eos ids."""
    ids = torch.arange(vocab_size + 1, device=eos.device)
    return ((ids[:, None] == eos).any(1) * int(Finish.EOS)).where(ids < vocab_size, int(Finish.FAILED))
