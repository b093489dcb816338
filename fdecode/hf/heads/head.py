"""What all heads share: they borrow the target's embeddings and output layer, and choose tokens as it would."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from fdecode.core.model.model import Model, leaves_of
from fdecode.core.model.params import with_params
from fdecode.core.public import DecodeError, State
from fdecode.hf.packed import with_settings
from fdecode.hf.structure import reads_attention_setting
from fdecode.hf.wrappers import inner_model
from fdecode.steps.assisted.models import Guesses, relative_cost
from fdecode.steps.assisted.protocol import DraftRequest, Memo
from fdecode.tuning.layers.blocked import Blocking
from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.snapshot import snapshot

# The Python of one token takes as long as reading so many bytes: as measured on a CPU, and as guessed for a GPU.
_CPU_OVERHEAD, _GPU_OVERHEAD = 1e8, 1e9


@dataclass(frozen=True, eq=False)
class Bound:
    """A head beside one target."""

    module: Any  # a copy in eval mode, on the same weights
    target: Any  # its transformers model
    layers: tuple[int, ...]
    embeddings: nn.Module
    like_target: Float[Tensor, "..."]  # these two give a type and a device
    like_head: Float[Tensor, "..."]

    def embed(self, ids: Int[Tensor, "batch n"]) -> Float[Tensor, "batch n _"]:
        return self.embeddings(ids.clamp(min=0).to(self.like_target.device)).to(self.like_head)

    def logits(self, hidden: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows _"]:
        return self.target.get_output_embeddings()(hidden.to(self.like_target))


class Head(ABC):
    """A `Drafter`. One that we have loaded `follows` the target: it takes that one's type and device."""

    def __init__(self, module: Any, *, follows: bool) -> None:
        self.module, self.follows = module, follows
        own = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
        self.size = sum(each.numel() for layer in own for each in layer.parameters(recurse=False))
        self.bound: WeakKeyDictionary[Model, tuple[object, Bound]] = WeakKeyDictionary()
        self.placed: dict[Hashable, nn.Module] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return partial(type(self), follows=self.follows), (self.module,)

    @abstractmethod
    def layers_among(self, count: int) -> Iterable[int]:
        """The hidden states that it reads of a target with so many layers."""

    @abstractmethod
    def sizes(self) -> tuple[int, int | None]:
        """The width of the hidden states that it was made for, and the size of that vocabulary if it knows."""

    @abstractmethod
    def guess(self, bound: Bound, request: DraftRequest, guesses: Guesses, memo: Memo) -> Memo: ...

    def numbers_per_token(self, vocab_size: int) -> float:
        """How many weights it reads for each token of a draft."""
        return self.size

    def layers(self, target: Model) -> tuple[int, ...]:
        return self.beside(target).layers

    def cost(self, target: Model) -> float:
        size = self.numbers_per_token(target.vocab_size) * self.beside(target).like_head.element_size()
        return relative_cost(size + (_CPU_OVERHEAD if target.device.type == "cpu" else _GPU_OVERHEAD), target)

    @torch.no_grad()
    def __call__(self, request: DraftRequest, memo: Memo) -> tuple[Int[Tensor, "batch n"], Memo]:
        if request.positions is None:
            raise DecodeError("A head needs the target's hidden states. Give a drafter that calls it its `layers`.")
        memo = self.guess(self.beside(request.target), request, guesses := Guesses(request), memo)
        return torch.cat([request.state.new_ids[:, :0], *guesses.tokens], dim=1), memo

    def beside(self, target: Model) -> Bound:
        """It is bound again if either has changed its type or its device."""
        first = leaves_of(target)[0]
        modules = (each for each in (self.module, first.parts.module) if each is not None)
        placement = [(own.dtype, own.device) for each in modules for own in islice(each.parameters(), 1)]
        if (known := self.bound.get(target)) is None or known[0] != placement:
            known = self.bound[target] = placement, self._bind(first)
        return known[1]

    def _bind(self, target: Model) -> Bound:
        if (inner := inner_model(target.parts.module)) is None or target.is_encoder_decoder:
            raise DecodeError("A head drafts only for a decoder-only model of transformers. Use `fd.draft_model`.")
        embeddings = with_params(inner.get_input_embeddings(), {})
        if hasattr(embeddings, "embed_norm"):  # heads are trained on the embeddings before it
            embeddings.embed_norm = nn.Identity()
        with torch.no_grad():
            like_target = embeddings(torch.zeros(1, 1, dtype=torch.long, device=target.device))
        (width, vocab_size), found = self.sizes(), (like_target.shape[-1], target.vocab_size)
        if width != found[0] or not 0.75 < (vocab_size or found[1]) / found[1] < 1.25:  # tables are often padded
            made_for = f"width {width}" + (f" with {vocab_size} tokens" if vocab_size else "")
            raise DecodeError(
                f"This head is for a model of {made_for}, and the target has width {found[0]} and {found[1]} tokens. "
                "Use the head that was trained for it."
            )
        module = with_params(self._placed(target, like_target) if self.follows else self.module, {}).eval()
        for layer in filter(reads_attention_setting, module.modules()):
            if (config := vars(layer)["config"])._attn_implementation != "eager":  # which alone take any mask
                vars(layer)["config"] = with_settings(config, {"_attn_implementation_internal": "sdpa"})
        like_head = like_target if self.follows else next(module.parameters()).new_zeros(())
        layers = tuple(self.layers_among(inner.config.get_text_config().num_hidden_layers))
        return Bound(module, inner, layers, embeddings, like_target, like_head)

    def _placed(self, target: Model, like: Float[Tensor, "..."]) -> nn.Module:
        """On our matmuls if the target is. Buffers keep their type, since RoPE's frequencies need it."""
        kernels = own if isinstance(own := getattr(target.parts.method, "kernels", None), Kernels) else None
        if (key := (like.device, like.dtype, kernels)) not in self.placed:
            parameters = {name: nn.Parameter(each.to(like), False) for name, each in self.module.named_parameters()}
            buffers = {name: each.to(like.device) for name, each in self.module.named_buffers()}
            module = with_params(self.module, parameters | buffers)
            self.placed = {key: module if kernels is None else snapshot(module, Blocking(kernels))}
        return self.placed[key]


def longest(state: State) -> int:
    """No row has more tokens."""
    return state.prompt.ids.shape[1] + state.new_ids.shape[1]
