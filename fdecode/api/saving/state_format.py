"""A state as named tensors and a JSON header: the format that docs/saving.md describes.

The names belong to the format. When the classes in `core` change, change the translation here, never the names.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.pytrees import Tensors, evolve, tensors_in
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.inputs.media import assign_to_rows
from fdecode.core.model.model import ModelInputs
from fdecode.core.ops.tracking import with_tracks
from fdecode.core.public import DecodeError, Model, State, Stop
from fdecode.core.state.media import Later, Media, fit_one_call, joined_inputs
from fdecode.core.state.per_token import BANNED, EMBEDDED, EMBEDS, INSERTED, PROCESSED, RAW
from fdecode.core.state.prompt import EncoderState, Prompt, leading_index
from fdecode.core.state.record import Record, Support, for_experts_of, gathered, record_kinds, spread_out
from fdecode.core.state.state import finish_reasons_by_id, limits_of
from fdecode.core.state.support import support_from
from fdecode.core.state.tracks import TrackFn
from fdecode.extend import eos_mask

VERSIONS = ("1", "1.1", "2", "3", "4")
Header: TypeAlias = dict[str, Any]  # as JSON has it

# The name in the file, and the field that it is today.
_STATE = {name: name for name in ("new_ids", "new_length", "max_new_tokens", "finish_reason", "key")}
_PROMPT = {"prompt_ids": "ids", "prompt_length": "length"}
_OPTIONAL = {name: name for name in ("embeds", "embeds_length", "positions", "block_length")}
_RECORDED = {"raw_logprobs": RAW, "processed_logprobs": PROCESSED, "banned": BANNED}
_ON_DEMAND = {"inserted": INSERTED, "new_embeds": EMBEDS, "new_embedded": EMBEDDED}


def version_of(tensors: Tensors) -> str:
    """The earliest that has all of these, so that a reader which would pass over some refuses the file."""
    if any(name.startswith("later_media/") for name in tensors):
        return "4"
    if tensors.keys() & {"support", "routing"}:
        return "3"
    if any(name in (*_ON_DEMAND, "embeds_index") or name.startswith("track/") for name in tensors):
        return "2"
    return "1.1" if _has_row_media(tensors) else "1"


def _has_row_media(tensors: Tensors) -> bool:
    return any(name.startswith(("row_media/", "row_masks/")) for name in tensors)


def to_format(model: Model, state: State) -> tuple[Tensors, Header]:
    prompt, encoder = state.prompt, state.prompt.encoder
    inputs, options = _split(prompt.inputs | dict(prompt.options))
    encoder_inputs, encoder_options = _split(encoder.inputs if encoder else {})
    groups = {
        "types": {name: types[:, :-1] for name, types in prompt.types.items()},
        "new_types": {name: types[:, -1] for name, types in prompt.types.items()},
        **_media_groups(model, prompt.media),
        **_later_groups(prompt.media),
        "inputs": inputs,
        "encoder_inputs": encoder_inputs,
        "extras": state.extras,
    }
    tensors = {
        **{name: getattr(state, field) for name, field in _STATE.items()},
        **{name: getattr(prompt, field) for name, field in (_PROMPT | _OPTIONAL).items()},
        **_per_token_tensors(state.record),
        "support": support_from(state),
        "routing": state.record.routing,
        "embeds_index": _later_embeds_index(prompt),
        **{f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()},
        "eos_ids": eos_mask(state).nonzero().flatten(),
        "pad_id": state.pad,
        # What the model's own encoder made, it can make again.
        "encoder_output": tensors_in(encoder.outputs)[0] if encoder and encoder.version is None else None,
    }
    header = {
        "vocab_size": state.vocab_size,
        "record": sorted(state.record.kinds),
        "has_stop": state.stop is not None,
        "options": options,
        "encoder_options": encoder_options if encoder else None,
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}, header


def _per_token_tensors(record: Record) -> Tensors:
    """Marks that no token has are left out, so that an earlier version may hold the state."""
    values = spread_out(record)
    unused = [INSERTED] if INSERTED in values and not values[INSERTED].any() else []
    unused += [EMBEDS, EMBEDDED] if EMBEDDED in values and not values[EMBEDDED].any() else []
    names = {entry: name for name, entry in (_RECORDED | _ON_DEMAND).items()}
    return {names.get(entry, entry): tensor for entry, tensor in values.items() if entry not in unused}


def _later_embeds_index(prompt: Prompt) -> Int[Tensor, "batch embedded"] | None:
    """None if the embeddings stand only for each row's first `embeds_length` tokens."""
    if prompt.embeds is None or prompt.embeds_index is None or prompt.embeds_length is None:
        return None
    return (
        None if prompt.embeds_index.equal(leading_index(prompt.embeds, prompt.embeds_length)) else prompt.embeds_index
    )


def _media_groups(model: Model, media: Sequence[Media]) -> dict[str, Tensors]:
    """Row by row, or as one batch if the rows' cannot be told apart."""
    if any(each.together for each in media):
        if fit_one_call(media, model.signature) and not any(each.masks for each in media):
            return {"media": joined_inputs(media)}
        raise DecodeError(
            "The media of this `state` cannot be told apart from those of other rows that `init` was given, which the "
            "file would have to hold too. Save all those rows, in their order, or give each row its own `init`."
        )
    groups = {f"row_media/{row}": each.inputs for row, each in enumerate(media)}
    return groups | {f"row_masks/{row}": each.masks for row, each in enumerate(media)}


def _later_groups(media: Sequence[Media]) -> dict[str, Tensors]:
    return {
        f"later_media/{row}/{number}": later.inputs | later.types | {"span": torch.tensor([later.start, later.end])}
        for row, own in enumerate(media)
        for number, later in enumerate(own.later)
    }


def _with_later_media(prompt: Prompt, tensors: Tensors) -> Prompt:
    if not (tensors := _group(tensors, "later_media")):
        return prompt
    media = list(prompt.media or [Media()] * len(prompt.length))
    for row, number in sorted({tuple(map(int, name.split("/")[:2])) for name in tensors}):
        inputs = _group(tensors, f"{row}/{number}")
        types = {name: inputs.pop(name).cpu() for name in [*inputs] if name.endswith("token_type_ids")}
        start, end = inputs.pop("span").tolist()
        media[row] = evolve(media[row], later=(*media[row].later, Later(inputs, types, start, end)))
    return evolve(prompt, media=tuple(media))


def _with_media(model: Model, prompt: Prompt, tensors: Tensors) -> Prompt:
    rows = range(len(prompt.length))
    if _has_row_media(tensors):
        media = tuple(Media(_group(tensors, f"row_media/{row}"), _group(tensors, f"row_masks/{row}")) for row in rows)
        return evolve(prompt, media=media)
    # Version 1 may have `media_counts`, but they were a guess, so the rows' shares are found again.
    return evolve(prompt, media=assign_to_rows(model, prompt, _group(tensors, "media"), [{} for _ in rows]))


def _split(inputs: ModelInputs) -> tuple[Tensors, Header]:
    """The tensors, and the plain values."""
    for name, value in inputs.items():
        if not isinstance(value, Tensor | int | float | str):
            raise DecodeError(f"The input `{name}` is a {type(value).__name__}. To save it, give `init` a tensor.")
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in inputs.items() if name not in tensors}


def from_format(model: Model, tensors: Tensors, header: Header, stop: Stop | None) -> State:
    """The state, whose encoder has not run yet, without its tracks."""
    per_token = {entry: tensors[name] for name, entry in (_RECORDED | _ON_DEMAND).items() if name in tensors}
    support = Support.of(tensors["support"]) if "support" in tensors else None
    record = Record(record_kinds(model, header["record"]), support=support, routing=tensors.get("routing"))
    return State(
        **{field: tensors[name] for name, field in _STATE.items()},  # pyright: ignore[reportArgumentType]
        prompt=_with_later_media(_with_media(model, _prompt(tensors, header), tensors), tensors),
        endings=finish_reasons_by_id(tensors["eos_ids"], model.vocab_size),
        pad=tensors["pad_id"],
        record=gathered(for_experts_of(model, record), per_token),
        extras=_group(tensors, "extras"),
        limits=limits_of(model),
        stop=stop,
    )


def with_saved_tracks(state: State, tensors: Tensors, track: Mapping[str, TrackFn]) -> State:
    """The state with these functions, and what the file holds for them."""
    saved = {name: tensor for name, tensor in tensors.items() if name.startswith("track/")}
    if (names := sorted({name.split("/", 2)[2] for name in saved})) != sorted(track):
        raise DecodeError(
            "A file cannot hold functions, so `track=` must give one for each of the saved state's tracks, "
            f"{names!r:.200}; got {sorted(track)}."
        )
    record = with_tracks(state, track).record
    for tracker in record.trackers:
        own = {entry: tensor.shape for entry, tensor in saved.items() if entry.split("/", 2)[2] == tracker.name}
        if own != {entry: record.per_token[entry].shape for entry in tracker.entries}:
            raise DecodeError(f"The track {tracker.name!r} was saved with other fields or shapes than `track=` gives.")
    return evolve(state, record=evolve(record, per_token=record.per_token | saved))


def _prompt(tensors: Tensors, header: Header) -> Prompt:
    fields: dict[str, PyTree] = {field: tensors[name] for name, field in _PROMPT.items()}
    fields |= {field: tensors.get(name) for name, field in _OPTIONAL.items()}
    if fields["embeds"] is not None:
        fields["embeds_index"] = tensors.get("embeds_index", leading_index(fields["embeds"], fields["embeds_length"]))
    types, new_types = _group(tensors, "types"), _group(tensors, "new_types")
    if header["encoder_options"] is not None:
        inputs = _group(tensors, "encoder_inputs") | header["encoder_options"]
        fields["encoder"] = EncoderState(inputs, tensors.get("encoder_output"), None)
    return Prompt(
        **fields,
        types={name: torch.cat([types[name], new_types[name][:, None]], dim=1) for name in types},
        inputs=_group(tensors, "inputs"),
        origin=torch.arange(len(fields["ids"]), device=fields["ids"].device),
        options=tuple(header["options"].items()),
    )


def _group(tensors: Tensors, group: str) -> Tensors:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensors[name] for name in sorted(tensors) if name.startswith(prefix)}
