"""Read from PEFT's layers which adapters a module holds, and which of them act."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.model.code import library_of

SWITCHES = ("_disable_adapters", "_adapters_disabled", "_active_adapter", "merged_adapters", "scaling")


class AdaptedLayer(NamedTuple):
    attributes: Mapping[str, Any]  # its `vars`, which are quicker to read than its properties
    held: dict[str, list[Shaped[Tensor, "..."]]]  # the parameters of each adapter

    def acting(self) -> Iterator[tuple[str, str]]:
        """The adapters that act in it, and how."""
        own = self.attributes
        is_off = own.get("_disable_adapters") or own.get("_adapters_disabled")
        active = () if is_off else own.get("_active_adapter", own.get("active_adapter", "default"))
        yield from ((name, "on") for name in ([active] if isinstance(active, str) else active) if name in self.held)
        yield from ((name, "merged") for name in own.get("merged_adapters", ()))

    def scale(self, name: str) -> object:
        scales = self.attributes.get("scaling")
        return scales.get(name) if isinstance(scales, dict) else None


def adapter_dicts(layer: nn.Module) -> list[Any]:
    """The children in which one of PEFT's layers keeps its adapters by name."""
    is_pefts = any(library_of(kind) == "peft" for kind in type(layer).__mro__)
    return [child for child in layer.children() if hasattr(type(child), "keys")] if is_pefts else []


def adapted_layers(layers: list[nn.Module]) -> Iterator[AdaptedLayer]:
    for layer in layers:
        held: dict[str, list[Shaped[Tensor, "..."]]] = {}
        for name, part in (item for each in adapter_dicts(layer) for item in each.items()):
            tensors = part.parameters() if isinstance(part, nn.Module) else [part] * isinstance(part, nn.Parameter)
            held.setdefault(name, []).extend(tensors)
        if held:
            yield AdaptedLayer(vars(layer), held)


def adapts_a_parameter(layer: nn.Module) -> bool:
    """Whether it is PEFT's LoRA on a parameter, such as the experts', and not on a layer."""
    return "parameter_name" in vars(layer)
