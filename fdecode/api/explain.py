"""Say how a model runs, and why it does not run faster."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from fdecode.api.snapshots import Method
from fdecode.api.wrap import pretrained_in
from fdecode.core.base.cuda import cuda_of
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.torch_internals import global_hooks
from fdecode.core.base.tracing import is_traced, with_grad
from fdecode.core.cache.checkpoints import interval_for, room_for
from fdecode.core.cache.pool import Pool, pools_of
from fdecode.core.cache.slots import token_bytes
from fdecode.core.forward.capability import capability_of, packing_refusal, serving
from fdecode.core.forward.encoder import check_encoders
from fdecode.core.forward.forward import check_pair, without_stale_logits
from fdecode.core.forward.members import members_of
from fdecode.core.forward.packed.planner import Plan
from fdecode.core.forward.packed.runner import runners_of
from fdecode.core.forward.rescaled import is_rescaled
from fdecode.core.model.model import Model, check_model, fast_runner_on, leaves_of, precision_of, title_of
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.append import append
from fdecode.core.public import DecodeError, State
from fdecode.core.state.record import only_inputs
from fdecode.tuning.step.program import autocast_refusal


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `fd.explain` found. It prints as a table.

    Attributes:
        model: Its class, and whether it is wrapped, live, optimized or quantized.
        packed: Whether calls are packed, so that [law 6](laws.md) holds in full.
        fast: Whether they take the fast step, or on a GPU, replay CUDA graphs.
        reasons: For each of those two that is False, a sentence with the cause and any remedy.
        attention: What reads the KV cache: one of our kernels, or the model's own code.
        precision: The type of the weights, and of the arithmetic if that differs.
        token_bytes: The keys and values of one token, or None if that is not known.
        used_bytes: The tokens and checkpoints of all the model's living states, also if one state was asked about.
        held_bytes: The size of the pools that they lie in, with the room to grow.
        runner: What `fast` stands for on its device: "fast step", "CUDA graphs" or "fused graphs".
        checkpoint_bytes: One [checkpoint](models.md#recurrent-layers) of its recurrent layers, or 0.
    """

    model: str
    packed: bool
    fast: bool
    reasons: list[str]
    attention: str
    precision: str
    token_bytes: int | None
    used_bytes: int
    held_bytes: int
    runner: str
    checkpoint_bytes: int

    def __repr__(self) -> str:
        token = "not known" if self.token_bytes is None else _size(self.token_bytes)
        rows = [
            ("model", self.model),
            ("calls", "packed" if self.packed else "not packed"),
            (self.runner, "yes" if self.fast else "no"),
            ("attention", self.attention),
            ("precision", self.precision),
            ("cache, a token", token),
            *([("checkpoints", _checkpoints(self.checkpoint_bytes))] if self.checkpoint_bytes else []),
            ("cache, in use", f"{_size(self.used_bytes)}, of {_size(self.held_bytes)} held"),
            *(("why", reason) for reason in self.reasons),
        ]
        return "\n".join(
            textwrap.fill(text, 100, initial_indent=f"{name:16}", subsequent_indent=" " * 16, break_long_words=False)
            for name, text in rows
        )


def explain(model: Model, state: State | None = None) -> Explanation:
    """How the model runs now, or how the state's next call would, with the reason if that is not the fastest way.

    To measure a transformers model's cache, it runs two tokens through a copy that has no hooks.

    >>> explanation = fd.explain(counter)
    >>> explanation.packed, explanation.reasons[0]
    (False, 'It is not a transformers model, so its attention cannot be replaced.')
    """
    check_model(model)
    if is_traced():
        raise DecodeError("Call `fd.explain` outside `torch.compile` and `torch.func`. Inside them, no call is packed.")
    version = model.weights.version()
    version.check_lawful()
    if state is not None:
        state = without_stale_logits(state, check_pair(model, state, version))
        check_encoders(model, state)
    if model.parts.combination is None:
        return with_grad(model.differentiable, lambda: _explain(model, version, state))
    members = model.parts.combination.models
    states = [None] * len(members) if state is None else [each.state for each in members_of(model, state, version)]
    return _joined(model, list(map(explain, members, states)))


def _explain(asked: Model, version: WeightsVersion, state: State | None) -> Explanation:
    own = [] if state is None or state.cache is None else state.cache.kv.stores()
    used, held = _usage([*pools_of(version.identity), *(store for store in own if isinstance(store, Pool))])
    state = _before_next_call(state) if state is not None and state.batch_size else None
    model = serving(asked, [] if state is None else [state], version)
    capability = capability_of(model)
    padded = capability.reason or (state and packing_refusal(capability, state))
    slow = _why_not_live(model) if model.parts.live else _why_not_fast(model, state, is_packed=not padded)
    attention, size = "the model's own", None
    if pretrained_in(model.parts.module) is not None and model.parts.capability is not None:
        from fdecode.hf.probe import probe

        attention, size = probe(model, is_packed=not padded)
    size = token_bytes(own[0].buffers) if own else size
    unshared = padded or _why_recomputed(model, state)
    reasons = [each for each in (unshared, slow and slow.removesuffix(f" {unshared}")) if each]
    runner, method = fast_runner_on(model.device), model.parts.method
    if not slow and model.device.type == "cpu":
        attention = "C++, in the fast step"
    elif not slow and isinstance(method, Method) and method.compile:
        runner, reasons = (runner, [*reasons, why]) if (why := method.why_unfused()) else ("fused graphs", reasons)
    precision = precision_of(model if model.parts.method else asked)
    sizes, recurrence = (size, used, held), capability.packing.recurrence
    checkpoint = 0 if recurrence is None else recurrence.state_bytes
    return Explanation(
        title_of(asked), not unshared, not slow, reasons, attention, precision, *sizes, runner, checkpoint
    )


def _before_next_call(state: State) -> State:
    """A state that has its logits is next called for a further token, whichever that is."""
    if state.logits is None:
        return state
    record, live = only_inputs(state.record, state.record.kinds - {"logprobs"}), torch.zeros_like(state.finish_reason)
    limits = {"max_new_tokens": state.new_length + 2, "endings": torch.zeros_like(state.endings), "stop": None}
    return append(evolve(state, **limits, record=record, finish_reason=live), live)


def _why_recomputed(model: Model, state: State | None) -> str | None:
    rule = model.parts.rescaling
    if state is None or rule is None or not rule.by_length or not is_rescaled(model, state):
        return None
    return f"A row is longer than {rule.after} tokens, past which each new token rescales the RoPE, so whole rows run."


def _why_not_live(model: Model) -> str:
    """For a live model whose module is to run."""
    if torch.is_grad_enabled():
        return "A call that builds a graph goes to the module. Decode under `torch.no_grad()`."
    return (None if model.parts.method is None else model.parts.method.shortfall()) or (
        "The state names each row's adapter, or was begun under other adapters or settings than the latest state, so "
        "the module's own code runs."
    )


def _why_not_fast(model: Model, state: State | None, *, is_packed: bool) -> str | None:
    is_cpu = model.device.type == "cpu"
    if not is_cpu and cuda_of(model.device) is None:
        return f"The fast step is for CPUs, and graphs are for CUDA. The model is on {model.device}."
    if pretrained_in(model.parts.module) is None:
        return f"Only transformers models have {'a fast step' if is_cpu else 'CUDA graphs'}."
    if model.parts.method is None:
        gain = "speeds up its matmuls, and gives" if is_cpu else "gives"
        return (
            f"It runs its own code, since it is not optimized. `fd.optimize(model)` {gain} most packed models without "
            f"hooks {'a fast step' if is_cpu else 'CUDA graphs'}."
        )
    if reason := model.parts.method.shortfall():
        return reason
    if global_hooks():
        return "A hook on all modules must see the model's own code run. Remove it."
    if state is None or (is_cpu and torch.is_autocast_enabled("cpu")):
        return autocast_refusal() if is_cpu else None
    if model.is_encoder_decoder:
        return _why_not_crossed(state)
    if not is_packed:
        return f"Only a packed call {'takes the fast step' if is_cpu else 'replays a CUDA graph'}."
    return runners_of(model, capability_of(model))[0].refusal(Plan(model, [state]))


def _why_not_crossed(state: State) -> str | None:
    if state.cache is None:
        return (
            "An encoder-decoder's first call runs its own code, which caches the encoder's keys. Later ones are fast."
        )
    if state.record.keeps_activations or state.prompt.inputs or state.prompt.options or state.record.embeds is not None:
        return "The state records activations or has inputs beyond ids, and the fast step takes neither."
    return None


def _joined(model: Model, members: list[Explanation]) -> Explanation:
    sizes = [each.token_bytes for each in members if each.token_bytes is not None]
    return Explanation(
        f"{title_of(model)}: {'; '.join(each.model for each in members)}",
        all(each.packed for each in members),
        all(each.fast for each in members),
        [f"Model {at} of {len(members)}: {reason}" for at, each in enumerate(members, 1) for reason in each.reasons],
        "; ".join(each.attention for each in members),
        "; ".join(each.precision for each in members),
        sum(sizes) if len(sizes) == len(members) else None,
        *_usage(pool for each in leaves_of(model) for pool in pools_of(each.weights.version().identity)),
        members[0].runner if len({each.runner for each in members}) == 1 else fast_runner_on(model.device),
        max(each.checkpoint_bytes for each in members),
    )


def _usage(pools: Iterable[Pool]) -> tuple[int, int]:
    usages = [pool.usage() for pool in set(pools)]
    return sum(used for used, _ in usages), sum(held for _, held in usages)


def _checkpoints(size: int) -> str:
    cap = _size(room_for(size) * size)
    return f"{_size(size)} each, every {interval_for(size)} tokens; up to {cap}, and one for each running row"


def _size(count: int) -> str:
    unit, size = next((each for each in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= each[1]), ("B", 1))
    return f"{count / size:.{int(size > 1)}f} {unit}"
