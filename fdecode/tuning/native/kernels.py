"""The functions of `kernels.cpp`, and the types that they take. Each type mirrors the C++ one of its name."""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_int32, c_int64, c_void_p
from enum import IntEnum

import torch

from fdecode.core.base.errors import OutOfMemory

Format = IntEnum("Format", "FLOAT32 BFLOAT16 FLOAT16 INT8 INT4", start=0)
Space = IntEnum("Space", "CONSTANT LOCAL BODY TAIL LOGITS", start=0)
Status = IntEnum("Status", "DONE STOPPED OUT_OF_MEMORY", start=0)
Operator = IntEnum(
    "Operator",
    "MATMUL ROUTE CONVOLVE SCAN ATTEND EMBED WRITE EXPECT DOT TOP TAKE PUT REPLACE "
    "COPY ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM GREATER EQUAL POWER HYPOT "
    "ROOT FLOOR LOG LOG1P EXP EXPM1 SIN COS TANH SIGMOID SILU SOFTPLUS GELU GELU_TANH",
    start=0,
)

FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}
GROUP, SPAN, AXES = 32, 64, 3  # as in weights.h, attention.h and elementwise.h


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "weight bias input_scales"),
        *_fields(c_int64, "outputs inputs format rounds_inputs"),
    )


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "format heads page dim"))


class Scoring(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "tables buffer heads window"),
        *_fields(c_double, "scale softcap"),
        *_fields(c_void_p, "sinks bias"),
        *_fields(c_int64, "bias_length is_latent"),
    )


class StateForm(ctypes.Structure):
    _fields_ = _fields(c_int64, "offset heads depth width format is_transposed corrects")


class Operand(ctypes.Structure):
    _fields_ = (*_fields(c_int32, "space offset"), ("strides", c_int32 * AXES))


class Instruction(ctypes.Structure):
    _fields_ = (*_fields(c_int32, "op index"), ("sizes", c_int32 * AXES), *_fields(Operand, "result a b"))


class Program(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "instructions matrices scorings states constants"), ("floats", c_int64 * len(Space)))


class Kernels:
    """`block` is how many outputs of a weight lie together, which depends on the processor."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.block: int = library.fdecode_block()
        self.linear, self.route = library.fdecode_linear, library.fdecode_route
        self.attend, self.run = library.fdecode_attend, library.fdecode_run
        self.route.argtypes = [*[c_void_p] * 4, *[c_int64] * 4]
        self.attend.argtypes = [*[c_void_p] * 7, c_int64]
        self.linear.argtypes = [*[c_void_p] * 3, c_int64]
        self.run.argtypes = [c_void_p, *[c_int64] * 3, *[c_void_p] * 9]

    def __deepcopy__(self, memo: dict[int, object]) -> Kernels:
        return self


def check_memory(status: int) -> None:
    if status == Status.OUT_OF_MEMORY:
        raise OutOfMemory("There is no memory left for this model call. Give `fd.forward` a smaller `chunk`.")
