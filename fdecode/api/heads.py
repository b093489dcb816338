"""Draft with a head that reads the target's hidden states."""

import importlib.util
import os
import sys
from weakref import WeakKeyDictionary

from torch import nn

from fdecode.core.model.model import leaves_of
from fdecode.core.public import DecodeError, Model
from fdecode.steps.assisted.protocol import Drafter

_own_heads: WeakKeyDictionary[nn.Module, Drafter] = WeakKeyDictionary()


def draft_head(source: Model | nn.Module | str | os.PathLike[str]) -> Drafter:
    """A drafter from a [head](assisted.md#heads). It borrows the target's embeddings, and keeps its cache in its memo.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> config = LlamaConfig(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=6, eos_token_id=None)
    >>> model, head = fd.wrap(LlamaForCausalLM(config).eval()), fd.draft_head(fd.hf.Eagle3(config))
    >>> done = fd.run(partial(fd.assisted_step, model), fd.assisted_init(fd.init(model, [[1]], max_new_tokens=5), head))
    >>> bool(done.drafted >= 3)
    True

    Args:
        source: The target itself, for the multi-token layers in its checkpoint. Or a module: a DFlash or Gemma 4
            assistant, transformers' `MtpModel`, or an `fd.hf.Eagle3`; its live weights are used. Or the folder or hub
            name of any of those, which is loaded, and takes the target's type and device.
    """
    if not isinstance(source, Model | nn.Module | str | os.PathLike):
        raise DecodeError(f"`source` must be the target, a head's module or its name; got a {type(source).__name__}.")
    if (
        isinstance(source, str | os.PathLike)
        and (path := os.fspath(source)).startswith((".", os.sep))
        and not os.path.isdir(path)
    ):
        raise DecodeError(f"Cannot load a head from {path!r}: there is no such folder.")
    if importlib.util.find_spec("transformers") is None:
        raise DecodeError("Heads need transformers. Install fdecode with its `hf` extra.")
    from fdecode.hf.heads.load import head_of

    if isinstance(source, Model):
        return head_of(leaves_of(source)[0].parts.module)
    return head_of(source if isinstance(source, nn.Module) else os.fspath(source))


def own_head(model: Model) -> Drafter:
    """`draft_head(model)`, which is loaded once for a module, and lives as long as that."""
    module = leaves_of(model)[0].parts.module
    if module is None:
        return draft_head(model)
    return _own_heads.get(module) or _own_heads.setdefault(module, draft_head(model))


def is_head(module: object) -> bool:
    """If transformers was never imported, it can be none."""
    if sys.modules.get("transformers") is None or not isinstance(module, nn.Module):
        return False
    from fdecode.hf.heads.load import kind_of

    return kind_of(module) is not None
