"""Read a layer's code: whose it is, and what it names."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import CellType, CodeType, FunctionType

from torch import nn

_LIBRARIES = frozenset({"torch", "transformers", "peft", "accelerate", "numpy", "fdecode", *sys.stdlib_module_names})


def library_of(code: object) -> str | None:
    """The library that defines a class or a function, if it is one whose habits we know. Other code may do anything."""
    # A function's `__module__` may have been copied from one that it wraps.
    module = code.__globals__.get("__name__") if inspect.isfunction(code) else getattr(code, "__module__", None)
    return name if (name := str(module).partition(".")[0]) in _LIBRARIES else None


def extends_library(kind: type) -> bool:
    """Whether a layer's class has code of one of those libraries, beyond `nn.Module`'s."""
    return any(library_of(base) for base in kind.__mro__ if base not in nn.Module.__mro__)


@functools.cache
def names_in_forward(kind: type) -> frozenset[str]:
    """The globals and attributes that a class's `forward` names, and those of its base classes."""
    return frozenset(name for each in forwards_of(kind) for name in names_in(each.__code__))


@functools.cache
def reads_weight_of(kind: type, child: str) -> bool:
    """Whether a class's `forward` takes a child layer's weight for itself, and so may go around that layer."""
    code = [each.argval for forward in forwards_of(kind) for each in dis.get_instructions(forward)]
    return (child, "weight") in pairwise(code)


def forwards_of(kind: type) -> list[FunctionType]:
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base))
    return [each for each in forwards if inspect.isfunction(each)]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in names_in(inner))


@functools.lru_cache(4096)
def names_read(code: CodeType) -> frozenset[str]:
    """The attributes and globals that it loads, and the strings that it may give to `getattr`."""
    loaded = (step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD_"))
    inner = (names_read(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(name for name in loaded if isinstance(name, str)).union(*inner)


def installed_package_of(code: object) -> str | None:
    """The package that defines a class or a function, if it is an installed one, and so not the user's own."""
    package = str(getattr(code, "__module__", None)).partition(".")[0]
    return package if "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "") else None


def contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
