"""Apply a function to what models predict, a slice of the tokens at a time, in the backward pass too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, cast

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fdecode.core.base.convert import check_vocabulary
from fdecode.core.base.errors import DecodeError, describe
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.torch_internals import PyTree, tree_flatten, tree_leaves, tree_map
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import send
from fdecode.core.forward.passes import Places, Predictor, Targets, pass_for_nothing, run_pass
from fdecode.core.model.model import Model
from fdecode.core.ops.read import last_tokens
from fdecode.core.state.per_token import masked
from fdecode.core.state.record import mixture_of, origin_of, without_replay
from fdecode.core.state.state import State, limits_of
from fdecode.core.state.support import banned_at

T = TypeVar("T")

# Tokens whose logits are held at a time. Each slice writes a whole gradient of the output layer, and runs some Python.
CPU_SLICE, _GPU_SLICE = 128, 512


@dataclass(frozen=True, eq=False)
class TokenSlice:
    """Some new tokens, and what one model predicts for them. It is what the function of `map_tokens` is given.

    Attributes:
        logits: `[n, vocab]`, from which each token was chosen, in float32 or wider.
        ids: `[n]`, the tokens.
        row: `[n]`, the row of each in the state.
        position: `[n]`, its column of `new_ids`.
    """

    logits: Float[Tensor, "n vocab"]
    ids: Int[Tensor, "n"]
    row: Int[Tensor, "n"]
    position: Int[Tensor, "n"]
    _hidden: Float[Tensor, "n width"] | None = field(repr=False)

    @property
    def hidden(self) -> Float[Tensor, "n width"]:
        """`[n, hidden]`, what the output layer read for those logits, in the model's own type."""
        if self._hidden is None:
            raise DecodeError(
                "This call gives no `.hidden`. That needs a transformers model that calls its output layer, is not "
                "under `torch.compile` or other sharding than `fully_shard`, and can take all rows' media in one call."
            )
        return self._hidden


def mapped(
    fn: Callable[..., T], state: State, models: Sequence[Model], ids: Int[Tensor, "batch n"], targets: Targets
) -> T:
    """What `fn` gives for the targets, which are these `ids`, laid out as those."""
    mask, ids = targets.mask, ids.where(targets.mask, 0)
    if not mask.numel() or (not is_traced() and not mask.any()):
        nothing, predictions = ids.new_zeros(0), [pass_for_nothing(model, state) for model in models]
        result = _applied(fn, [TokenSlice(logits, nothing, nothing, nothing, own) for logits, own in predictions])
        return tree_map(lambda each: _laid_out(nothing, mask, each), result)
    for model in models:
        _check_fit(model, state, ids)
    # A transform hides the mask's values, and cannot compute a slice again.
    places = torch.arange(mask.numel(), device=mask.device) if is_traced() else mask.flatten().nonzero()[:, 0]
    slices = [places] if is_traced() else places.split(CPU_SLICE if places.is_cpu else _GPU_SLICE)
    predictors = [run_pass(*each, targets)(slices) for each in zip(models, _for_each(models, state), strict=True)]

    def on_slice(places: Places, *predictors: Predictor) -> T:
        row, position = places // mask.shape[1], places % mask.shape[1]
        predictions = [predictor() for predictor in predictors]
        if state.record.support is not None:
            is_banned = banned_at(state, row, position)
            predictions = [each._replace(logits=_without(is_banned, each.logits)) for each in predictions]
        return _applied(fn, [TokenSlice(logits, ids[row, position], row, position, own) for logits, own in predictions])

    run = on_slice if is_traced() or not torch.is_grad_enabled() else partial(_recomputed, on_slice)
    results = [run(*each) for each in zip(slices, *predictors, strict=True)]
    _check_alike(results)
    return tree_map(lambda *parts: _laid_out(places, mask, torch.cat(parts)), *results)


def _for_each(models: Sequence[Model], state: State) -> list[State]:
    """The experts are replayed on the model that chose them, or else on the first that is built like it."""
    if not state.record.replays:
        return [state] * len(models)
    alike = [model for model in models if mixture_of(model) == state.record.mixture]
    replayed = [model for model in alike if origin_of(model) == state.record.sampler] or alike[:1]
    return [state if model in replayed else evolve(state, record=without_replay(state.record)) for model in models]


def _recomputed(run: Callable[..., T], *arguments: Places | Predictor) -> T:
    """Keep only the result, and have the backward pass run it again. If that differs, the gradients would be wrong."""
    first: list[Shaped[Tensor, "..."]] = []

    def checked(*arguments: Places | Predictor) -> T:
        result = run(*arguments)
        leaves = [each.detach() for each in tree_leaves(result)]
        if not first:
            first.extend(leaves)
        elif len(leaves) != len(first) or not all(map(_is_same, leaves, first)):
            raise DecodeError(
                "In the backward pass, the `fn` of `fd.map_tokens` gave another result than before: a variable or a "
                "weight that it reads has changed, as a loop's variable does. Bind that with `functools.partial`, or "
                "call `backward` before it changes."
            )
        return result

    return cast(T, checkpoint(checked, *arguments, use_reentrant=False, early_stop=False))


def _is_same(ours: Shaped[Tensor, "..."], first: Shaped[Tensor, "..."]) -> bool:
    """Up to the rounding of kernels that do not sum in a fixed order. Results that are not floats have no gradient."""
    if ours.shape != first.shape or not ours.is_floating_point() or not ours.numel():
        return ours.shape == first.shape
    ours, first = (each.nan_to_num(0, 0, 0) for each in (ours, first))
    return bool((ours - first).abs().max() <= max(1e-4, 4 * torch.finfo(ours.dtype).eps) * first.abs().max())


def _check_fit(model: Model, state: State, ids: Int[Tensor, "batch n"]) -> None:
    limits = limits_of(model)
    limits.check_length(state.prompt.length, state.new_length)
    if model.vocab_size < state.vocab_size:
        check_vocabulary(ids, "state", model.vocab_size)
        check_vocabulary(last_tokens(state, state.ids.shape[1]).clamp(min=0), "state", limits.prompt_vocab_size)


def _without(is_banned: Bool[Tensor, "n sampled"], logits: Float[Tensor, "n vocab"]) -> Float[Tensor, "n vocab"]:
    """Another model's vocabulary may be padded to another size."""
    if missing := logits.shape[1] - is_banned.shape[1]:
        is_banned = torch.constant_pad_nd(is_banned, (0, missing), True) & is_banned.any(1, keepdim=True)
    return logits.masked_fill(send(is_banned, logits.device), -torch.inf)


def _applied(fn: Callable[..., T], slices: Sequence[TokenSlice]) -> T:
    result, count = fn(*slices), len(slices[0].ids)
    for leaf in tree_leaves(result) or [None]:
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (count,):
            raise DecodeError(
                f"`fn` must return tensors with an entry for each token, here [{count}, ...]; got {describe(leaf)}. "
                "Sum over the tokens after `fd.map_tokens`."
            )
    return tree_map(Tensor.clone, result)  # a view would keep the slice's logits alive


def _check_alike(results: Sequence[PyTree]) -> None:
    forms = [([leaf.shape[1:] for leaf in leaves], structure) for leaves, structure in map(tree_flatten, results)]
    if any(form != forms[0] for form in forms):
        raise DecodeError("`fn` must return the same tensors for every slice, with the same shape for each token.")


def _laid_out(
    places: Places, mask: Bool[Tensor, "batch n"], values: Shaped[Tensor, "_ *rest"]
) -> Shaped[Tensor, "batch n *rest"]:
    flat = values.new_zeros(mask.numel(), *values.shape[1:]).index_put((send(places, values.device),), values)
    return masked(flat.unflatten(0, mask.shape), send(mask, values.device))
