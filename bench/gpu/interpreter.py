"""Triton's interpreter, which runs kernels on the CPU if `TRITON_INTERPRET=1` is set before Triton is imported.

It keeps bfloat16 as integers, which it cannot multiply, and it casts to that type by cutting bits off. Its matmul
is NumPy's, in which a row's rounding depends on its place, as on a GPU it does not. This mends all three.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def mend() -> None:
    builder = interpreter.InterpreterBuilder
    cast, constant = builder.cast_impl, builder.get_fp32

    def widened(value: interpreter.TensorHandle) -> interpreter.TensorHandle:
        is_short = value.dtype.scalar == tl.bfloat16
        data = (value.data.astype(np.uint32) << 16).view(np.float32) if is_short else value.data.astype(np.float32)
        return interpreter.TensorHandle(data, tl.float32)

    def rounding_cast(self: object, value: interpreter.TensorHandle, kind: tl.dtype) -> interpreter.TensorHandle:
        if kind.scalar != tl.bfloat16:
            return cast(self, widened(value) if value.dtype.scalar == tl.bfloat16 else value, kind)
        rounded = torch.from_numpy(widened(value).data).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(self: object, *operands: interpreter.TensorHandle) -> interpreter.TensorHandle:
        left, right, start = (widened(each).data for each in operands[:3])
        return interpreter.TensorHandle((left[:, :, None] * right).sum(1) + start, tl.float32)

    builder.cast_impl, builder.create_dot = rounding_cast, dot
    builder.get_bf16 = lambda self, value: rounding_cast(self, constant(self, value), tl.bfloat16)
    _hasten()


def _hasten() -> None:
    """It spends over half its time on checks that it never reports, and on patching Triton again in each inner call."""
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, dict[str, object]()

    def patch_once(function: Callable[..., object]) -> object:
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_anew(*arguments: object, **named: object) -> None:
        patched.clear()  # a launch undoes its patch when it ends
        launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
