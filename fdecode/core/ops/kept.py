"""Keep a cache on purpose, although the model has changed since it was computed."""

from collections import deque
from typing import cast

import torch

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import require_values
from fdecode.core.base.transfers import mirrored
from fdecode.core.cache.cache import Cache
from fdecode.core.cache.members import MemberCaches
from fdecode.core.model.model import Model, check_model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.fields import with_logits, without_cache
from fdecode.core.state.state import State, check_runnable, check_state

_MOST_CHANGES = 256  # that a state may miss, and still have its cache kept


def keep_cache(model: Model, state: State) -> State:
    """The state, with its cache declared good for the model as it now is, and without its logits.

    Call it after the change: for steering that starts after the prompt, or weights that are updated in mid-rollout.
    What follows is no longer what a plain pass over the tokens gives, so the cache serves only this state's
    descendants, and is never lent. Whatever runs the tokens again, such as a training pass, uses the new model.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = fd.wrap(module := GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)).eval())
    >>> state = fd.greedy_step(model, fd.init(model, [[1, 2]], max_new_tokens=3))
    >>> module.transformer.wpe.weight.data += 1
    >>> fd.greedy_step(model, fd.keep_cache(model, state)).new_length.tolist()
    [2]
    """
    check_model(model)
    check_runnable(state)
    require_values(state.new_length, "`keep_cache`", "Call it before the transform.")
    state, version, encoder = with_logits(state, None), model.weights.version(), state.prompt.encoder
    if state.cache is None:
        return state
    if state.vocab_size != model.vocab_size or not state.cache.version.has_shape_of(version):
        raise DecodeError(
            "The cache of this `state` comes from a model with other layers than `model`, or on another device, so it "
            "cannot be kept. Go on from `fd.without_cache(state)`."
        )
    if encoder is not None and encoder.version is not None:  # it runs again only if the whole cache must
        encoder = evolve(encoder, version=version, must_rerun=True)
    return evolve(state, cache=_kept(state.cache, version), prompt=evolve(state.prompt, encoder=encoder))


def _kept(cache: Cache, version: WeightsVersion) -> Cache:
    if isinstance(kv := cache.kv, MemberCaches):
        kv = evolve(kv, caches={index: _kept(each, version.members[index]) for index, each in kv.caches.items()})
    rows = mirrored(torch.ones(len(cache.mask), dtype=torch.bool, device="cpu"), cache.mask.device)
    return evolve(cache, kv=kv, version=version, is_kept=rows)


class CacheKeeper:
    """Follows a model through its changes, for whoever holds states on others' behalf, as the engine does.

    >>> keeper, state = fd.extend.CacheKeeper(counter), fd.forward(counter, fd.init(counter, [[0]], max_new_tokens=1))
    >>> keeper.before_change()
    >>> keeper.after_change(keep=False)
    >>> keeper.renewed(state, was_held=True).cache is None
    True
    """

    def __init__(self, model: Model) -> None:
        check_model(model)
        self._model = model
        self._before = self._after = cast(WeightsVersion | None, None)
        self._keepable = deque[WeightsVersion](maxlen=_MOST_CHANGES)  # every change since each was one that keeps

    def before_change(self) -> None:
        """Call it while the model is still as it was."""
        self._before = self._model.weights.version()
        if self._after is not None and not self._after.still_holds(self._before):
            self._keepable.clear()  # nobody has said that caches may outlive the change in between

    def after_change(self, *, keep: bool) -> None:
        """Say whether the caches from before it are to be kept."""
        self._after = self._model.weights.version()
        if keep and self._before is not None:
            self._keepable.append(self._before)
        else:
            self._keepable.clear()

    def renewed(self, state: State, *, was_held: bool) -> State:
        """The state, fit for the model as it now is. One of another model, or with a good cache, stays as it is.

        If it `was_held` during the latest change, its cache counts as old even if no change shows.
        """
        check_state(state)
        if self._before is None or self._after is None:
            return state
        old, now = state.cache and state.cache.version, self._model.weights.version()
        is_suspect = was_held and (old is None or old.matches(self._before))
        if not is_suspect and (old is None or old.still_holds(now)):
            return state
        is_keepable = old is not None and old.has_shape_of(now) and any(map(old.still_holds, self._keepable))
        if is_keepable and self._after.still_holds(now) and not state.prompt.stripped:
            fit = keep_cache(self._model, state)
        elif old is None or old.identity in (self._before.identity, now.identity) or (was_held and not self._keepable):
            fit = with_logits(without_cache(state), None)
        else:
            return state
        return evolve(fit, logits=state.logits) if state.logits_version is None else fit  # the user has given those
