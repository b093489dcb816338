"""Tell from its code whether a hook only keeps what it is shown.

A call shows whether a hook steers the tokens of that call, but not whether it would steer others, such as a prompt's.
To find out takes one more call, which a hook that collects activations should not be shown.
"""

import dis
import functools
import inspect
import re
from itertools import pairwise
from types import CodeType, FunctionType

from fdecode.core.model.code import contents_of, library_of

_KEEPING = frozenset({"append", "extend", "update", "__setitem__", "print"})  # these give None
_IN_PLACE = re.compile(r"[a-z]\w*[a-z]_")  # as torch names such methods: `add_`


def only_collects(hook: object) -> bool:
    """Whether it plainly returns nothing new, and neither it nor its helpers write into what they are given."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    function = getattr(hook, "__func__", hook) if inspect.isroutine(hook) else type(hook).__call__
    if not inspect.isfunction(function) or _returns_something(function.__code__):
        return False
    functions = [function]
    for each in functions:
        functions += {*_helpers_of(each, getattr(hook, "__self__", hook))}.difference(functions)
    return not any(_writes_in_place(each.__code__) for each in functions)


def _helpers_of(function: FunctionType, owner: object) -> list[FunctionType]:
    """The user's functions that it names or holds, and the methods that it names of `owner` and of what it holds."""
    names = function.__code__.co_names
    held = [owner, *map(function.__globals__.get, names), *map(contents_of, function.__closure__ or ())]
    methods = [getattr(kind, name, None) for kind in {*map(type, held)} if not library_of(kind) for name in names]
    return [each for each in (*held, *methods) if inspect.isfunction(each) and not library_of(each)]


@functools.lru_cache(256)
def _returns_something(code: CodeType) -> bool:
    """Other than None, or its last argument as it came."""
    steps = list(dis.get_instructions(code))
    assigned = {step.argval for step in steps if step.opname == "STORE_FAST"}
    harmless = {("LOAD_CONST", None)}
    harmless |= {("LOAD_FAST", name) for name in code.co_varnames[: code.co_argcount][-1:] if name not in assigned}
    only_keeps = code.co_name == "<lambda>" and not _KEEPING.isdisjoint(code.co_names)
    for before, step in pairwise(steps):
        returned = before.opname.removesuffix("_BORROW"), before.argval
        is_harmless = returned in harmless or (only_keeps and "CALL" in before.opname)
        if step.opname == "RETURN_VALUE" and (step.is_jump_target or not is_harmless):  # a jump brings another value
            return True
    return False


@functools.lru_cache(256)
def _writes_in_place(code: CodeType) -> bool:
    """`output[0] = 0`, `output.data = x` and `output += 1` do. `kept[name] = output` and `self.calls += 1` do not."""
    keywords = {name for names in code.co_consts if isinstance(names, tuple) for name in names}
    if any(map(_IN_PLACE.fullmatch, code.co_names)) or keywords & {"out", "inplace"}:
        return True
    steps = list(dis.get_instructions(code))
    for before, step in pairwise(steps):
        if step.opname.startswith("STORE_FAST") and before.opname == "BINARY_OP" and before.argrepr.endswith("="):
            return True
        if step.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR") and not _stores_outside(step, steps):
            return True
    return False


def _stores_outside(store: dis.Instruction, steps: list[dis.Instruction]) -> bool:
    """Whether it writes into `self` or an outer variable. That is loaded where the target begins in the source."""
    at = next(at for at, step in enumerate(steps) if _start_of(step) == _start_of(store))
    if steps[at].opname in ("LOAD_ATTR", "STORE_ATTR") and isinstance(pair := steps[at - 1].argval, tuple):
        return pair[-1] == "self"  # from Python 3.13 on, one instruction may load both the value and the variable
    return steps[at].opname in ("LOAD_DEREF", "LOAD_GLOBAL") or steps[at].argval == "self"


def _start_of(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
