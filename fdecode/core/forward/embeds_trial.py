"""Find out whether a model takes the embeddings of tokens as it takes their ids, which embedded tokens rely on.

Some read more from an id than its embedding, such as an input for every layer, or a route to an expert.
"""

from weakref import WeakSet

import torch

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import take_rows
from fdecode.core.base.tracing import is_traced
from fdecode.core.model.model import Freedom, Model, ModelInputs, ModelParts
from fdecode.core.state.embeds import has_appended_embeds
from fdecode.core.state.state import State

_passed = WeakSet[ModelParts]()


def check_takes_embeds(model: Model, state: State, context: ModelInputs) -> None:
    """A model is tried once, with the `context` of the first row. One that is packed has passed a harder trial."""
    ask = model.parts.freedom
    if ask is None or is_traced() or model.parts in _passed or not has_appended_embeds(state):
        return
    if ask(False) in (Freedom.NONE, Freedom.PACK):  # with no freedom, someone would see the calls
        return
    refusal = "This model cannot take `append(embeds=)`: it needs the ids of tokens, and not only their embeddings"
    try:
        agrees = _agrees(model, take_rows(context, torch.zeros(1, dtype=torch.long)))
    except Exception as error:  # this runs the model's own code, which may raise anything
        raise DecodeError(f"{refusal} ({error!s:.200}).") from error
    if not agrees:
        raise DecodeError(f"{refusal}.")
    _passed.add(model.parts)


@torch.no_grad()
def _agrees(model: Model, context: ModelInputs) -> bool:
    assert model.parts.embed is not None
    index, signature = torch.arange(3, device=model.device)[None], model.signature
    ids, positions = (index + 5) % model.vocab_size, index + signature.position_offset
    shared = positions if "position_ids" in signature else None, index >= 0 if "attention_mask" in signature else None
    embeds, logits = model.parts.embed(ids), []
    for tokens, inputs in ((ids, context), (None, context | {"inputs_embeds": embeds})):
        kind = model.device.type
        with torch.random.fork_rng([] if kind == "cpu" else [model.device], device_type=kind):  # the same dropout
            logits.append(model.fn(tokens, *shared, None, **inputs)[0].float().softmax(-1))
    return torch.allclose(*logits, rtol=max(1e-3, 16 * torch.finfo(embeds.dtype).eps), atol=1e-6)
