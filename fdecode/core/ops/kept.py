"""Keep a cache on purpose, although the model has changed since it was computed."""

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


def keep_cache(model: Model, state: State) -> State:
    """The state, with its cache declared good for the model as it now is, and without its logits.

    Use it for steering that starts after the prompt, or for weights that are updated in mid-rollout. What follows is
    no longer what a plain pass over the tokens gives, so the cache serves only this state's descendants: `with_cache`
    and the engine never lend it. Whatever drops it, such as `save_state`, also drops what the old model left in it.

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


def after_update(model: Model, state: State, *, keep: bool = False) -> State:
    """`without_cache`, or with `keep` `keep_cache`, if the state's cache is from before a change to this model.

    Any other state is returned as it is: one whose cache is still good, and one of another model.

    >>> state = fd.forward(counter, fd.init(counter, [[0]], max_new_tokens=1))
    >>> fd.extend.after_update(counter, state) is state
    True
    """
    check_model(model)
    check_state(state)
    old, now = state.cache and state.cache.version, model.weights.version()
    if old is None or old.identity != now.identity or old.still_holds(now):
        return state
    return keep_cache(model, state) if keep and old.has_shape_of(now) else without_cache(state)
