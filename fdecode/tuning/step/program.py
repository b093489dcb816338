"""A recorded step with a snapshot's weights, ready to run."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import addressof

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from fdecode.core.cache.layout import Numbers
from fdecode.core.cache.pool import OpenPool, Pool
from fdecode.core.forward.fast_step import StepTokens
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.native import kernels as native
from fdecode.tuning.native.kernels import FORMATS, Buffer, Kernels, Space, Status
from fdecode.tuning.step.constants import Named, Parts, Recipe, Weight, follow
from fdecode.tuning.step.recorder import AttentionCall, Recording
from fdecode.tuning.step.tracer import Unsupported

_MOST_IDS = 2**24  # past this, a float32 no longer tells integers apart


class Program:
    """The `FastStep` of a snapshot. It keeps alive all that the C++ has the address of."""

    def __init__(self, recording: Recording, parts: Parts, kernels: Kernels) -> None:
        self.recording, self.kernels, self.code, self.held = recording, kernels, recording.code, list[object]()
        constants = torch.zeros(self.code.floats[Space.CONSTANT], dtype=torch.float32, device="cpu")
        for offset, recipe in self.code.constants:
            constant = follow(recipe, parts).flatten()
            constants[offset : offset + len(constant)] = constant
        matrices = _array(native.Matrix, [self._matrix(each, parts) for each in recording.matrices])
        scorings = _array(native.Scoring, [self._scoring(each, parts) for each in recording.attention])
        self.longest = min((each.bias_length for each in scorings if each.bias), default=_MOST_IDS)
        layers = [each for each in self.held if isinstance(each, BlockedLinear)]
        self.most_tokens = min((layer.most_rows for layer in layers), default=_MOST_IDS)
        arrays = self.code.instructions, matrices, scorings
        self.program = native.Program(*map(addressof, arrays), self._address(constants), tuple(self.code.floats))
        self.held.append(arrays)
        self.address = addressof(self.program)

    def __deepcopy__(self, memo: dict[int, object]) -> Program:
        return self  # it never changes

    def _address(self, tensor: Shaped[Tensor, "..."]) -> int:
        self.held.append(tensor := tensor.detach().contiguous())
        return tensor.data_ptr()

    def _matrix(self, source: Named | Weight, parts: Parts) -> native.Matrix:
        part = follow(source if isinstance(source, Named) else source.recipe, parts)
        if isinstance(source, Weight):
            if type(part) not in (Tensor, nn.Parameter) or part.dtype not in FORMATS or len(part) > _MOST_IDS:
                raise Unsupported("one of its weights is not a plain tensor of float32, bfloat16 or float16")
            if source.is_table:
                return native.Matrix(self._address(part), None, None, *part.shape, FORMATS[part.dtype])
            part = BlockedLinear(part.T, None, self.kernels)
        self.held.append(part)
        return part.matrix

    def _scoring(self, call: AttentionCall, parts: Parts) -> native.Scoring:
        def address(recipe: Recipe | None) -> int | None:
            if recipe is None:
                return None
            return self._address(nn.functional.pad(follow(recipe, parts).float(), (0, native.SPAN)))  # for whole spans

        scale, window, softcap, *_ = call.scoring
        length = 0 if call.bias is None else follow(call.bias, parts).shape[-1]
        settings = call.is_cross, 2 * call.layer, call.heads, window or 0, scale, softcap or 0
        return native.Scoring(*settings, address(call.sinks), address(call.bias), length)

    def __call__(
        self, tokens: StepTokens, pool: Pool, kept: Numbers | None = None
    ) -> Float[Tensor, "kept vocab"] | None:
        if kept is not None and len(kept) < len(tokens.ids):
            hidden = self.body(tokens, pool)
            return None if hidden is None else self.tail(hidden[torch.from_numpy(kept)])
        logits = self._floats(len(tokens.ids), Space.LOGITS)
        return logits if self._run_on(pool, tokens, len(self.code.instructions), None, logits.data_ptr()) else None

    def body(self, tokens: StepTokens, pool: Pool) -> Float[Tensor, "tokens width"] | None:
        hidden = self._floats(len(tokens.ids), Space.BODY)
        return hidden if self._run_on(pool, tokens, self.code.body, hidden.data_ptr(), None) else None

    def tail(self, hidden: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocab"]:
        logits, (first, end) = self._floats(len(hidden), Space.LOGITS), (self.code.body, len(self.code.instructions))
        rest = hidden.data_ptr(), logits.data_ptr(), *[None] * 6
        native.check_memory(self.kernels.run(self.address, first, end, len(hidden), *rest))
        return logits

    def _floats(self, tokens: int, space: Space) -> Float[Tensor, "tokens width"]:
        return torch.empty(tokens, self.code.floats[space], dtype=torch.float32, device="cpu")

    def _run_on(self, pool: Pool, tokens: StepTokens, end: int, hidden: int | None, logits: int | None) -> bool:
        ids, positions, written, own, across, encoded = tokens
        if len(ids) > self.most_tokens:
            return False
        columns = np.array([ids, positions, written, *own[1:], *(across or ())[1:]], np.int64)
        crossing = (None, None)
        if across is not None:
            crossing = _data(across.table), _buffers([(each, each.shape[1:]) for each in encoded])
            if not crossing[1] or max(own.lengths) > self.longest:
                return False

        def run(opened: OpenPool) -> bool:
            buffers = opened.described = opened.described or _buffers(opened.buffers)
            tables = _data(columns), _data(own.table), _data(opened.layout.slot_of), buffers, *crossing
            return bool(buffers) and _is_done(self.kernels.run(self.address, 0, end, len(ids), hidden, logits, *tables))

        return pool.lend(self.recording.forms, run)


def _array(kind: type[ctypes.Structure], items: Sequence[ctypes.Structure]) -> ctypes.Array[ctypes.Structure]:
    return (kind * len(items))(*items)


def _buffers(tensors: Sequence[tuple[Shaped[Tensor, "..."], Sequence[int]]]) -> ctypes.Array[ctypes.Structure]:
    """Each comes with its heads, page and dim. The result is empty if the kernels cannot read one."""
    readable = all(each.dtype in FORMATS and each.is_cpu and each.is_contiguous() for each, _ in tensors)
    return _array(Buffer, [Buffer(each.data_ptr(), FORMATS[each.dtype], *sizes) for each, sizes in tensors if readable])


def _data(array: Int[np.ndarray, "..."]) -> ctypes.Array[ctypes.c_char]:
    """A pointer that keeps the array alive. NumPy's own `ctypes` attribute takes far longer."""
    return _NO_BYTES.from_buffer(np.ascontiguousarray(array, np.int64).data)


_NO_BYTES = ctypes.c_char * 0


def _is_done(status: int) -> bool:
    native.check_memory(status)
    return status == Status.DONE
