"""The states of recurrent and convolution layers, with a short history for rewinds."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

import torch
from jaxtyping import Shaped
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from fdecode.core.base.shapes import take_columns
from fdecode.extend import state_dataclass, static

LONGEST_HISTORY = 64  # recording keeps a whole state for each token, so a longer query is a prefill
# Older versions of transformers record no states. A rewind then recomputes, and so do several tokens at once.
KEEPS_HISTORY = "recurrent_states_to_keep" in inspect.signature(LinearAttentionLayer.activate_past_recording).parameters


@state_dataclass
class Recurrent:
    """Keyed by layer and by state within it. Axis 1 is time, and reaches `history` tokens further back than needed."""

    inputs: dict[tuple[int, int], Shaped[Tensor, "_batch _time _channels"]]
    states: dict[tuple[int, int], Shaped[Tensor, "_batch _time ..."]]
    history: int = static()
    longest_query: int = static()

    def crop(self, back: list[int]) -> Recurrent:
        def earlier(tensor: Shaped[Tensor, "batch _ ..."]) -> Shaped[Tensor, "batch _ ..."]:
            first = self.history - torch.tensor(back, device=tensor.device)[:, None]
            return take_columns(tensor, first + torch.arange(tensor.shape[1] - self.history, device=tensor.device))

        return Recurrent(
            {key: earlier(tensor) for key, tensor in self.inputs.items()},
            {key: earlier(tensor) for key, tensor in self.states.items()},
            0,
            self.longest_query,
        )

    def restore(self, layers: Mapping[int, LinearAttentionLayer]) -> None:
        """Give fresh layers copies of the latest states: transformers updates them in place."""
        for (index, part), inputs in self.inputs.items():
            layer = layers[index]
            layer.conv_states[part] = inputs[:, self.history :].mT.clone(memory_format=torch.contiguous_format)
            layer.conv_kernel_size[part] = inputs.shape[1] - self.history
            layer.is_conv_states_initialized[part] = layer.has_previous_state[part] = True
            layer.dtype, layer.device = inputs.dtype, inputs.device
        for (index, part), states in self.states.items():
            layer = layers[index]
            layer.recurrent_states[part] = states[:, -1].clone()
            layer.is_recurrent_states_initialized[part] = layer.has_previous_state[part] = True


def collect(
    layers: Mapping[int, LinearAttentionLayer], history: int, start: Recurrent | None, *, resumes: bool
) -> Recurrent:
    """What the layers hold after a call in which they recorded at least `history` tokens.

    `start` is what they held before, if the history reaches back that far. Mamba overwrites its own record of that.
    """
    parts = [(index, part, layer) for index, layer in layers.items() for part in range(layer.number_of_states)]
    recurrent = [(index, part, layer) for index, part, layer in parts if layer.is_recurrent_states_initialized[part]]
    if history and any(len(layer.recurrent_states_history[part]) < history for _, part, layer in recurrent):
        history = 0  # this model does not record
    inputs, states = {}, {}
    for index, part, layer in parts:
        if layer.is_conv_states_initialized[part]:
            seen = layer.conv_states[part]
            missing = layer.conv_kernel_size[part] + history - seen.shape[-1]  # crops when it is negative
            inputs[index, part] = torch.nn.functional.pad(seen, (missing, 0)).mT
    for index, part, layer in recurrent:
        past, latest = layer.recurrent_states_history[part][-history:] if history else [], layer.recurrent_states[part]
        if past and start is not None:
            past = [start.states[index, part][:, -1], *past[1:]]
        states[index, part] = torch.stack([*past, latest], dim=1) if past else latest[:, None]
    return Recurrent(inputs, states, history, LONGEST_HISTORY if resumes else 1)
