"""Small trials of what the laws take for granted. They run on a copy in eval mode with no hooks, so none is skipped."""

from dataclasses import dataclass
from typing import cast

import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.torch_version import TorchVersion
from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.base.memory import is_out_of_memory
from fdecode.core.base.pytrees import take_rows
from fdecode.core.base.tracing import is_readable
from fdecode.core.model.code import library_of
from fdecode.core.model.model import ModelInputs
from fdecode.core.model.params import can_run_apart, unwatched
from fdecode.core.public import DecodeError, Model, append, forward, forward_each, init
from fdecode.core.state.state import logits_of
from fdecode.hf.calls import DecoderCall
from fdecode.hf.structure import embeds_ids_for_each_layer

_MENDED = "5.25"  # the census finds transformers' own layers right from this version on
_takes_embeds = WeakIdKeyDictionary()  # by config


def needs_a_trial(module: nn.Module) -> bool:
    """Whether it has layers that the census does not vouch for, and can be tried in this process alone."""
    is_foreign = any(library_of(type(each)) not in ("torch", "transformers", "fdecode") for each in module.modules())
    return (is_foreign or _is_old()) and can_run_apart(module)


def _is_old() -> bool:
    return TorchVersion(transformers.__version__) < _MENDED


def broken_law(model: Model, name: str) -> str | None:
    """Why the model cannot be served, if it looks ahead, mixes its rows, or gives other logits from its cache."""
    ids = torch.arange(1, 8, device="cpu") * (model.vocab_size // 8)
    first, later, other = ids[:1], ids[1:4], ids[4:]

    def ahead(own: Int[Tensor, "3"], beside: Int[Tensor, "3"]) -> list[Float[Tensor, "vocab"]]:
        start = init(model, [first, beside[-1:]], [[1], [1]], max_new_tokens=5, eos_token_id=[], seed=0)
        return [logits_of(each)[0] for each in forward_each(model, start, torch.stack([own, beside]))]

    try:
        expected, other_future, other_row = ahead(later, later), ahead(other, later), ahead(later, other)
        state = init(model, first[None], [[1]], max_new_tokens=5, eos_token_id=[], seed=0)
        for token in later:
            state = append(forward(model, state), token[None])
        cached = logits_of(forward(model, state))[0]
    except Exception as error:  # it may need other inputs than ids
        if is_out_of_memory(error):
            raise
        return None
    rounding = 16 * torch.finfo(getattr(model.parts.module, "dtype", torch.float32)).eps
    if _differ(other_future[0], expected[0], max(1e-3, rounding)):
        remedy = f"Upgrade transformers to {_MENDED} or later." if _is_old() else "Remove the layer that lets them."
        return f"The tokens of {name} attend to later ones, so its logits are wrong. {remedy}"
    if _differ(other_row[-1], expected[-1], max(1e-3, rounding)):
        return f"A layer of {name} mixes the rows of a call, so a row's logits would move with its batch. Remove it."
    # Calls of other shapes round differently, which layers that quantize their inputs magnify.
    if _differ(cached, expected[-1], max(0.02, rounding)):
        return (
            f"A layer of {name} goes by a token's place in the call, or reads earlier tokens that its cache does not "
            "keep, so decode steps would be wrong. To run whole rows with no cache, use "
            "`fd.wrap(lambda ids: module(ids).logits)`."
        )
    return None


def _differ(found: Float[Tensor, "vocab"], expected: Float[Tensor, "vocab"], tolerance: float) -> bool:
    usable = expected > -1e4  # a model may ban some ids
    found, expected = found[usable], expected[usable]
    return bool(usable.any() and (found - expected).abs().max() > tolerance * expected.abs().max())


@dataclass(eq=False)
class EmbedsTrial:
    """Some models read more from an id than its embedding, such as an input for each layer or a route to an expert."""

    call: DecoderCall
    has_passed: bool

    @staticmethod
    def of(call: DecoderCall, *, has_passed: bool) -> "EmbedsTrial":
        """A model that is packed may have passed in that trial."""
        if has_passed:
            _takes_embeds[call.config] = True
        return EmbedsTrial(call, call.config in _takes_embeds)

    def __call__(self, model: Model, context: ModelInputs) -> None:
        """Raise unless the model takes embeddings as it takes ids. It is tried once, with the first row's `context`."""
        if self.has_passed:
            return
        refusal = "This model cannot take `append(embeds=)`: it needs the ids of tokens, and not only their embeddings"
        if embeds_ids_for_each_layer(self.call.module):
            raise DecodeError(f"{refusal}.")
        try:
            logits = None if torch.compiler.is_compiling() else self._both_ways(model, context)
        except Exception as error:  # this runs the model's own code, which may raise anything
            if is_out_of_memory(error):
                raise
            raise DecodeError(f"{refusal} ({error!s:.200}).") from error
        if logits is None or not all(map(is_readable, logits)):
            raise DecodeError(
                "Under `vmap` and `torch.compile`, nobody can check that this model takes `append(embeds=)`. Run one "
                "`fd.forward` with it outside them first."
            )
        tolerance = max(1e-3, 16 * torch.finfo(logits[0].dtype).eps)
        if not torch.allclose(*(each.float().softmax(-1) for each in logits), rtol=tolerance, atol=1e-6):
            raise DecodeError(f"{refusal}.")
        self.has_passed = _takes_embeds[self.call.config] = True

    @torch.no_grad()
    def _both_ways(self, model: Model, context: ModelInputs) -> list[Float[Tensor, "1 _ vocab"]]:
        fn, embed = model.fn, model.parts.embed
        assert isinstance(embed, nn.Module)
        context = take_rows(context, torch.zeros(1, dtype=torch.long))
        if can_run_apart(self.call.module):  # sharded weights are gathered by hooks, so those must stay
            fn, embed = self.call.on(unwatched(self.call.module)), unwatched(embed)
            context.pop("adapter_names", None)
        index, signature = torch.arange(3, device=model.device)[None], model.signature
        ids, positions = (index + 5) % model.vocab_size, index + signature.position_offset
        positions = positions if "position_ids" in signature else None
        mask = index >= 0 if "attention_mask" in signature else None
        ways = ((ids, context), (None, context | {"inputs_embeds": embed(ids)}))
        return [cast(Tensor, fn(tokens, positions, mask, None, **inputs)[0]) for tokens, inputs in ways]
