"""Refuse a decoder whose tokens see later ones, as several do in older versions of transformers."""

import torch
import transformers
from torch.torch_version import TorchVersion
from torch.utils.weak import WeakIdKeyDictionary

from fdecode.core.model.model import Freedom
from fdecode.core.public import DecodeError, Model, forward_each, init
from fdecode.hf.freedom import is_close

_MENDED = "5.25"  # those that the census found are right from this version on
_verdicts = WeakIdKeyDictionary()  # by config


def check_causal(model: Model, inner: transformers.PreTrainedModel, freedom: Freedom) -> None:
    """A packed model has proved it already. One that is watched, or may drop out, cannot be tried."""
    if TorchVersion(transformers.__version__) >= _MENDED or freedom in (Freedom.NONE, Freedom.PACK) or inner.training:
        return
    if inner.config not in _verdicts:
        _verdicts[inner.config] = _looks_ahead(model)
    if _verdicts[inner.config]:
        raise DecodeError(
            f"In transformers {transformers.__version__}, the tokens of {type(inner).__name__} attend to later ones, "
            f"so its logits are wrong. Upgrade transformers to {_MENDED} or later."
        )


def _looks_ahead(model: Model) -> bool:
    """Whether a token's logits depend on what follows it in the same call."""
    ids = torch.arange(1, 8, device="cpu") * (model.vocab_size // 8)
    try:
        start = init(model, ids[None, :1], [[1]], max_new_tokens=4, eos_token_id=[], seed=0)
        one, other = (forward_each(model, start, later[None])[0].logits for later in (ids[1:4], ids[4:]))
    except Exception:  # it may need other inputs than ids
        return False
    return one is not None and other is not None and bool(other.isfinite().all()) and not is_close(one, other)
