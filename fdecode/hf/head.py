"""Run a model's decoder once, and its output layer on a few positions at a time.

Models scale or cap their logits in their own `forward`, so that is what runs, with the decoder's result put in.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias, cast

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from fdecode.core.base.torch_internals import PyTree, is_sharded
from fdecode.core.model.model import Head, ModelInputs, Prediction
from fdecode.core.model.params import with_params
from fdecode.hf.sharded import without_shards
from fdecode.hf.twin import Survey, intercepted
from fdecode.hf.wrappers import inner_model

_PLAIN = (Tensor, nn.Parameter)

Run: TypeAlias = Callable[[nn.Module, ModelInputs], Shaped[Tensor, "_ _ _"]]
"""From a twin of the module to its logits."""

Changes: TypeAlias = dict[nn.Module, Mapping[str, object]]


class Runs(NamedTuple):
    once: Run  # through any wrapper that averages gradients
    again: Run  # for each slice
    is_parallel: bool  # whether other ranks take part in the backward pass


def noting_head_input(module: nn.Module, note: Callable[[Float[Tensor, "..."]], object]) -> Changes:
    """The changes that show `note` what the output layer is given."""

    def watch(_: nn.Module, call: Callable[..., PyTree], hidden: Float[Tensor, "..."], /, *others: PyTree) -> PyTree:
        note(hidden)
        return call(hidden, *others)

    head = cast(PreTrainedModel, inner_model(module)).get_output_embeddings()
    return {head: intercepted(head, watch)} if isinstance(head, nn.Module) else {}


def head_input_among(
    noted: list[Float[Tensor, "..."]], logits: Shaped[Tensor, "batch n _"]
) -> Float[Tensor, "batch n width"] | None:
    """None unless the output layer was called once, with a vector for each of the logits."""
    return noted[0] if len(noted) == 1 and noted[0].shape[:-1] == logits.shape[:2] else None


def deferred_head(
    module: nn.Module, decoder_path: str, runs: Runs, inputs: ModelInputs, media: frozenset[str]
) -> Head | None:
    """The result is None unless the logits follow from the decoder's last hidden state."""
    decoder, results, gathered = module.get_submodule(decoder_path), [], dict[str, Tensor]()
    inputs = {name: value for name, value in inputs.items() if name != "logits_to_keep"}
    # What runs around the decoder would embed all the tokens again for each slice of logits.
    least = {name: _first_token(name, value) for name, value in inputs.items() if name not in media}

    def result_with(hidden: Float[Tensor, "_ _ _"]) -> ModelOutput:
        return type(results[0])(**{**results[0], "last_hidden_state": hidden})

    def decode(_: nn.Module, call: Callable[..., PyTree], /, *arguments: PyTree, **named: PyTree) -> ModelOutput:
        results.append(result := call(*arguments, **named))
        return result_with(result.last_hidden_state[:1, :1]) if hasattr(result, "last_hidden_state") else result

    def copying(path: str, layer: nn.Module, /, *arguments: PyTree, **named: PyTree) -> PyTree:
        """FSDP has a layer's whole weights only while that runs, and the ranks have unequally many slices."""
        if results:
            gathered.update({name: each.clone() for name, each in layer.named_parameters(path)})
        return layer.forward(*arguments, **named)

    survey, has_shards = Survey(module), is_sharded(module)
    changes: Changes = {decoder: intercepted(decoder, decode)}
    for path, layer in _leaves_around(survey, decoder) if has_shards else ():
        changes[layer] = {"forward": partial(copying, path, layer)}
    first = runs.once(survey.changed(changes), inputs)
    hidden = getattr(results[0], "last_hidden_state", None) if first.shape[:2] == (1, 1) and len(results) == 1 else None
    if hidden is None or hidden.ndim != 3:
        return None
    if (
        runs.is_parallel and first.requires_grad
    ):  # FSDP and DDP begin their work when the module's result has a gradient
        hidden = hidden + first.where(first.new_zeros((), dtype=torch.bool), 0).sum().to(hidden)
    if has_shards:
        survey = Survey(without_shards(module, gathered))
    elif torch.is_grad_enabled():
        survey = Survey(_as_it_is_now(module, decoder_path))
    rest = survey.layers[0]

    def finish(hidden: Float[Tensor, "n width"]) -> Prediction:
        skipped, noted = rest.get_submodule(decoder_path), []
        changes = {skipped: intercepted(skipped, lambda *_, **__: result_with(hidden[None]))}
        logits = runs.again(survey.changed(changes | noting_head_input(rest, noted.append)), least)
        read = head_input_among(noted, logits)
        return Prediction(logits[0], None if read is None else read[0])

    if has_shards and finish(hidden[0, :1]).logits.isnan().all() and not first.isnan().any():
        return None  # it reads a weight without calling that one's layer
    return Head((hidden,), finish)


def _leaves_around(survey: Survey, decoder: nn.Module) -> list[tuple[str, nn.Module]]:
    """The innermost layers that are neither in the decoder nor in another model beside it, such as an image tower."""
    models = (each for each in survey.layers if isinstance(each, PreTrainedModel) and decoder not in each.modules())
    inside = {layer for model in (decoder, *models) for layer in model.modules()}
    named = zip(survey.paths, survey.layers, strict=True)
    return [(path, layer) for path, layer in named if layer not in inside and not any(layer.children())]


def _first_token(name: str, value: PyTree) -> PyTree:
    if value is not None and name == "inputs_embeds":
        return value[:, :1]
    is_by_token = name in ("input_ids", "attention_mask", "position_ids") or name.endswith("token_type_ids")
    return value[..., :1] if is_by_token and value is not None else value


def _as_it_is_now(module: nn.Module, decoder_path: str) -> nn.Module:
    """A copy for the backward pass, by when the module may have other parameters, or another adapter switched on."""
    own = module.named_parameters(remove_duplicate=False)
    outside = {each: name for name, each in own if not name.startswith(f"{decoder_path}.")}
    return with_params(module, {name: each.view_as(each) for each, name in outside.items() if type(each) in _PLAIN})
