"""Give a transformers model on a GPU its CUDA graphs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from fdecode.core.base.torch_internals import PyTree, dynamo_settings, hooks_in
from fdecode.core.cache.slots import Rows
from fdecode.core.forward.capability import capability_of
from fdecode.core.forward.model_inputs import sequence_arguments
from fdecode.core.forward.packed.batch import Tokens
from fdecode.core.forward.packed.runner import Output
from fdecode.core.forward.packed.triton_attention import operands
from fdecode.core.kernels.spans import SPAN
from fdecode.core.model.model import Batching, Model
from fdecode.core.model.params import can_run_apart, with_params
from fdecode.core.state.record import of_layers
from fdecode.hf.calls import DecoderCall
from fdecode.hf.mixers import is_mixer, mixed
from fdecode.hf.packed import causal_mask, prepare_to_record, recurs, scoring_of, with_settings
from fdecode.hf.rope import rescaling_layers, unscaled
from fdecode.hf.routing import Routers
from fdecode.hf.structure import is_experts, reads_attention_setting
from fdecode.hf.tuning.capturable import CapturableOperators
from fdecode.hf.twin import Survey, change, intercepted
from fdecode.tuning.graphs.graph import NO_EXTRAS, Extras, Inputs, Tables
from fdecode.tuning.graphs.runner import GraphRunner
from fdecode.tuning.step.constants import parts_of

_NAME = "fdecode_graph"
_SETTINGS = {"_attn_implementation_internal": _NAME, "_experts_implementation_internal": "grouped_mm"}
# The blocks of all models count as one function. A float that is not fixed would be sent from the host.
_FUSING = {"recompile_limit": 256, "specialize_float": True}


def graphs_for(model: Model, *, fuses: bool) -> GraphRunner | str:
    """The model's graphs, or why it has none."""
    call, capability = model.fn, capability_of(model)
    assert isinstance(call, DecoderCall)
    if hook := next((each for each in call.surveyor.renewed().additions() if not each.is_trainers()), None):
        return f"it has {hook}, and hooks and replaced `forward`s need Python to run"
    if capability.batching is not Batching.PACKED:
        return f"its calls are not packed. {str(capability.reason).rstrip('.')}"
    if not can_run_apart(call.module):
        return "its weights are split over several processes"
    if capability.packing.expands:
        return "its attention expands all the cached tokens in each call, as latent attention does, so no size is fixed"
    return GraphRunner(model, GraphForward(call, capability.packing.owners), fuses=fuses)


class GraphForward:
    """Runs a new twin each time, so that a graph never reads a tensor that an earlier run has left on a layer."""

    def __init__(self, call: DecoderCall, owners: Mapping[int, int]) -> None:
        self.call, self.owners = dataclasses.replace(call, rescaling=()), owners
        self.held = parts_of(call.module)  # so that a buffer that is replaced by an equal one stays where it is

    def __call__(self, inputs: Inputs, tables: Tables, *, fused: bool, extras: Extras = NO_EXTRAS) -> Output:
        twin = self._twin(tables, fused, extras)
        given: dict[str, PyTree] = {name: each[None] for name, each in inputs.items()}
        ids, positions = sequence_arguments(given)
        given["position_ids"] = positions if "position_ids" in self.call.signature else None
        given |= {"input_ids": None if "inputs_embeds" in given else ids}
        mask = torch.ones_like(ids, dtype=torch.bool)
        given["attention_mask"] = mask if tables.addresses else None  # or attention would look for packed rows
        given["output_hidden_states"] = True if extras.layers else None
        routers = Routers(twin, self.call.decoder_path, ids.shape, None) if extras.routes else None
        with dynamo_settings(**_FUSING) if fused else nullcontext(), CapturableOperators(mask):
            outputs = self.call.run(twin if routers is None else routers.module, given, None, use_cache=False)
        hidden = of_layers(outputs.hidden_states, extras.layers) if extras.layers else ()
        return Output(outputs.logits[0], hidden, routing=None if routers is None else routers.used()[0])

    def _twin(self, tables: Tables, fused: bool, extras: Extras) -> nn.Module:
        # Autocast keeps its casts of weights that require gradients, and a graph would read those after they are gone.
        trained = [(name, each) for name, each in self.call.module.named_parameters() if each.requires_grad]
        twin = with_params(self.call.module, {name: nn.Parameter(each.detach(), False) for name, each in trained})
        layers = list(twin.eval().modules())
        if extras.layers:
            prepare_to_record(Survey(twin))
        for layer in (*filter(is_experts, layers), *filter(reads_attention_setting, layers)):
            vars(layer)["config"] = with_settings(vars(layer)["config"], _SETTINGS)
            # A layer that reads another's cache writes the same keys and values there again.
            if (index := self.owners.get(own := vars(layer).get("layer_idx", -1), own)) in tables.addresses:
                vars(layer)[_NAME] = tables.addresses[index], tables.plan
        mixers = {layer for layer in layers if is_mixer(layer) and recurs(layer, self.call.kinds or ())}
        for layer in mixers:
            change(layer, intercepted(layer, partial(mixed, tables.states)))
        for layer in rescaling_layers(twin):
            unscaled(layer)
        # The blocks of these need Python, and are not fused.
        watched = mixers | set(filter(is_experts, layers) if extras.routes else ())
        for stack in (each for each in layers if fused and isinstance(each, nn.ModuleList)):
            attending = (each for each in stack if any(_NAME in vars(part) for part in each.modules()))
            for block in (each for each in attending if watched.isdisjoint(each.modules())):
                vars(block)["forward"] = partial(_compiled(), block)
                # Only transformers' idle hooks can be here. They cannot be compiled, and only the block's own counts.
                for hooks in (each for part in [*block.modules()][1:] for each in hooks_in(vars(part))):
                    hooks.clear()
        return twin


def _own_forward(block: nn.Module, *arguments: PyTree, **named: PyTree) -> PyTree:
    return type(block).forward(block, *arguments, **named)


@functools.cache
def _compiled() -> Callable[..., PyTree]:
    """Blocks of one kind share a program, so compiling takes as long for 80 as for one."""
    return torch.compile(_own_forward, dynamic=True, fullgraph=True, options={"emulate_precision_casts": True})


def _attention(
    layer: Any, query: Rows, key: Rows, value: Rows, attention_mask: object, **options: Any
) -> tuple[Tokens, None]:
    (addresses, plan), scoring = getattr(layer, _NAME), scoring_of(query, attention_mask, **options)
    tensors = (each[0].transpose(0, 1) for each in (operands(query), key, value))
    return torch.ops.fdecode.attend(*tensors, addresses, plan, len(plan) // SPAN, True, *scoring[:4])[None], None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, causal_mask)
