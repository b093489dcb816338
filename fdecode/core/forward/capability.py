"""How a model and a state can be called, and if they cannot be packed, why."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.torch_internals import below_autograd, in_forward_ad
from fdecode.core.base.tracing import autocast_type, is_traced
from fdecode.core.cache.keyvalues import KeyValues
from fdecode.core.model.model import Batching, Capability, Model, leaves_of
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.embeds import embedded_parts
from fdecode.core.state.host import host_copy
from fdecode.core.state.state import State

_FOREIGN = Capability(Batching.WHOLE, "It is not a transformers model, so its attention cannot be replaced.", None)
_TRANSFORMED = Capability(
    Batching.WHOLE, "`torch.compile`, `torch.func` and forward gradients need plain tensors.", None
)


def capability_of(model: Model, *, keeps_cache: bool = True) -> Capability:
    if (ask := model.parts.capability) is None:
        return _FOREIGN
    return _TRANSFORMED if is_traced() or in_forward_ad() else ask(keeps_cache and torch.is_grad_enabled())


def is_packed(capability: Capability, state: State) -> bool:
    return capability.batching is Batching.PACKED and packing_refusal(capability, state) is None


def packing_refusal(capability: Capability, state: State) -> str | None:
    """Why the state's next call cannot be packed: something that it gives the model is not about single tokens."""
    prompt, cache = state.prompt, state.cache
    if prompt.inputs or prompt.options or prompt.encoder:
        name = next(iter(prompt.inputs or dict(prompt.options)), "encoder_outputs")
        return f"The state gives the model `{name}`, which belongs to whole rows and not to single tokens."
    if "attentions" in state.record.kinds:
        return (
            "The state records attentions, which only the model's own attention computes. Leave them out of `record`."
        )
    if prompt.media and (name := next((name for media in prompt.media for name in media.masks), None)):
        return f"The state's media come with `{name}`, which every call needs."
    if lacks_block(state):
        return "The state's media, or other tokens that must run together, are not cached yet. Later calls are packed."
    if not capability.packing.takes_embeds and embedded_parts(state):
        return "The state has embeddings, and the model reads more from an id than its embedding."
    if cache is not None and not isinstance(cache.kv, KeyValues):
        return "The state's cache holds more than the keys and values of its tokens."
    return None


def lacks_block(state: State) -> bool:
    """Whether the next call must run some tokens that can only run together, such as an image's."""
    return state.prompt.block_length is not None and any(rows_lacking_block(state))


def rows_lacking_block(state: State) -> list[bool]:
    known = host_copy(state)
    if known.cache is None or (ends := known.prompt.media_ends()) is None:
        return [known.cache is None] * state.batch_size
    cached = known.cache.cached_length.minimum(known.length - 1)
    # A finished row runs nothing, so it needs no checkpoint.
    return (ends > known.cache.resumable(cached).where(~known.finished, cached)).tolist()


def serving(model: Model, states: Sequence[State], version: WeightsVersion) -> Model:
    """The model that runs these states' calls: for a live one, its fast form, unless gradients are needed."""
    if (live := model.parts.live) is None:
        return model
    if torch.is_grad_enabled() or is_traced() or in_forward_ad():
        if model.parts.dtype is not None:
            raise DecodeError("A model with a `dtype` cannot decode under a transform. Use `fd.wrap(module)` here.")
        return model
    begins = not states or any(each.cache is None for each in states)
    by_row = any("adapter_names" in each.prompt.inputs for each in states)
    return live.current(version, begins=begins, by_row=by_row) or model


def check_traceable(model: Model) -> None:
    if any(each.parts.is_snapshot for each in leaves_of(model)):
        raise DecodeError(
            "An optimized model's packed weights cannot be differentiated, vmapped or traced by `torch.compile`. "
            "Use `fd.wrap(module)` here."
        )


def quick_operators(model: Model, capability: Capability) -> AbstractContextManager[object]:
    """Where no hook looks on and no graph is built, operators can skip autograd."""
    is_free = capability.batching >= Batching.CHUNKS and not capability.hooks and not torch.is_grad_enabled()
    # Autocast keeps its casts of the weights for later calls, which may need their graph.
    return below_autograd() if is_free and autocast_type(model.device) is None else nullcontext()
