"""Point a replaced `forward` at a copy of its layer. Mostly it has kept the old `forward`, bound to the original."""

import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from fdecode.core.model.code import contents_of, library_of, names_in

_DEEPEST = 8  # wrappers around wrappers
# These treat each token alone: accelerate's mixed precision, and the output layer that TRL adds for its own calls.
_TRAINERS = frozenset({"accelerate.utils.operations", "torch.amp.autocast_mode", "trl.trainer.utils"})


def rebind(layers: Iterable[nn.Module], copies: Mapping[int, object]) -> None:
    """Have the functions that are set on these copies use the `copies`, which are keyed by their originals' `id`."""
    for attributes in map(vars, layers):
        attributes.update({name: rebound(each, copies) for name, each in attributes.items() if _is_function(each)})


def rebound(value: object, copies: Mapping[int, object], depth: int = 0) -> object:
    """A function like it that uses the `copies`, or itself if it holds none of their originals."""
    if id(value) in copies:
        return copies[id(value)]
    old = _parts_of(value) if depth < _DEEPEST else {}
    new = {key: own for key, part in old.items() if (own := rebound(part, copies, depth + 1)) is not part}
    return _rebuilt(value, old | new, new) if new else value


def is_trainers(forward: object, layer: nn.Module, depth: int = 0) -> bool:
    """Whether it is the layer's own `forward`, in nothing but the wrappers that trainers add."""
    if inspect.unwrap(type(layer).forward, stop=lambda each: each is forward) is forward:  # accelerate may unwrap it
        return True
    home = forward.__globals__.get("__name__") if isinstance(forward, FunctionType) else type(forward).__module__
    inner = [part for (place, _), part in _parts_of(forward).items() if place != "global" and _is_function(part)]
    is_wrapper = depth < _DEEPEST and (isinstance(forward, MethodType) or home in _TRAINERS)
    return is_wrapper and all(is_trainers(part, layer, depth + 1) for part in inner)


def drop_trainers(copy: nn.Module) -> None:
    """Take those wrappers off the layers of a copy."""
    for layer in copy.modules():
        if "forward" in vars(layer) and is_trainers(vars(layer)["forward"], layer):
            del vars(layer)["forward"]


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, nn.Module | type)


def _parts_of(value: object) -> dict[tuple[str, object], object]:
    """What a function holds, by the kind of place and the name or number there."""
    if isinstance(value, MethodType):
        return {("method", 0): value.__func__, ("method", 1): value.__self__}
    if isinstance(value, partial):
        places = {"function": [(0, value.func)], "argument": enumerate(value.args), "keyword": value.keywords.items()}
    elif isinstance(value, FunctionType):
        places = {
            "cell": enumerate(map(contents_of, value.__closure__ or ())),
            "argument": enumerate(value.__defaults__ or ()),
            "keyword": (value.__kwdefaults__ or {}).items(),
            "global": _globals_of(value),
        }
    else:
        names = getattr(value, "__dict__", ()) if _is_function(value) else ()
        places = {"attribute": [(name, getattr(value, name)) for name in names]}
    return {(place, key): part for place, parts in places.items() for key, part in parts}


def _globals_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    """The layers and methods that it names. If it assigns to a global, it cannot be given other globals."""
    if library_of(function) is None and dis.opmap["STORE_GLOBAL"] not in function.__code__.co_code[::2]:
        named = ((name, function.__globals__.get(name)) for name in names_in(function.__code__))
        yield from ((name, each) for name, each in named if isinstance(each, nn.Module | MethodType | partial))


def _rebuilt(
    value: object, parts: dict[tuple[str, object], object], changed: Mapping[tuple[str, object], object]
) -> object:
    def at(kind: str, among: Mapping[tuple[str, object], object] = parts) -> dict[Any, Any]:
        return {key: part for (place, key), part in among.items() if place == kind}

    if isinstance(value, MethodType):
        return MethodType(*at("method").values())
    if isinstance(value, partial):
        return partial(at("function")[0], *at("argument").values(), **at("keyword"))
    if not isinstance(value, FunctionType):
        return _view(value, {name: part for name, part in at("attribute").items() if part is not vars(value)[name]})
    # The other cells stay the same, so that `nonlocal` still reaches them.
    cells, names = at("cell", changed), at("global", changed)
    closure = tuple(CellType(cells[i]) if i in cells else cell for i, cell in enumerate(value.__closure__ or ()))
    scope = value.__globals__ | names if names else value.__globals__
    function = FunctionType(value.__code__, scope, value.__name__, tuple(at("argument").values()), closure)
    function.__kwdefaults__ = at("keyword")
    vars(function).update(vars(value))
    return function


def _view(original: object, own: Mapping[str, object]) -> object:
    """It shares all attributes with the original but its `own`, so that what it counts or collects is not lost."""
    view = object.__new__(_with_slots(type(original), tuple(own)))
    for name, part in {"__dict__": vars(original), **own}.items():
        object.__setattr__(view, name, part)
    return view


@cache
def _with_slots(kind: type, names: tuple[str, ...]) -> type:
    def reduce(view: object) -> tuple[object, ...]:
        return object.__new__, (kind,), {name: getattr(view, name) for name in vars(view)}

    return type(kind.__name__, (kind,), {"__slots__": names, "__module__": kind.__module__, "__reduce__": reduce})
