"""Run a transformers model's recurrent layers, which it calls mixers, on a cache that changes nothing in place."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Shaped
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fdecode.core.base.torch_internals import PyTree
from fdecode.core.cache.checkpoints import Stack, StateName, States
from fdecode.core.forward.packed.recurrence import Mixed, Mixer
from fdecode.hf.cache.recurrent import last_inputs
from fdecode.hf.structure import cache_keyword_of, reads_attention_setting


@runtime_checkable
class Recurs(Protocol):
    def mix(self, inputs: Shaped[Tensor, "1 tokens ..."], mixer: Mixer) -> Mixed: ...


def is_mixer(layer: nn.Module) -> bool:
    """Whether it is an innermost layer that is given the cache, and is not attention."""
    if not isinstance(vars(layer).get("layer_idx"), int) or reads_attention_setting(layer):
        return False
    own, *inside = (cache_keyword_of(type(each)) for each in layer.modules())
    return own is not None and not any(inside)


def mixed(
    recurs: Recurs, layer: nn.Module, call: Callable[..., PyTree], /, *arguments: PyTree, **named: PyTree
) -> PyTree:
    """What a mixer gives for packed tokens. Its other arguments are masks for padding, of which there is none."""
    inputs = arguments[0] if arguments else named[_first_parameter(type(layer))]
    keyword = str(cache_keyword_of(type(layer)))

    def mixer(
        rows: Shaped[Tensor, "rows n ..."], before: Stack | None, backs: Sequence[int], recorded: int
    ) -> tuple[Mixed, list[States]]:
        cache = MixerCache(before, recorded)
        # Mamba's path for one token writes into a state that autograd has saved.
        copies = torch.is_grad_enabled() and before is not None and rows.shape[1] == 1
        with saved_tensors_hooks(_copy_unless_weight, lambda saved: saved) if copies else nullcontext():
            outputs = call(rows, **{keyword: cache})
        return [outputs] if isinstance(outputs, Tensor) else list(outputs), list(map(cache.states, backs))

    outputs = recurs.mix(inputs, mixer)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@functools.cache
def _first_parameter(kind: type[nn.Module]) -> str:
    return list(inspect.signature(kind.forward).parameters)[1]


def _copy_unless_weight(saved: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
    return saved.detach().clone() if saved.ndim > 2 else saved.detach()


class MixerCache:
    """All that a mixer asks of transformers' `Cache`. It is given copies, since some write into them."""

    def __init__(self, before: Stack | None, recorded: int) -> None:
        self.before, self.recorded = before, recorded
        self.inputs: dict[StateName, tuple[Shaped[Tensor, "_rows _channels _n"], int]] = {}  # with the kernel's size
        self.scans: dict[StateName, Sequence[Shaped[Tensor, "_rows ..."]]] = {}  # the latest last

    def is_recording_past(self, layer_idx: int) -> bool:
        """This keeps a convolution off its path that writes in place."""
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self.recorded

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self.before is not None

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Shaped[Tensor, "rows channels size"] | None:
        return self.before and self.before.copy_of((layer_idx, "conv", state_idx))

    def update_conv_state(
        self,
        new: Shaped[Tensor, "rows channels n"],
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **_: object,
    ) -> Shaped[Tensor, "rows channels _"]:
        old = self.get_conv_state(layer_idx, state_idx)
        seen = new if old is None else torch.cat([old, new], dim=-1)
        self.inputs[layer_idx, "conv", state_idx] = seen, conv_kernel_size or (new if old is None else old).shape[-1]
        return seen

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Shaped[Tensor, "rows ..."] | None:
        if self.before is not None and (name := (layer_idx, "scan", state_idx)) not in self.scans:
            self.scans[name] = [self.before.copy_of(name)]
        return self.scans.get((layer_idx, "scan", state_idx), [None])[-1]

    def update_recurrent_state(
        self, new: Shaped[Tensor, "rows ..."] | list[Shaped[Tensor, "rows ..."]], layer_idx: int, state_idx: int = 0
    ) -> Shaped[Tensor, "rows ..."]:
        self.scans[layer_idx, "scan", state_idx] = history = [new] if isinstance(new, Tensor) else new
        return history[-1]

    def states(self, back: int) -> States:
        """As they were so many tokens before the last."""
        if any(len(history) <= back for history in self.scans.values()):
            raise NotImplementedError("its recurrent layers record no states")
        convolutions = {name: last_inputs(seen, size, back) for name, (seen, size) in self.inputs.items()}
        return convolutions | {name: _alone(history[-1 - back]) for name, history in self.scans.items()}


def _alone(state: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    """A view would keep all that it is a part of alive."""
    return state if state.untyped_storage().nbytes() <= state.nbytes else state.clone()
