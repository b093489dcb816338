"""What makes a token the same as another: all that the model is given for it."""

import hashlib
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fdecode.core.base.pytrees import tensors_in
from fdecode.core.base.shapes import take_columns
from fdecode.core.state.embeds import embedded_parts
from fdecode.core.state.media import Later, Media, has_later
from fdecode.core.state.routing import hash_of, routing_at
from fdecode.core.state.state import State

_known: WeakKeyDictionary[Later, int] = WeakKeyDictionary()  # an episode's images are hashed once, not at every turn


def kinds_of_input(state: State) -> Hashable:
    """Tokens can be compared only between states that agree in this."""
    positions = state.prompt.positions
    return tuple(sorted(state.prompt.types)), None if positions is None else positions.shape[2]


def token_identities(state: State, index: Int[Tensor, "batch n"]) -> Int[np.ndarray, "batch n features"]:
    """For each row's tokens at these indices: the id, the types, the given positions and a hash of the embedding.

    A later image's hash stands in that last place. If the state's experts are replayed, a hash of those too.
    """
    prompt, columns = state.prompt, state.prompt.columns_of(index)
    features = [take_columns(state.ids, columns), torch.zeros_like(index)]
    features += [take_columns(prompt.types[name], columns) for name in sorted(prompt.types)]
    features += () if prompt.positions is None else prompt.positions_of(index).unbind(2)
    identities = torch.stack(features, dim=2).cpu().numpy()
    for part in embedded_parts(state):
        slots, origins = part.slots(state, index), part.origin.tolist()
        embeds, places = part.embeds.detach().cpu(), slots.tolist()
        for row, column in (slots >= 0).nonzero().tolist():
            # Equal values are not enough for autograd: each must get its own gradient.
            source = repr((id(part.embeds), origins[row])).encode() if part.embeds.requires_grad else b""
            identities[row, column, :2] = np.frombuffer(_digest(embeds[row, places[row][column]], source), np.int64)
    if has_later(prompt.media):
        _mark_later_media(identities, 2 + len(prompt.types), prompt.media, index.cpu().numpy())
    if not state.record.replays or state.record.routing is None:
        return identities
    return np.dstack([identities, hash_of(routing_at(state.record.routing, index))])


def _mark_later_media(
    identities: Int[np.ndarray, "batch n _"], positions: int, media: Sequence[Media], index: Int[np.ndarray, "batch n"]
) -> None:
    """From a later image on, the features from `positions` on follow from the others, and may not be known yet."""
    for own, row, at in zip(identities, media, index, strict=True):
        for later in row.later:
            own[at >= later.start, positions:] = 0
            if (inside := (at >= later.start) & (at < later.end)).any():
                if later not in _known:
                    digests = [(name, _digest(each)) for name, each in sorted((later.inputs | later.types).items())]
                    _known[later] = hash((later.end - later.start, *digests))
                own[inside, 1] = _known[later]


def row_contexts(state: State) -> list[Hashable]:
    """For each row, all that the model is given for the row as a whole."""
    prompt, encoder, rows = state.prompt, state.prompt.encoder, range(state.batch_size)
    inputs = dict(prompt.inputs)
    if encoder is not None:  # outputs have no version if the user gave them
        inputs |= {"encoder": encoder.inputs, "encoder_outputs": None if encoder.version else encoder.outputs}
    entries = [(name, tensor.split(1)) for name in sorted(inputs) for tensor in tensors_in(inputs[name])]
    # A list among the options may mean something else for each place in the batch.
    by_place = any(isinstance(value, list | tuple) for _, value in prompt.options)
    common = kinds_of_input(state), repr(sorted(map(repr, prompt.options)))
    blocks = [0] * len(rows) if prompt.block_length is None else prompt.block_length.tolist()
    media = {each: _media_identity(each) for each in set(prompt.media)}
    digests = [[(name, _digest(each[row])) for name, each in entries] for row in rows]
    return [
        (common, by_place and row + 1, blocks[row], *digests[row], *(media[prompt.media[row]] if media else ()))
        for row in rows
    ]


def _media_identity(media: Media) -> list[Hashable]:
    if media.together is not None:
        return [(media.together.name, media.together.place)]
    # A mask ends in equal entries, as many as its prompt happened to have tokens there.
    changes = {name: (mask != mask[-1]).view(len(mask), -1).any(1).nonzero() for name, mask in media.masks.items()}
    masks = {name: media.masks[name][: 1 + (int(at[-1]) + 1 if len(at) else 0)] for name, at in changes.items()}
    return [(name, _digest(each)) for name, each in sorted((media.inputs | masks).items())]


def _digest(tensor: Shaped[Tensor, "..."], salt: bytes = b"") -> bytes:
    values = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return hashlib.blake2b(
        repr((tensor.dtype, tensor.shape)).encode() + salt + values.tobytes(), digest_size=16
    ).digest()
