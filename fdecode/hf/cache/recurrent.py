"""Recurrent states, in and out of transformers' own cache layers, for a padded call."""

import inspect
from collections.abc import Mapping

import torch
from jaxtyping import Shaped
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from fdecode.core.cache.checkpoints import States

# Older versions of transformers record no states, so several tokens at once run their whole row again.
KEEPS_HISTORY = "recurrent_states_to_keep" in inspect.signature(LinearAttentionLayer.activate_past_recording).parameters


def restore(layers: Mapping[int, LinearAttentionLayer], states: States) -> None:
    """Give fresh layers these states, which they will update in place."""
    for (index, kind, part), state in states.items():
        layer = layers[index]
        layer.has_previous_state[part] = True
        if kind == "conv":
            layer.conv_states[part], layer.is_conv_states_initialized[part] = state, True
            layer.conv_kernel_size[part], layer.dtype, layer.device = state.shape[-1], state.dtype, state.device
        else:
            layer.recurrent_states[part], layer.is_recurrent_states_initialized[part] = state, True


def collect(layers: Mapping[int, LinearAttentionLayer], history: int) -> list[States]:
    """Their states after the last position, and after each of `history` before it if they have recorded those."""
    scans = [
        (layer, part)
        for layer in layers.values()
        for part, is_set in layer.is_recurrent_states_initialized.items()
        if is_set
    ]
    if history and any(len(layer.recurrent_states_history[part]) <= history for layer, part in scans):
        history = 0  # this model does not record
    found = [_states(layers, back) for back in range(history + 1)]
    return found if found[0] else []


def _states(layers: Mapping[int, LinearAttentionLayer], back: int) -> States:
    """In the order of their names."""
    states: States = {}
    for index, layer in layers.items():
        for part in (part for part, is_set in layer.is_conv_states_initialized.items() if is_set):
            states[index, "conv", part] = last_inputs(layer.conv_states[part], layer.conv_kernel_size[part], back)
        for part in (part for part, is_set in layer.is_recurrent_states_initialized.items() if is_set):
            states[index, "scan", part] = (
                layer.recurrent_states_history[part][-back] if back else layer.recurrent_states[part]
            )
    return states


def last_inputs(seen: Shaped[Tensor, "rows channels _"], size: int, back: int) -> Shaped[Tensor, "rows channels _"]:
    """A convolution's state, `back` tokens before the last that it has seen. It keeps no others alive."""
    seen = seen[..., : seen.shape[-1] - back][..., -size:]
    return torch.constant_pad_nd(seen, (size - seen.shape[-1], 0)).contiguous()  # padding always copies
