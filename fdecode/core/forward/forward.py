"""Run the model: choose how its calls are arranged, and make them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError, check_count
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.torch_internals import below_autograd, in_forward_ad
from fdecode.core.base.tracing import is_traced, require_values, transforms, with_grad
from fdecode.core.forward.apart import Run
from fdecode.core.forward.dense import run_dense
from fdecode.core.forward.encoder import ensure_encoded
from fdecode.core.forward.fast_step import run_decode_step
from fdecode.core.forward.members import combined_logits, members_of, with_members
from fdecode.core.forward.packed import autocast_type, default_chunk, is_packable, open_jobs, run_packed
from fdecode.core.forward.packed_calls import Chunk
from fdecode.core.forward.packing import pack
from fdecode.core.forward.rescaled import is_rescaled, run_by_scale
from fdecode.core.forward.splitting import run_split
from fdecode.core.model.model import Freedom, Model, check_model, leaves_of
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.state import State, check_runnable, zero_finished

T = TypeVar("T")


def forward(model: Model, state: State, *, chunk: int | None = None) -> State:
    """Run the tokens that the cache lacks, and set `logits`. If they are set already, nothing is called.

    With `chunk`, no model call takes more than that many tokens, but for those that must run together, such as an
    image's. By default a transformers model takes a long prompt 512 tokens at a time.

    >>> fd.forward(counter, fd.init(counter, [[2]], max_new_tokens=1)).logits.argmax(-1).tolist()
    [3]
    """
    version = check_pair(model, state)
    if chunk is not None:
        check_count("chunk", chunk)
        require_values(state.new_length, "`chunk`", "Leave it out.")
    if (state := without_stale_logits(state, version)).logits is not None:
        return state
    if not state.batch_size:
        return evolve(state, logits=torch.zeros(0, model.vocab_size, device=model.device))
    logits, state = in_grad_mode(model, lambda: run_with_cache(model, state, version, chunk=chunk))
    return with_next_logits(logits, state, version)


def with_next_logits(logits: Float[Tensor, "batch 1 vocab"], state: State, version: WeightsVersion) -> State:
    return evolve(state, logits=zero_finished(logits.select(1, 0), state), logits_version=stamp(state, version))


def stamp(state: State, version: WeightsVersion) -> WeightsVersion | None:
    """The version to keep beside new logits. A model may have finished setting itself up in the call."""
    if is_traced():  # there it would be part of the state's structure
        return None
    return version if state.cache is None else state.cache.version


def without_stale_logits(state: State, version: WeightsVersion) -> State:
    """The state, without its logits unless the model would give the same now."""
    old = state.logits_version
    if state.logits is None or old is None or old.gives_same_logits(version):
        return state
    return evolve(state, logits=None, logits_version=None, cache=state.cache and evolve(state.cache, pending=None))


def check_pair(model: Model, state: State, version: WeightsVersion | None = None) -> WeightsVersion:
    """Raise unless the state belongs to the model. Returns the version of its weights."""
    check_model(model)
    check_runnable(state)
    version = version or model.weights.version()
    version.check_lawful()
    if state.cache is not None:
        state.cache.check_weights(version)
    if state.vocab_size != model.vocab_size:
        raise DecodeError(f"`state` was made for {state.vocab_size} tokens, but `model` has {model.vocab_size}.")
    return version


def in_grad_mode(model: Model, run: Callable[[], T]) -> T:
    """Make model calls, which build a graph only if the model is differentiable."""
    if is_traced():
        check_traceable(model)
        if not model.differentiable and "Grad" in transforms() and torch.is_grad_enabled():
            raise DecodeError(
                "`forward` builds no graph for this model, so its gradient would be zero. Wrap it with "
                "`differentiable=True`, or decode under `torch.no_grad()` and score with `fd.token_logprobs`."
            )
    return with_grad(model.differentiable, run)


def check_traceable(model: Model) -> None:
    if any(each.parts.optimized for each in leaves_of(model)):
        raise DecodeError(
            "An optimized model's packed weights cannot be differentiated, vmapped or traced by `torch.compile`. "
            "Use `fd.wrap(module)` here."
        )


def run_with_cache(
    model: Model,
    state: State,
    version: WeightsVersion,
    wanted: Int[Tensor, "batch wanted"] | None = None,
    chunk: int | None = None,
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    """The logits at each row's `wanted` indices (its last, if None), and the state with its new cache and record."""
    if state.cache is None:
        state = ensure_encoded(model, state, version)
    if model.parts.combination is not None:
        return _run_members(model, state, version, wanted, chunk)
    if is_rescaled(model, state):
        return run_by_scale(partial(_runner_at, model, version, chunk), model, state, wanted)
    return _run_alike(model, state, version, wanted, chunk)


def _runner_at(model: Model, version: WeightsVersion, chunk: int | None, scale: int) -> Run:
    """Rescaled rows are never cut into chunks, since the first of those would look short to the model."""
    return lambda state, wanted: _run_alike(model, state, version, wanted, None if scale else chunk, whole=scale > 0)


def _run_alike(
    model: Model,
    state: State,
    version: WeightsVersion,
    wanted: Int[Tensor, "batch wanted"] | None,
    chunk: int | None,
    *,
    whole: bool = False,
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    freedom = freedom_of(model)
    if freedom is Freedom.NONE and chunk is None:
        return run_dense(model, state, version, wanted)
    if freedom is Freedom.PACK and wanted is None and chunk is None and (result := run_decode_step(model, state)):
        return result
    limit = Chunk() if whole else default_chunk([state]) if chunk is None else Chunk(chunk, by_row=False)
    with quick_operators(model, freedom):
        return _run_freely(model, state, version, wanted, limit, freedom)


def _run_members(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None, chunk: int | None
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    results = [
        in_grad_mode(member.model, partial(run_with_cache, *member, wanted, chunk))
        for member in members_of(model, state, version)
    ]
    logits, states = zip(*results, strict=True)
    return combined_logits(model, logits), with_members(model, state, version, states)


def _run_freely(
    model: Model,
    state: State,
    version: WeightsVersion,
    wanted: Int[Tensor, "batch wanted"] | None,
    limit: Chunk,
    freedom: Freedom,
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    if freedom is Freedom.PACK and is_packable(state):
        store, jobs = open_jobs(model, [state], version, wanted)
        return run_packed(model, store, pack(jobs), version, limit)[0]
    if not limit.by_row:
        return run_split(model, state, version, limit)
    # Inputs that are not tensors may have an entry for each row, and media may have to run together.
    if wanted is None and not state.prompt.options and not state.prompt.media and not state.record.keeps_activations:
        return run_split(model, state, version, limit if freedom >= Freedom.CHUNKS else Chunk())
    return run_dense(model, state, version, wanted)


def quick_operators(model: Model, freedom: Freedom) -> AbstractContextManager[object]:
    """Where nothing is watched and no graph is built, operators can skip autograd."""
    # Autocast keeps its casts of the weights for later calls, which may need their graph.
    skips = freedom >= Freedom.CHUNKS and not torch.is_grad_enabled() and autocast_type(model) is None
    return below_autograd() if skips else nullcontext()


def freedom_of(model: Model, *, keeps_cache: bool = True) -> Freedom:
    ask = model.parts.freedom
    return (
        Freedom.NONE if ask is None or is_traced() or in_forward_ad() else ask(keeps_cache and torch.is_grad_enabled())
    )
