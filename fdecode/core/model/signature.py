"""What a model accepts, found out once."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What a model's forward accepts, and what its structure says of padding. The input builder reads nothing else.

    >>> "position_ids" in fd.Signature()
    True

    Attributes:
        inputs: The names that it takes beside the ids and the cache. On an encoder-decoder, the decoder's.
        cache_keyword: The name under which the wrapped module takes its cache, if it has one.
        left_padding: Whether it accepts padding on the left. If not, rows are padded on the right.
        media: The inputs that belong to the prompt (images, audio), and are passed only in the prefill.
        placeholder_ids: The ids that stand for media in a prompt.
        types_shape_attention: Whether token types mark tokens that attend to each other in both directions.
        new_token_type: The type of generated tokens, if it is not that of the prompt's last token.
        position_offset: The position of a row's first token.
    """

    inputs: frozenset[str] = frozenset({"position_ids", "attention_mask"})
    cache_keyword: str | None = "cache"
    left_padding: bool = True
    media: frozenset[str] = frozenset()
    placeholder_ids: tuple[int, ...] = ()
    types_shape_attention: bool = False
    new_token_type: int | None = None
    position_offset: int = 0

    def __contains__(self, name: str) -> bool:
        return name in self.inputs


def signature_of(fn: Callable[..., object]) -> Signature:
    """The signature of a user's `fn`: the four usual arguments, and any that it names after them."""
    try:
        signature = inspect.signature(getattr(fn, "forward", fn))
    except ValueError:  # compiled code may not say
        return Signature()
    try:
        signature.bind_partial(*range(4))
    except TypeError:
        raise DecodeError(
            f"`fn` must take (input_ids, position_ids, attention_mask, cache), but takes {signature}. "
            "For a module that maps ids to logits, use `fd.wrap`."
        ) from None
    later = list(signature.parameters.values())[4:]
    names = {parameter.name for parameter in later if parameter.kind is not parameter.VAR_KEYWORD}
    return Signature(inputs=Signature().inputs | names)


def is_placeholder(signature: Signature, ids: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    return torch.isin(ids, ids.new_tensor(signature.placeholder_ids))
