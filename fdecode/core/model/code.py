"""Read a layer's code: whose it is, what it names, and what it may do."""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType

_LIBRARIES = frozenset({"torch", "transformers", "peft", "accelerate", "numpy", "fdecode", *sys.stdlib_module_names})
_OUTER_VARIABLES = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR")


def library_of(code: object) -> str | None:
    """The library that defines a class or a function, if it is one whose habits we know. Other code may do anything."""
    # A function's `__module__` may have been copied from one that it wraps.
    module = code.__globals__.get("__name__") if inspect.isfunction(code) else getattr(code, "__module__", None)
    return name if (name := str(module).partition(".")[0]) in _LIBRARIES else None


@functools.cache
def names_in_forward(kind: type) -> frozenset[str]:
    """The globals and attributes that a class's `forward` names, and those of its base classes."""
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base)]
    return frozenset(name for each in forwards if inspect.isfunction(each) for name in names_in(each.__code__))


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in names_in(inner))


def only_collects(hook: object) -> bool:
    """Whether a hook's code plainly just keeps what it is shown: it returns nothing, and writes into no argument."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    function = getattr(hook, "__func__", hook) if inspect.isroutine(hook) else type(hook).__call__
    return inspect.isfunction(function) and _only_collects(function.__code__, _calls_helpers(function))


def _calls_helpers(function: FunctionType) -> bool:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    held = [contents_of(cell) for cell in function.__closure__ or ()]
    return any(inspect.isfunction(each) and library_of(each) is None for each in (*named, *held))


@functools.lru_cache(256)
def _only_collects(code: CodeType, calls_helpers: bool) -> bool:
    if calls_helpers or any(re.fullmatch(r"[a-z]\w*[a-z]_", name) for name in code.co_names):  # such as `add_`
        return False
    if any(
        isinstance(names, tuple) and {"out", "inplace"} & {*names} for names in code.co_consts
    ):  # keywords of a call
        return False
    appends = code.co_name == "<lambda>" and not {"append", "extend", "update", "print"}.isdisjoint(code.co_names)
    steps = list(dis.get_instructions(code))
    augmented = steps[0]  # what loads `counts` in `counts[name] += 1`
    for earlier, before, step in zip([steps[0], *steps], steps, steps[1:], strict=False):
        gives_none = (before.opname, before.argval) == ("LOAD_CONST", None) or (appends and "CALL" in before.opname)
        if step.opname == "RETURN_VALUE" and (step.is_jump_target or not gives_none):  # a jump may bring another value
            return False
        if (step.opname, step.argval) == ("STORE_ATTR", "data"):
            return False
        # `kept[name] = output` and `count += 1` are harmless, unlike `output[0] = 0` and `output += 1`.
        augmented = earlier if step.opname == "COPY" and before.opname != "COPY" else augmented
        container = augmented if before.opname == "SWAP" else earlier
        if step.opname in ("STORE_SUBSCR", "STORE_SLICE") and container.opname not in _OUTER_VARIABLES:
            return False
        if step.opname.startswith("STORE_FAST") and before.opname == "BINARY_OP" and before.argrepr.endswith("="):
            return False
    return True


def contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
