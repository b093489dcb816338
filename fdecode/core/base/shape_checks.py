"""Run-time checks of every annotation, shapes included, when `FDECODE_CHECK_SHAPES=1` is set before the import.

jaxtyping's own import hook cannot be traced by `torch.compile`, so this one steps aside while compiling.
"""

import functools
import importlib.machinery
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

import jaxtyping
import torch

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.rowwise import is_rowwise, rowwise

ENABLED = os.environ.get("FDECODE_CHECK_SHAPES", "0") not in ("", "0")


class ShapeError(DecodeError, jaxtyping.TypeCheckError):
    """An argument or a result that contradicts its annotation."""


def _checked(function: Callable[..., object]) -> Callable[..., object]:
    from beartype import BeartypeConf, beartype

    typechecker = beartype(conf=BeartypeConf(is_pep484_tower=True))  # an int is a fine float
    strict = jaxtyping.jaxtyped(function, typechecker=typechecker)

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        if not ENABLED or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        try:
            return strict(*args, **kwargs)
        except DecodeError:
            raise
        except jaxtyping.TypeCheckError as error:
            mismatch = ShapeError(str(error))
        try:
            function(*args, **kwargs)  # if it refuses the arguments itself, its message is the clearer one
        except Exception as error:
            mismatch = error if isinstance(error, DecodeError) else mismatch
        raise mismatch

    return rowwise(wrapper) if is_rowwise(function) else wrapper


def _check_members(owner: ModuleType | type, module: str) -> None:
    for name, member in list(vars(owner).items()):
        if isinstance(member, property) and member.fget:
            setattr(owner, name, member.getter(_checked(member.fget)))
        elif getattr(member, "__module__", None) != module:
            continue
        elif inspect.isgeneratorfunction(getattr(member, "__wrapped__", None)):
            continue  # a `contextmanager`, whose annotation is that of the generator inside it
        elif inspect.iscoroutinefunction(member):
            continue  # jaxtyping would check the coroutine against the annotation of its result
        elif inspect.isfunction(member) and member.__annotations__:
            setattr(owner, name, _checked(member))
        elif inspect.isclass(member) and not getattr(member, "_is_protocol", False):
            _check_members(member, module)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _check_members(module, module.__name__)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith("fdecode.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


if ENABLED:
    sys.meta_path.insert(0, _Finder())
