"""What runs a batch. The module's own code always can; a snapshot may have a faster runner."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol, cast, runtime_checkable

import numpy as np
from jaxtyping import Float, Int16
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree
from fdecode.core.base.transfers import mirrored, send
from fdecode.core.cache.checkpoints import Checkpoint
from fdecode.core.cache.slots import Index
from fdecode.core.forward.capability import quick_operators
from fdecode.core.forward.model_inputs import as_logits, sequence_arguments
from fdecode.core.forward.packed.attention import attentions_of
from fdecode.core.forward.packed.batch import Batch
from fdecode.core.forward.packed.cache import PackedCache
from fdecode.core.forward.packed.planner import Plan
from fdecode.core.model.model import Capability, Head, Model, as_head
from fdecode.core.state.record import of_layers


class Output(NamedTuple):
    logits: Float[Tensor, "_kept _vocab"]
    hidden_states: tuple[Float[Tensor, "..."], ...] = ()  # `[1, tokens, width]` by layer, if the batch records them
    checkpoints: Mapping[int, Checkpoint] = MappingProxyType({})  # that its recurrent layers have made, by slot
    routing: Int16[Tensor, "_tokens _layers _chosen"] | None = None  # if the batch `routes`


@runtime_checkable
class Runner(Protocol):
    """It stores each token's keys and values in its slot. If it returns None, the next runner is given the batch."""

    @property
    def differentiable(self) -> bool:
        """Whether it can write to a tape, and not only to a pool."""
        ...

    def refusal(self, plan: Plan) -> str | None:
        """Why it cannot run the plan's batches, in a plain sentence, or None if it can."""

    def run(self, batch: Batch) -> Output | None: ...

    def run_to_head(self, batch: Batch) -> Head | None:
        """Run all but the output layer, so that logits can be computed for a few tokens at a time."""


def runners_of(model: Model, capability: Capability) -> list[Runner]:
    """The fastest first."""
    return [*cast(tuple[Runner, ...], model.parts.runners), ModuleRunner(model, capability)]


def rescaling_refusal(plan: Plan) -> str | None:
    """For a runner that has recorded the model's RoPE as it is for short rows."""
    rescaling = plan.model.parts.rescaling
    if rescaling is None or max(max(job.lengths) for job in plan.jobs) <= rescaling.after:
        return None
    return f"A row is longer than {rescaling.after} tokens, past which the model's RoPE is rescaled."


class ModuleRunner:
    """Calls the model's `fn` on one row of all the tokens, with a `PackedCache` as its cache."""

    differentiable = True

    def __init__(self, model: Model, capability: Capability) -> None:
        self.model, self.capability = model, capability

    def refusal(self, plan: Plan) -> None:
        return None

    def run(self, batch: Batch) -> Output:
        kept, flags = batch.kept, dict[str, object]({"output_hidden_states": True} if batch.records else {})
        flags |= {"output_routing": True} if batch.routes else {}
        if "logits_to_keep" in self.model.signature:
            are_last = not kept or kept[0] == len(batch.ids) - len(kept)
            flags["logits_to_keep"] = max(1, len(kept)) if are_last else mirrored(np.array(kept), self.model.device)
            kept = [*range(len(kept))]
        with quick_operators(self.model, self.capability):
            logits, _, recorded = self.call(batch, cache := self.cache_for(batch), **flags)
        logits = as_logits(self.model, Index(kept).select(logits[0]))
        routing = recorded["routing"][0][0] if batch.routes else None
        return Output(logits, of_layers(recorded.get("hidden_states", ()), batch.layers), cache.checkpoints(), routing)

    def run_to_head(self, batch: Batch) -> Head:
        result, _, recorded = self.call(batch, self.cache_for(batch), defer_head=True, output_head_input=True)
        return as_head(result, recorded)

    def cache_for(self, batch: Batch) -> PackedCache:
        on_cpu = self.model.device.type == "cpu"
        return PackedCache(batch, self.capability.packing, attentions_of(self.model), on_cpu=on_cpu)

    def call(self, batch: Batch, cache: PackedCache, **flags: object) -> tuple[PyTree, ...]:
        model = self.model
        inputs = dict(batch.inputs)
        if "position_ids" in model.signature and "position_ids" not in inputs:
            inputs["position_ids"] = send(np.array(batch.positions), model.device)
        if "inputs_embeds" not in inputs and "input_ids" not in inputs:
            inputs["input_ids"] = send(np.array(batch.ids), model.device)
        inputs = {name: each[None] for name, each in inputs.items()} | flags
        with model.weights.watching():
            return model.fn(*sequence_arguments(inputs), None, cache, **inputs)
