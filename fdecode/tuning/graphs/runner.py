"""Run small batches by replaying CUDA graphs. Each is captured when it is first needed, and tried on that batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, NoReturn, TypeAlias, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.core.base.errors import DecodeError, summary
from fdecode.core.base.locks import fork_safe_lock
from fdecode.core.base.memory import is_out_of_memory
from fdecode.core.base.torch_internals import inference_mode
from fdecode.core.base.tracing import autocast_type
from fdecode.core.cache.pool import Buffers, EntryForm, Pool, form_of
from fdecode.core.cache.slots import Index
from fdecode.core.forward.capability import capability_of
from fdecode.core.forward.model_inputs import as_logits
from fdecode.core.forward.packed.attention import PackedCache, attentions_of
from fdecode.core.forward.packed.batch import Batch, trial_batch
from fdecode.core.forward.packed.planner import Plan
from fdecode.core.forward.packed.runner import ModuleRunner, Output, rescaling_refusal
from fdecode.core.forward.packed.triton_attention import TritonAttention, addresses_of, plan_for
from fdecode.core.kernels.spans import SpanPlan
from fdecode.core.model.model import Model
from fdecode.tuning.graphs.graph import MOST_TOKENS, Forward, Graph, Inputs, Workspace, padded_size, room_for
from fdecode.tuning.graphs.host_reads import NoHostReads, NotCapturable

_Replay: TypeAlias = Callable[[Graph, list[int]], Float[Tensor, "_kept _vocab"]]


class _OtherTypes(Exception):
    """The pool was begun under another autocast than the graph was captured under."""


class _Family(NamedTuple):
    """The graphs for one kind of input, under one setting of autocast."""

    forms: dict[int, EntryForm]  # of the pool's buffers
    tile: int
    graphs: dict[tuple[int, int], Graph]  # by their tokens and their room


class GraphRunner:
    """The graphs read the weights of `model` where they are, so those may change but must not move."""

    differentiable = False

    def __init__(self, model: Model, forward: Forward, *, fuses: bool) -> None:
        self.model, self.forward, self.own_code = model, forward, ModuleRunner(model, capability_of(model))
        self.workspace, self.lock = Workspace(model.device), fork_safe_lock()
        self.families: dict[Hashable, _Family | str] = {}  # or why there is none
        self.fuses, self.why_unfused = fuses, None
        for tokens in (1, 2)[: 1 + fuses]:  # `torch.compile` has one program for one token, and one for more
            self.run(trial_batch(Pool(), [tokens], [1] * tokens, model.signature.position_offset))

    def __deepcopy__(self, memo: dict[int, object]) -> GraphRunner:
        return self  # it keeps alive the weights that it reads

    def __reduce__(self) -> NoReturn:
        raise DecodeError("A snapshot cannot be pickled. Send the module, and make the snapshot in each process.")

    def fault(self, inputs: Inputs | None = None) -> str | None:
        """Why no graph runs calls with these inputs, as far as that has been tried."""
        family = self.families.get(self._kind(inputs or {}))
        return family if isinstance(family, str) else None

    def refusal(self, plan: Plan) -> str | None:
        if plan.records:
            return "The state records hidden states, which a CUDA graph does not keep. Leave them out of `record`."
        if plan.size > MOST_TOKENS:
            return f"The call has {plan.size} tokens, and CUDA graphs take up to {MOST_TOKENS}."
        fault = self.fault(plan.inputs)
        return rescaling_refusal(plan) or (fault and without_graphs(fault))

    def run_to_head(self, batch: Batch) -> None:
        return None

    def run(self, batch: Batch) -> Output | None:
        if len(batch.ids) > MOST_TOKENS or not isinstance(pool := batch.store, Pool):
            return None
        # Tensors made in inference mode could not be written outside it.
        with self.lock, inference_mode(False), torch.no_grad():
            if (kind := self._kind(batch.inputs)) not in self.families:
                self.families[kind] = self._family(batch.inputs)
            if isinstance(family := self.families[kind], str):
                return None
            size = padded_size(len(batch.ids))
            plan = plan_for(batch.segments, family.tile, batch.slots + [0] * (size - len(batch.ids)))
            replay = partial(self._replay, family, pool, batch, plan)
            try:
                if (shape := (size, room_for(plan, size))) not in family.graphs:
                    family.graphs[shape] = self._tried(shape, len(family.forms) // 2, batch, replay)
                return Output(replay(family.graphs[shape], batch.kept))
            except NotCapturable as reason:
                self.families[kind] = str(reason)
            except _OtherTypes:
                pass
        return None

    def _kind(self, inputs: Inputs) -> Hashable:
        shapes = frozenset((name, each.shape[1:], each.dtype) for name, each in _others(inputs).items())
        return shapes, autocast_type(self.model.device)

    def _family(self, inputs: Inputs) -> _Family | str:
        """Run one token as `wrap` would, to see what the layers cache and whether our kernel reads it."""
        model = self.model
        batch = trial_batch(pool := Pool(), [1], [1], model.signature.position_offset)
        cache = PackedCache(batch, attentions_of(model))
        self.own_code.call(batch._replace(inputs={name: each[:1] for name, each in inputs.items()}), cache)
        if (reason := cache.refusals.get(TritonAttention.name)) is not None:
            return f"they need our Triton attention, but {reason}"
        forms = {index: form_of(each) for index, each in pool.buffers.items()}
        graph = Graph(self.workspace, 2, 2, len(forms) // 2, _others(inputs))
        try:
            self.forward(graph.inputs, graph.tables, fused=False)  # kernels are tried in their first use
            with NoHostReads():
                self.forward(graph.inputs, graph.tables, fused=False)
        except Exception as error:  # this runs the model's own code, which may raise anything
            return _reason(error)
        return _Family(forms, next(each.tile for each in cache.attentions if isinstance(each, TritonAttention)), {})

    def _tried(self, shape: tuple[int, int], layers: int, batch: Batch, replay: _Replay) -> Graph:
        """A new graph that has given the module's own logits for the batch. If fusing fails, it does without."""
        graph, every = Graph(self.workspace, *shape, layers, _others(batch.inputs)), [*range(len(batch.ids))]
        try:
            graph.capture(self.forward, fused=self.fuses)
        except Exception as error:
            reason = _reason(error)
        else:
            if _agree(replay(graph, every), self.own_code.run(batch._replace(kept=every)).logits, graph.logits.dtype):
                return graph
            reason = "a graph gave other logits than its own code"
        if not self.fuses:
            raise NotCapturable(reason)
        self.fuses, self.why_unfused = False, reason
        return self._tried(shape, layers, batch, replay)

    def _replay(
        self, family: _Family, pool: Pool, batch: Batch, plan: SpanPlan, graph: Graph, kept: list[int]
    ) -> Float[Tensor, "kept vocab"]:
        def launch(buffers: Buffers) -> Float[Tensor, "tokens vocab"]:
            if (name := tuple(family.forms.values())) not in buffers.addresses:
                if {index: form_of(each) for index, each in buffers.items()} != family.forms:
                    raise _OtherTypes
                buffers.addresses[name] = addresses_of([buffers[index] for index in sorted(buffers)])
            return graph.replay(batch, plan, cast(np.ndarray, buffers.addresses[name]))

        shared = pool.run_kernel(family.forms, launch, self.model.device)
        logits = as_logits(self.model, Index(kept).select(shared))
        return logits.clone() if logits is shared else logits


def without_graphs(fault: str) -> str:
    return f"The model has no CUDA graphs, so its own code runs: {fault}."


def _others(inputs: Inputs) -> Inputs:
    """Those for which a graph needs further buffers."""
    return {name: each for name, each in inputs.items() if name not in ("input_ids", "position_ids") or each.ndim > 1}


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    return str(error) if isinstance(error, NotCapturable) else f"capturing it raised {summary(error)}"


def _agree(ours: Float[Tensor, "tokens vocab"], expected: Float[Tensor, "tokens vocab"], dtype: torch.dtype) -> bool:
    """Loosely, since rounding may send a token to another expert. A graph that misreads its inputs is far off."""
    counts = expected.abs() < 1e4  # some models ban tokens
    error, size = (each.where(counts, 0).norm(dim=1) for each in (ours - expected, expected))
    return bool((error <= max(0.05, 32 * torch.finfo(dtype).eps) * size).all())
