"""A recorded step with a snapshot's weights, ready to run."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import addressof
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from jaxtyping import Float, Int16, Shaped
from torch import Tensor, nn

from fdecode.core.base.errors import DecodeError
from fdecode.core.cache.checkpoints import Checkpoint
from fdecode.core.cache.pool import Buffers, Pool
from fdecode.core.cache.slots import Numbers, Rows
from fdecode.core.forward.packed.batch import Batch
from fdecode.core.forward.packed.planner import Plan
from fdecode.core.forward.packed.runner import Output, rescaling_refusal
from fdecode.core.forward.slices import CPU_SLICE
from fdecode.core.model.model import Head, Prediction
from fdecode.core.model.packing import Recurrence
from fdecode.core.state.routing import as_routing, follows
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.experts import BlockedStack
from fdecode.tuning.layers.tables import Table
from fdecode.tuning.native import kernels as native
from fdecode.tuning.native.arena import Arena
from fdecode.tuning.native.attention import as_bytes, describe, flat_tables, is_readable
from fdecode.tuning.native.kernels import FORMATS, Kernels, Space, Status
from fdecode.tuning.step.addresses import Code, Note
from fdecode.tuning.step.blocks import Blocks
from fdecode.tuning.step.constants import Named, Parts, Recipe, Weight, follow
from fdecode.tuning.step.forest import Forest
from fdecode.tuning.step.recorder import AttentionCall, Recording, Variant
from fdecode.tuning.step.tracer import Unsupported

T = TypeVar("T", bound=ctypes.Structure | ctypes.c_void_p)
_Spaces: TypeAlias = dict[Space, Float[Tensor, "_tokens _"]]

_MOST_IDS = 2**24  # past this, a float32 no longer tells integers apart


class Crossing(NamedTuple):
    """Each token attends to `lengths` of the `slots`, from `starts` on. They number the columns of `encoded`'s rows."""

    slots: Numbers
    starts: list[int]
    lengths: list[int]
    encoded: Sequence[Rows]  # the keys and values of an encoder's output


class Program:
    """The fast step of a snapshot, as a `Runner`. It keeps alive all that the C++ has the address of."""

    differentiable = False

    def __init__(self, recording: Recording, parts: Parts, kernels: Kernels) -> None:
        self.blocks, self.arena = Blocks(recording.states), Arena()
        self.recurrence = Recurrence(resumes=True, state_bytes=self.blocks.size)
        self.recording, self.kernels, self.plain, self.held = recording, kernels, recording.keeping(()), list[object]()
        constants = torch.zeros(self.plain.code.floats[Space.CONSTANT], dtype=torch.float32, device="cpu")
        for offset, recipe in self.plain.code.constants:
            constant = follow(recipe, parts).flatten()
            constants[offset : offset + len(constant)] = constant
        matrices = _array(ctypes.c_void_p, [addressof(self._matrix(each, parts)) for each in recording.matrices])
        scorings = _array(native.Scoring, [self._scoring(each, parts) for each in recording.attention])
        self.longest = min((each.bias_length for each in scorings if each.bias), default=_MOST_IDS)
        layers = [each for each in self.held if isinstance(each, BlockedLinear)]
        self.most_tokens = min((layer.most_rows for layer in layers), default=_MOST_IDS)
        self.held.append(arrays := (matrices, scorings, _array(native.StateForm, self.blocks.forms)))
        self.addresses = *map(addressof, arrays), self._address(constants)
        self.programs: dict[Code, native.Program] = {}
        self.name = object()  # a pool may outlive it, so it is known by this

    def __deepcopy__(self, memo: dict[int, object]) -> Program:
        return self  # it never changes

    def _address(self, tensor: Shaped[Tensor, "..."]) -> int:
        self.held.append(tensor := tensor.detach().contiguous())
        return tensor.data_ptr()

    def _address_of(self, code: Code) -> int:
        if code not in self.programs:
            program = native.Program(addressof(code.instructions), *self.addresses, tuple(code.floats))
            self.programs.setdefault(code, program)
        return addressof(self.programs[code])

    def _matrix(self, source: Named | Weight, parts: Parts) -> native.Matrix | ctypes.Array[native.Matrix]:
        if isinstance(source, Named):
            self.held.append(layer := follow(source, parts))
            return layer.matrix
        weight = follow(source.recipe, parts)
        weight = weight.stored if isinstance(weight, Table) else weight
        if type(weight) not in (Tensor, nn.Parameter) or weight.dtype not in FORMATS or len(weight) > _MOST_IDS:
            raise Unsupported("one of its weights is not a plain tensor of float32, bfloat16 or float16")
        if source.is_table:
            table = native.Matrix(self._address(weight), None, None, *weight.shape, FORMATS[weight.dtype])
            self.held.append(table)
            return table
        stacked = weight if weight.ndim == 3 else weight[None]
        stack = BlockedStack([BlockedLinear(each.T, None, self.kernels, self.arena) for each in stacked])
        self.held.append(stack)
        return stack.matrix

    def _scoring(self, call: AttentionCall, parts: Parts) -> native.Scoring:
        def address(recipe: Recipe | None) -> int | None:
            if recipe is None:
                return None
            return self._address(nn.functional.pad(follow(recipe, parts).float(), (0, native.SPAN)))  # for whole spans

        scale, window, softcap, *_ = call.scoring
        length = 0 if call.bias is None else follow(call.bias, parts).shape[-1]
        settings = call.is_cross, call.buffer, call.heads, window or 0, scale, softcap or 0
        return native.Scoring(*settings, address(call.sinks), address(call.bias), length, call.is_latent)

    def refusal(self, plan: Plan) -> str | None:
        if plan.records and not (plan.layers and self.recording.hidden_states):
            return "The state records hidden states, which the fast step does not keep. Leave them out of `record`."
        inputs = {name: each for name, each in plan.inputs.items() if name != "routing" or plan.keeps_cache}
        if others := [name for name, each in inputs.items() if not _is_as_for_text(name, each)]:
            return f"The call has `{min(others)}`, and the fast step takes only ids at their own positions."
        return rescaling_refusal(plan) or autocast_refusal()

    def run(self, batch: Batch, crossing: Crossing | None = None) -> Output | None:
        variant, are_all_kept = self.recording.keeping(batch.layers), len(batch.kept) == len(batch.ids)
        code, is_one_run = variant.code, are_all_kept and not batch.routes and not batch.layers
        result = _floats(code, len(batch.ids), Space.LOGITS if is_one_run else Space.BODY)
        if (made := self._run_on(batch, code, crossing, result, is_logits=is_one_run)) is None:
            return None
        if is_one_run:
            return Output(result, (), made)
        of_kept = self._tail(code, result if are_all_kept else result[batch.kept])
        # The last layer's hidden states take most of the tail, but not the output layer.
        end = max((note.end for note in variant.hidden_states), default=0)
        of_all = of_kept if are_all_kept else self._tail(code, result.clone(), end) if end > code.body else {}
        hidden = tuple(_read(note, {Space.BODY: result} | of_all).clone()[None] for note in variant.hidden_states)
        routing = _routing(variant, result, batch.kept, of_kept) if batch.routes else None
        return Output(of_kept[Space.LOGITS], hidden, made, routing)

    def run_to_head(self, batch: Batch) -> Head | None:
        """Its head is all that follows the last layer that attends or recurs."""
        body = _floats(self.plain.code, len(batch.ids), Space.BODY)
        if self._run_on(batch, self.plain.code, None, body, is_logits=False) is None:
            return None
        replayed = batch.inputs.get("routing")
        return Head((body[None],), self._predict) if replayed is None or self._chooses(replayed, body) else None

    def _chooses(self, routing: Int16[Tensor, "tokens layers chosen"], body: Float[Tensor, "tokens width"]) -> bool:
        """Whether it uses those experts by itself, as it does for its own samples. It cannot be made to."""
        plain, end = self.plain, max(note.end for note in self.plain.choices)
        for own, recorded in zip(body.split(CPU_SLICE), routing.split(CPU_SLICE), strict=True):
            kept = recorded[:, -1, 0].nonzero()[:, 0].tolist()
            if not follows(_routing(plain, own, kept, self._tail(plain.code, own[kept], end))[None], recorded[None]):
                return False
        return True

    def _predict(self, body: Float[Tensor, "tokens width"]) -> Prediction:
        spaces, note = self._tail(self.plain.code, body.clone()), self.plain.head_input
        return Prediction(spaces[Space.LOGITS], note and _read(note, spaces))

    def _tail(self, code: Code, body: Float[Tensor, "tokens width"], end: int | None = None) -> _Spaces:
        """Run the rest, or up to the instruction `end`, on a copy of some tokens' values, which this overwrites."""
        spaces = {Space.BODY: body} | {space: _floats(code, len(body), space) for space in (Space.TAIL, Space.LOGITS)}
        span = code.body, len(code.instructions) if end is None else max(end, code.body)
        addresses = (each.data_ptr() for each in spaces.values())
        native.check_memory(self.kernels.run(self._address_of(code), *span, len(body), *addresses, *[None] * 6))
        return spaces

    def _run_on(
        self,
        batch: Batch,
        code: Code,
        crossing: Crossing | None,
        result: Float[Tensor, "tokens width"],
        *,
        is_logits: bool,
    ) -> dict[int, Checkpoint] | None:
        """Fill in the logits, or the values that the tail reads. Gives the new checkpoints, or None if it declines."""
        if len(batch.ids) > self.most_tokens or not isinstance(batch.store, Pool):
            return None
        (slots, starts, lengths), across = flat_tables(batch.segments), (None, None)
        positions = batch.inputs["position_ids"][:, 0].tolist() if "position_ids" in batch.inputs else batch.positions
        columns = batch.ids + positions + batch.slots + starts + lengths
        if crossing is not None:
            if not all(map(is_readable, crossing.encoded)) or max(lengths) > self.longest:
                return None
            columns += crossing.starts + crossing.lengths
            across = crossing.slots.tobytes(), describe(crossing.encoded)
        forest = Forest(batch, self.recurrence, self.blocks) if self.blocks.size else None
        end = len(code.instructions) if is_logits else code.body
        results = (None, None, result.data_ptr()) if is_logits else (result.data_ptr(), None, None)
        arguments = self._address_of(code), 0, end, len(batch.ids), *results, as_bytes(columns), slots
        others = *across, forest and forest.numbers

        def kernel(buffers: Buffers) -> bool:
            addresses = self._addresses_of(buffers)
            return addresses is not None and _is_done(self.kernels.run(*arguments, addresses, *others))

        if not batch.store.run_kernel(self.recording.forms, kernel):
            return None
        return {} if forest is None else forest.made

    def _addresses_of(self, buffers: Buffers) -> object:
        """None if the kernels cannot read one of the buffers."""
        if self.name not in buffers.addresses:
            forms = self.recording.forms
            if {index: each.shape[::2] for index, each in buffers.items()} != {
                at: each[:2] for at, each in forms.items()
            }:
                raise DecodeError("The module's layers have other shapes than when its cache was made. Wrap it again.")
            own = [buffers[index] for index in forms]
            buffers.addresses[self.name] = describe(own) if all(map(is_readable, own)) else None
        return buffers.addresses[self.name]


def _floats(code: Code, tokens: int, space: Space) -> Float[Tensor, "tokens width"]:
    return torch.empty(tokens, code.floats[space], dtype=torch.float32, device="cpu")


def _read(note: Note, spaces: _Spaces) -> Float[Tensor, "tokens width"]:
    return spaces[note.space][:, note.columns]


def _routing(
    variant: Variant, body: Float[Tensor, "tokens width"], kept: list[int], of_kept: _Spaces
) -> Int16[Tensor, "tokens layers chosen"]:
    def choices(note: Note) -> Float[Tensor, "tokens chosen"]:
        if note.space is Space.BODY:
            return body[:, note.columns]
        own = body.new_full((len(body), note.columns.stop - note.columns.start), -1)
        own[kept] = _read(note, of_kept)
        return own

    return as_routing([choices(note) for note in variant.choices])


def _is_as_for_text(name: str, values: Shaped[Tensor, "tokens ..."]) -> bool:
    """A processor gives types for text too. Text after an image has one position on all axes of a multimodal RoPE."""
    if name == "position_ids":
        return values.ndim == 2 and bool((values == values[:, :1]).all())
    return name == "mm_token_type_ids" and not values.any()


def autocast_refusal() -> str | None:
    if not torch.is_autocast_enabled("cpu"):
        return None
    return "Autocast is on, and the fast step computes in float32. Call the model outside `torch.autocast`."


def _array(kind: type[T], items: Sequence[object]) -> ctypes.Array[T]:
    return (kind * len(items))(*items)


def _is_done(status: int) -> bool:
    native.check_memory(status)
    return status == Status.DONE
