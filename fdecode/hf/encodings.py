"""Let several calls of a transformers model share what its encoders make of the same images, videos or sounds."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fdecode.core.base.torch_internals import PyTree, tree_flatten
from fdecode.hf.twin import Survey

_ENCODERS = ("get_image_features", "get_video_features", "get_audio_features")


class Encodings:
    def __init__(self) -> None:
        self.known: list[tuple[object, list[PyTree], PyTree]] = []  # the encoder and its arguments, and what it gave

    def twin(self, survey: Survey) -> nn.Module:
        """The module, with encoders that look here first."""

        def changes(layer: nn.Module) -> dict[str, object]:
            names = [name for name in _ENCODERS if hasattr(type(layer), name)]
            return {name: partial(self._encoded, getattr(layer, name)) for name in names}

        return survey.twin(_has_encoder, changes)

    def _encoded(self, encoder: Callable[..., PyTree], /, *arguments: PyTree, **named: PyTree) -> PyTree:
        leaves, structure = tree_flatten((arguments, named))
        for call, given, result in self.known:
            if call == (encoder, structure) and all(map(_is_same, given, leaves)):
                return _own(result)
        self.known.append(((encoder, structure), leaves, result := encoder(*arguments, **named)))
        return _own(result)


def _own(result: PyTree) -> PyTree:
    """The same tensors in new containers, whose fields the model may set."""
    return result if isinstance(result, Tensor) else copy.copy(result)


def _has_encoder(layer: nn.Module) -> bool:
    return any(hasattr(type(layer), name) for name in _ENCODERS)


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype is second.dtype and torch.equal(first, second)
    return type(first) is type(second) and first == second
