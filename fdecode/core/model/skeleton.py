"""What a module is made of, whatever values its weights have: the tensors, and the kinds of layer around them."""

from collections.abc import Iterable, Iterator

from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import is_vmapped, unwrap
from fdecode.core.model.adapted import adapter_dicts
from fdecode.core.model.serials import fresh_serial, serial
from fdecode.core.model.updates import is_plain


def skeleton_of(layer: nn.Module) -> Iterator[object]:
    """Its parts in order, but for adapters, and for the containers and wrappers of torch and PEFT."""
    children, adapters = list(layer.children()), adapter_dicts(layer)
    if not children or not type(layer).__module__.startswith(("torch.", "peft.")):
        yield type(layer)
    for _, parameter in sorted(layer.named_parameters(recurse=False), key=lambda item: item[0]):
        # Offloading leaves a new empty tensor after every call, so the layer stands for it.
        yield layer if parameter.is_meta else parameter
    for child in children:
        if child not in adapters:
            yield from skeleton_of(child)


def tensors_among(parts: Iterable[object]) -> list[Shaped[Tensor, "..."]]:
    """Those that hold values, each once."""
    tensors = (outside_vmap(part) for part in parts if isinstance(part, Tensor) and not part.is_meta)
    return list({id(each): each for each in tensors}.values())


def identity_of(parts: Iterable[object]) -> str:
    """Equal for the same objects and for views of the same memory, and different for all else."""

    def key(part: object) -> object:
        if isinstance(part, Tensor) and is_plain(part := outside_vmap(part)):
            return serial(part.untyped_storage()), part.storage_offset(), part.shape, part.stride()
        return fresh_serial() if (number := serial(part)) is None else number

    return f"{hash(tuple(map(key, parts))):x}"


def shapes_of(parts: Iterable[object]) -> int:
    """Equal for modules that are built alike."""
    return hash(tuple((part.shape, part.device) if isinstance(part, Tensor) else part for part in parts))


def outside_vmap(tensor: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
    """The tensor inside `vmap`'s wrappers, which are new in each call although the weights are the same."""
    while is_vmapped(tensor):
        tensor = unwrap(tensor)
    return tensor
