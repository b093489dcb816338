"""Run a model's decoder once, and its output layer on a few positions at a time.

Models scale or cap their logits in their own `forward`, so that is what runs, with the decoder's result put in.
"""

from collections.abc import Callable
from functools import partial
from operator import is_

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from transformers.utils.generic import ModelOutput

from fdecode.core.base.torch_internals import PyTree
from fdecode.core.model.model import Head, ModelInputs
from fdecode.core.model.params import with_params
from fdecode.hf.twin import Survey

_PLAIN = (Tensor, nn.Parameter)


def deferred_head(
    module: nn.Module,
    decoder_path: str,
    run: Callable[[nn.Module, ModelInputs], Shaped[Tensor, "_ _ _"]],
    inputs: ModelInputs,
    media: frozenset[str],
) -> Head | None:
    """`run` gives a module's logits. The result is None unless those follow from the decoder's last hidden state."""
    decoder, results = module.get_submodule(decoder_path), []
    inputs = {name: value for name, value in inputs.items() if name != "logits_to_keep"}
    # What runs around the decoder would embed all the tokens again for each slice of logits.
    least = {name: _first_token(name, value) for name, value in inputs.items() if name not in media}

    def result_with(hidden: Float[Tensor, "_ _ _"]) -> ModelOutput:
        return type(results[0])(**{**results[0], "last_hidden_state": hidden})

    def decode(*arguments: PyTree, **named: PyTree) -> ModelOutput:
        results.append(result := decoder(*arguments, **named))
        return result_with(result.last_hidden_state[:1, :1]) if hasattr(result, "last_hidden_state") else result

    def logits_of(hidden: Float[Tensor, "n width"]) -> Shaped[Tensor, "n vocab"]:
        return run(replaying(lambda *_, **__: result_with(hidden[None])), least)[0]

    replaying = _replacer(_as_it_is_now(module, decoder_path) if torch.is_grad_enabled() else module, decoder_path)
    is_apart = run(_replacer(module, decoder_path)(decode), inputs).shape[:2] == (1, 1) and len(results) == 1
    hidden = getattr(results[0], "last_hidden_state", None) if is_apart else None
    return Head(hidden, logits_of) if hidden is not None and hidden.ndim == 3 else None


def _first_token(name: str, value: PyTree) -> PyTree:
    if value is not None and name == "inputs_embeds":
        return value[:, :1]
    is_by_token = name in ("input_ids", "attention_mask", "position_ids") or name.endswith("token_type_ids")
    return value[..., :1] if is_by_token and value is not None else value


def _replacer(module: nn.Module, path: str) -> Callable[[Callable[..., ModelOutput]], nn.Module]:
    """A function that gives a twin of the module, with another `forward` for the layer at `path`."""
    survey, chosen = Survey(module), partial(is_, module.get_submodule(path))
    return lambda forward: survey.twin(chosen, lambda _: {"forward": forward})


def _as_it_is_now(module: nn.Module, decoder_path: str) -> nn.Module:
    """A copy for the backward pass, by when the module may have other parameters, or another adapter switched on."""
    own = module.named_parameters(remove_duplicate=False)
    outside = {each: name for name, each in own if not name.startswith(f"{decoder_path}.")}
    return with_params(module, {name: each.view_as(each) for each, name in outside.items() if type(each) in _PLAIN})
