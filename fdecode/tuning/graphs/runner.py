"""Run small batches by replaying CUDA graphs. Each is captured when it is first needed, and tried on that batch."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from fdecode.core.base.errors import summary
from fdecode.core.base.locks import fork_safe_lock
from fdecode.core.base.memory import is_out_of_memory
from fdecode.core.base.torch_internals import inference_mode
from fdecode.core.base.tracing import autocast_type
from fdecode.core.cache.pool import Buffers, EntryForm, Pool, form_of
from fdecode.core.cache.slots import Index
from fdecode.core.forward.capability import capability_of
from fdecode.core.forward.model_inputs import as_logits
from fdecode.core.forward.packed.batch import Batch, Segment, trial_batch
from fdecode.core.forward.packed.planner import Plan
from fdecode.core.forward.packed.recurrence import PackedRecurrence
from fdecode.core.forward.packed.runner import ModuleRunner, Output, rescaling_refusal
from fdecode.core.forward.packed.triton_attention import TritonAttention, addresses_of, plan_for
from fdecode.core.kernels.spans import SpanPlan
from fdecode.core.model.model import Model
from fdecode.tuning.graphs.graph import (
    MOST_TOKENS,
    NO_EXTRAS,
    Extras,
    Forward,
    Graph,
    Inputs,
    Workspace,
    padded_size,
    room_for,
)
from fdecode.tuning.graphs.host_reads import NoHostReads, NotCapturable
from fdecode.tuning.graphs.states import FixedStates, is_decode_step
from fdecode.tuning.layers.linear import refuse_pickling

_TRIES = 3  # batches for a graph, since rounding may send a token to another expert


@dataclass
class _Family:
    """The graphs for one kind of input and of output, under one setting of autocast and of TF32."""

    forms: dict[int, EntryForm]  # of the pool's buffers
    tile: int
    states: FixedStates  # which its graphs share
    graphs: dict[tuple[int, int], Graph] = field(default_factory=dict)  # by their tokens and their room
    misses: Counter[tuple[tuple[int, int], bool]] = field(default_factory=Counter)  # in trials, and whether fused

    def new_graph(self, workspace: Workspace, size: int, room: int, inputs: Inputs) -> Graph:
        """If the states' buffers are too small for it, the graphs that read those go with them."""
        if self.states.buffers and self.states.rows < size:
            self.graphs.clear()
            self.states = self.states.resized(0)  # which frees the old ones first
            self.states = self.states.resized(size)
        layers = [index // 2 for index in sorted(self.forms)[::2]]
        return Graph(workspace, size, room, layers, _others(inputs), self.states)

    def addresses_in(self, buffers: Buffers) -> Int64[np.ndarray, "_"] | None:
        """None if the pool has other types, as when it was begun under another autocast."""
        if (name := tuple(self.forms.values())) not in buffers.addresses:
            fits = {index: form_of(each) for index, each in buffers.items()} == self.forms
            buffers.addresses[name] = addresses_of([buffers[index] for index in sorted(buffers)]) if fits else None
        return cast(np.ndarray | None, buffers.addresses[name])


class GraphRunner:
    """The graphs read the weights of `model` where they are, so those may change but must not move."""

    differentiable = False

    def __init__(self, model: Model, forward: Forward, *, fuses: bool) -> None:
        self.model, self.forward, self.own_code = model, forward, ModuleRunner(model, capability_of(model))
        self.workspace, self.lock = Workspace(model.device), fork_safe_lock()
        self.families: dict[Hashable, _Family | str] = {}  # or why there is none
        self.fuses, self.why_unfused, self.recurrence = fuses, None, self.own_code.capability.packing.recurrence
        for tokens in (1, 2)[: 1 + fuses]:  # `torch.compile` has one program for one token, and one for more
            self.run(self._first_batch(tokens))

    @torch.no_grad()
    def _first_batch(self, tokens: int) -> Batch:
        """For recurrent layers, the second tokens of so many rows."""
        offset = self.model.signature.position_offset
        if self.recurrence is None:
            return trial_batch(Pool(), [tokens], [1] * tokens, offset)
        rows, own = trial_batch(Pool(), [2] * tokens, [1, 1] * tokens, offset), [*range(tokens)]
        segments = [Segment(each.slots, 1, row) for row, each in enumerate(rows.segments)]
        second = rows.ids[1::2], rows.positions[1::2], rows.slots[1::2], segments, own, rows.store
        return Batch(*second, checkpoints=self.own_code.run(rows).checkpoints)

    def __deepcopy__(self, memo: dict[int, object]) -> GraphRunner:
        return self  # it keeps alive the weights that it reads

    __reduce__ = refuse_pickling

    def fault(self, inputs: Inputs | None = None, extras: Extras = NO_EXTRAS) -> str | None:
        """Why no graph runs calls with these inputs, as far as that has been tried."""
        family = self.families.get(self._kind(inputs or {}, extras))
        return family if isinstance(family, str) else None

    def refusal(self, plan: Plan) -> str | None:
        if plan.records and not plan.layers:
            return "The state records hidden states, which a CUDA graph does not keep. Leave them out of `record`."
        if plan.size > MOST_TOKENS:
            return f"The call has {plan.size} tokens, and CUDA graphs take up to {MOST_TOKENS}."
        rows = (row for job in plan.jobs for row in job.rows if row.places)
        if self.recurrence is not None and not all(row.start and len(row.places) == 1 for row in rows):
            return "A row has several tokens to run, or its first. A graph runs recurrent layers only in a decode step."
        fault = self.fault(plan.inputs, Extras(plan.routes, plan.layers))
        return rescaling_refusal(plan) or (fault and without_graphs(fault))

    def run_to_head(self, batch: Batch) -> None:
        return None

    def run(self, batch: Batch) -> Output | None:
        if len(batch.ids) > MOST_TOKENS or not isinstance(pool := batch.store, Pool):
            return None
        if self.recurrence is not None and not is_decode_step(batch):
            return None
        # Tensors made in inference mode could not be written outside it.
        with self.lock, inference_mode(False), torch.no_grad():
            if (kind := self._kind(batch.inputs, Extras(batch.routes, batch.layers))) not in self.families:
                self.families[kind] = self._family(batch.inputs)
            if isinstance(family := self.families[kind], str):
                return None
            size = padded_size(len(batch.ids))
            plan = plan_for(batch.segments, family.tile, batch.slots + [0] * (size - len(batch.ids)))
            if (shape := (size, room_for(plan, size))) not in family.graphs:
                if pool.run_kernel(family.forms, family.addresses_in, self.model.device) is None:
                    return None
                if isinstance(graph := self._tried(family, shape, batch, plan), str):
                    self.families[kind] = graph
                if not isinstance(graph, Graph):
                    return None
                family.graphs[shape] = graph
            return self._replay(family, family.graphs[shape], batch, plan)

    def _kind(self, inputs: Inputs, extras: Extras) -> Hashable:
        shapes = frozenset((name, each.shape[1:], each.dtype) for name, each in _others(inputs).items())
        return shapes, extras, autocast_type(self.model.device), torch.backends.cuda.matmul.fp32_precision

    def _family(self, inputs: Inputs) -> _Family | str:
        """Run one token as `wrap` would, to see what the layers cache and whether our kernel reads it."""
        model = self.model
        batch = trial_batch(pool := Pool(), [1], [1], model.signature.position_offset)
        cache = self.own_code.cache_for(batch)
        self.own_code.call(batch._replace(inputs={name: each[:1] for name, each in inputs.items()}), cache)
        if (reason := cache.refusals.get(TritonAttention.name)) is not None:
            return f"they need our Triton attention, but {reason}"
        forms = {index: form_of(each) for index, each in pool.buffers.items()}
        tile = next(each.tile for each in cache.attentions if isinstance(each, TritonAttention))
        states = next((each.place[0] for each in cache.checkpoints().values()), {})
        family = _Family(forms, max(1, tile), FixedStates(states))
        graph = family.new_graph(self.workspace, 2, 2, inputs)
        try:
            self.forward(graph.inputs, graph.tables, fused=False)  # kernels are tried in their first use
            with NoHostReads():
                self.forward(graph.inputs, graph.tables, fused=False)
        except Exception as error:  # this runs the model's own code, which may raise anything
            return _reason(error)
        return family

    def _tried(self, family: _Family, shape: tuple[int, int], batch: Batch, plan: SpanPlan) -> Graph | str | None:
        """A new graph that has given the module's logits for the batch, or why there is none, or None to try again."""
        graph = family.new_graph(self.workspace, *shape, batch.inputs)
        batch = batch._replace(kept=[*range(len(batch.ids))])
        try:
            graph.capture(self.forward, fused=self.fuses, extras=Extras(batch.routes, batch.layers))
        except Exception as error:
            reason = _reason(error)
        else:
            ours, expected = self._replay(family, graph, batch, plan), self.own_code.run(batch).logits
            if ours is not None and _agree(ours.logits, expected, family):
                return graph
            family.misses[shape, self.fuses] += 1
            if family.misses[shape, self.fuses] < _TRIES:
                return None
            reason = "a graph gave other logits than its own code"
        if not self.fuses:
            return reason
        self.fuses, self.why_unfused = False, f"The model has CUDA graphs, but its operators are not fused: {reason}."
        warnings.warn(self.why_unfused, stacklevel=2)
        return self._tried(family, shape, batch, plan)

    def _replay(self, family: _Family, graph: Graph, batch: Batch, plan: SpanPlan) -> Output | None:
        step = self.recurrence and PackedRecurrence(batch, self.recurrence)

        def launch(buffers: Buffers) -> Float[Tensor, "tokens vocab"] | None:
            addresses = family.addresses_in(buffers)
            return None if addresses is None else graph.replay(batch, plan, addresses, step)

        if (shared := cast(Pool, batch.store).run_kernel(family.forms, launch, self.model.device)) is None:
            return None
        logits = as_logits(self.model, Index(batch.kept).select(shared))
        routing = None if graph.routing is None else graph.routing[: len(batch.ids)].clone()
        hidden = tuple(each[..., : len(batch.ids), :].clone() for each in graph.hidden_states)
        made = {} if step is None else step.made
        return Output(logits.clone() if logits is shared else logits, hidden, made, routing)


def without_graphs(fault: str) -> str:
    return f"The model has no CUDA graphs, so its own code runs: {fault}."


def _others(inputs: Inputs) -> Inputs:
    """Those for which a graph needs further buffers."""
    return {name: each for name, each in inputs.items() if name not in ("input_ids", "position_ids") or each.ndim > 1}


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    return str(error) if isinstance(error, NotCapturable) else f"capturing it raised {summary(error)}"


def _agree(ours: Float[Tensor, "tokens vocab"], expected: Float[Tensor, "tokens vocab"], family: _Family) -> bool:
    """Up to rounding, for nine tokens in ten. No token may be wholly off, as it is if a graph misreads its inputs."""
    counts = expected.abs() < 1e4  # some models ban tokens
    error, size = (each.where(counts, 0).norm(dim=1) for each in (ours - expected, expected))
    stored = [*family.forms.values(), *family.states.buffers.values()]
    tolerance = max(0.01, *(12 * torch.finfo(each.dtype).eps for each in stored))
    return bool((error <= size).all() & ((error > tolerance * size).sum() <= len(error) // 10))
