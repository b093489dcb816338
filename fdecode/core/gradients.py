"""When a model call builds a graph, and when a transform must be refused."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fdecode.core.errors import DecodeError
from fdecode.core.model import Model
from fdecode.core.tracing import transforms


def gradients_for(model: Model) -> AbstractContextManager[Any]:
    return nullcontext() if model.differentiable else torch.no_grad()


def check_transformable(model: Model, *, needs_graph: bool) -> None:
    """Under a transform. `needs_graph` is for calls that build a graph only if the model is differentiable."""
    if model.anatomy.optimized:
        raise DecodeError(
            "An optimized model's packed weights cannot be differentiated, vmapped or traced by `torch.compile`. "
            "Use `fd.wrap(module)` here."
        )
    if needs_graph and not model.differentiable and "Grad" in transforms() and torch.is_grad_enabled():
        raise DecodeError(
            "`forward` builds no graph for this model, so its gradient would be zero. Wrap it with "
            "`differentiable=True`, or decode under `torch.no_grad()` and score with `fd.token_logprobs`."
        )
