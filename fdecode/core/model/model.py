"""A model, as the steps know it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from fdecode.core.base.cuda import cuda_of
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.torch_internals import PyTree, global_hooks, uncompiled
from fdecode.core.base.tracing import autocast_type, with_grad
from fdecode.core.model.fingerprint import Fingerprint, fingerprint_of, joint_fingerprint, rounded
from fdecode.core.model.packing import Packing
from fdecode.core.model.signature import Signature, signature_of
from fdecode.core.model.special_tokens import SpecialTokens
from fdecode.core.model.weights import Weights, WeightsVersion, name_of, weights_of

ModelInputs: TypeAlias = dict[str, PyTree]
"""A model's keyword arguments: tensors, trees of tensors and plain values."""

Recorded: TypeAlias = dict[str, tuple[Shaped[Tensor, "..."], ...]]
"""Hidden states and attentions by layer, under the names of the fields of `Record`.

If asked, a transformers model adds one tensor each under "routing" and "head_input".
"""

ModelFn: TypeAlias = Callable[..., tuple[PyTree, ...]]
"""`fn(input_ids, position_ids, attention_mask, cache, **inputs)` gives `(logits, cache)`, and perhaps `Recorded`."""

Mixture: TypeAlias = tuple[tuple[str, int], ...]
"""For each of a model's layers of experts, their family and how many there are."""

Embed: TypeAlias = Callable[[Int[Tensor, "batch n"]], Float[Tensor, "batch n hidden"]]


@dataclass(frozen=True, eq=False)
class Encoder:
    """The encoder of an encoder-decoder: `fn(**inputs)` gives its outputs, and what it was asked to record."""

    fn: Callable[..., tuple[PyTree, Recorded]]
    inputs: frozenset[str]
    main_input: str
    vocab_size: int | None
    max_positions: int | None


class NeedsMedia(DecodeError):
    """Raised by a call without media that the model rejects. Some want theirs every time, and so whole rows are run."""


class Prediction(NamedTuple):
    logits: Shaped[Tensor, "n vocab"]
    hidden: Float[Tensor, "n width"] | None = None  # what the output layer read, if that is known


class Head(NamedTuple):
    """What a call has left of each token, and the rest of the model: the way from some of those to their prediction.

    If a model cannot leave out its output layer, its values are the prediction's own.
    """

    values: tuple[Shaped[Tensor, "batch n _"], ...]
    finish: Callable[..., Prediction] = Prediction


def as_head(result: Head | Shaped[Tensor, "batch n vocab"], recorded: Recorded) -> Head:
    return result if isinstance(result, Head) else Head((result, *recorded.get("head_input", ())))


class Rescaling(NamedTuple):
    """Once a row is longer than `after`, all its tokens are computed anew: a RoPE is rescaled, or keys are hashed."""

    after: int
    by_length: bool  # and then again with every further token


@runtime_checkable
class Adapters(Protocol):
    """A model's adapters, if each row may have another."""

    def numbers(self, names: object) -> Int[Tensor, "_"]:
        """The `adapter_names` that `init` was given, as a state holds them."""
        ...

    def invocations(self, numbers: Int[Tensor, "_"] | None, rows: int) -> Sequence[Sequence[int]]:
        """The tokens that switch each row's adapter on. There are none if it is always on."""
        ...


class Batching(IntEnum):
    """How freely a model's calls may be arranged. All but the last are padded."""

    WHOLE = 0  # someone could see them, so each is for one whole state
    ROWS = 1  # a call may take only some of the rows
    CHUNKS = 2  # and only some of a row's tokens, at no cost
    PACKED = 3  # `fn` also takes the tokens of many rows as one row, with a `PackedCache` as its cache


class Capability(NamedTuple):
    """How a model can be called at the moment."""

    batching: Batching
    reason: str | None  # why its calls are not packed, in a plain sentence with any remedy
    hooks: str | None  # the first hook or replaced `forward` that a call runs, if any
    packing: Packing = Packing()
    lockstep: bool = False  # other ranks take part in each call, so the data must not decide how many there are


@runtime_checkable
class SnapshotMethod(Protocol):
    @property
    def bits(self) -> int | None:
        """Of its weights, if they are quantized."""

    @property
    def dtype(self) -> torch.dtype | None:
        """What its weights are cast to, if they are."""

    def shortfall(self) -> str | None:
        """Why it lacks our kernels, the fast step or CUDA graphs, if it does."""


@runtime_checkable
class Follower(Protocol):
    """What makes a live model fast."""

    source: "Model"  # the module, as it was wrapped

    def current(self, version: WeightsVersion, *, begins: bool, by_row: bool) -> "Model | None":
        """The fast model for the weights as they are now, or None if the module itself is to run.

        The call `begins` a state if that has no cache. It is `by_row` if it names each row's adapter.
        """


LogitsRule: TypeAlias = Callable[..., Float[Tensor, "n vocab"]]
"""From several models' logits to one."""


@dataclass(frozen=True, eq=False)
class Combination:
    rule: LogitsRule
    models: "tuple[Model, ...]"


@dataclass(frozen=True, eq=False)
class ModelParts:
    """What `wrap` learns of a module, beyond its signature."""

    module: nn.Module | None = None
    embed: Embed | None = None  # its input embeddings
    encoder: Encoder | None = None
    locate: Callable[..., Int[Tensor, "batch length axes"]] | None = None  # the positions of a prompt with media
    placeholders: Mapping[str, int] = field(default_factory=dict)  # the id that stands for each modality
    adapters: Adapters | None = None
    mixture: Mixture = ()
    prompt_vocab_size: int | None = None  # the ids that a prompt may hold, if more than those that it predicts
    rescaling: Rescaling | None = None
    attentions_refusal: Callable[[], str | None] | None = None  # why attentions cannot be recorded, if they cannot
    check_embeds: "Callable[[Model, ModelInputs], None] | None" = None  # raises unless embeddings can stand for ids
    capability: Callable[[bool], Capability] | None = None  # given whether the call is to leave a cache with a graph
    tokenwise_hooks: bool = False  # the user's promise to `wrap`
    live: Follower | None = None
    method: SnapshotMethod | None = None  # for a live model or a snapshot, how it was made
    fingerprint: Fingerprint | None = None  # and that of the weights that it stands for
    runners: tuple[object, ...] = ()  # and each `Runner` that it has beside its own code
    attentions: tuple[object, ...] = ()  # and each `AttentionKind` beside torch's
    combination: Combination | None = None  # for a combined model, which has no module

    @property
    def dtype(self) -> torch.dtype | None:
        """What `optimize` was told to compute in, if that is not the module's own type."""
        return None if self.method is None else self.method.dtype

    @property
    def is_snapshot(self) -> bool:
        return self.method is not None and self.live is None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Model:
    """A pure function from inputs and a cache to logits and a new cache, with what the steps must know of it.

    >>> def count_up(input_ids, position_ids, attention_mask, cache):
    ...     return torch.eye(5)[(input_ids + 1) % 5], ()
    >>> fd.generate(fd.Model(count_up, vocab_size=5), [[0]], max_new_tokens=3).tolist()
    [[0, 1, 2, 3]]

    Args:
        fn: `fn(input_ids, position_ids, attention_mask, cache) -> (logits, cache)`. The ids and positions are those of
            the `n` new tokens; the boolean mask covers the cached positions too, and is False on the padding to a row's
            left. The logits are `[batch, n, vocab]`. The cache is None at first, then what `fn` last returned: any
            pytree of batch-first tensors, which `fn` must not write into. If it returns None, it is given whole rows.
            Parameters that it names after these four can be given to `init`.
        vocab_size: The width of the logits.
        special_tokens: Its bos, eos and pad ids.
        max_positions: The longest row that it can run, if there is a limit.
        cache_length_axis: The axis of every cached tensor that has an entry for each position. With it a rewind
            crops the cache; without, it recomputes.
        device: Where its inputs must be. By default, where the parameters of `fn` are, or the CPU.
        differentiable: Whether `init` and `forward` build an autograd graph.
        signature: What it accepts. By default, read from `fn`.
        embed: From `[batch, n]` ids to their embeddings, if `fn` takes `inputs_embeds` in place of ids, which are then
            None. With it, one call can hold both tokens and embeddings.
    """

    fn: ModelFn
    vocab_size: int
    special_tokens: SpecialTokens
    max_positions: int | None
    cache_length_axis: int | None
    device: torch.device
    signature: Signature
    differentiable: bool
    weights: Weights
    parts: ModelParts

    def __init__(
        self,
        fn: ModelFn,
        *,
        vocab_size: int,
        special_tokens: SpecialTokens | None = None,
        max_positions: int | None = None,
        cache_length_axis: int | None = None,
        device: torch.device | str | None = None,
        differentiable: bool = False,
        signature: Signature | None = None,
        embed: Embed | None = None,
    ) -> None:
        if not callable(fn):
            raise DecodeError(f"`fn` must be callable, got {type(fn).__name__}.")
        if not isinstance(vocab_size, int) or vocab_size < 1:
            raise DecodeError(f"`vocab_size` must be a positive integer, got {vocab_size!r}.")
        if embed is not None and not callable(embed):
            raise DecodeError(f"`embed` must be a function from ids to embeddings, got {type(embed).__name__}.")
        if cache_length_axis == 0:
            raise DecodeError("`cache_length_axis` cannot be 0: that axis is the batch.")
        owner = getattr(fn, "__self__", fn)
        device = device_of(owner) if device is None else torch.device(device)
        self.__dict__.update(
            fn=fn,
            vocab_size=vocab_size,
            special_tokens=(special_tokens or SpecialTokens()).override(device),
            max_positions=max_positions,
            cache_length_axis=cache_length_axis,
            device=device,
            signature=signature or signature_of(fn),
            differentiable=differentiable,
            weights=weights_of(fn),
            parts=ModelParts(module=owner if isinstance(owner, nn.Module) else None, embed=embed),
        )

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether it has an encoder."""
        return self.parts.encoder is not None

    @property
    def weight_bytes(self) -> int:
        """The size of its parameters, or 0 if `fn` hides them."""
        return self.weights.size

    def __repr__(self) -> str:
        leaves = leaves_of(self)
        try:
            asked = [
                each.parts.capability and with_grad(False, partial(each.parts.capability, False)) for each in leaves
            ]
        except DecodeError:  # no call of it would be right
            asked = [None]
        calls = "packed" if all(each and each.batching is Batching.PACKED for each in asked) else "not packed"
        is_fast = all(each.parts.method and not each.parts.method.shortfall() for each in leaves)
        is_fast = is_fast and not global_hooks() and bool(cuda_of(self.device) or autocast_type(self.device) is None)
        facts = (
            title_of(self),
            calls,
            f"{'' if is_fast else 'no '}{fast_runner_on(self.device)}",
            *dict.fromkeys(map(precision_of, leaves)),
        )
        sizes = f"vocab_size={self.vocab_size}, max_positions={self.max_positions}, device={self.device}"
        return f"Model({', '.join(facts)}, {sizes})"


def fast_runner_on(device: torch.device) -> str:
    return "fast step" if cuda_of(device) is None else "CUDA graphs"


def title_of(model: Model) -> str:
    """Its class, and how it was made."""
    module, method = model.parts.module, model.parts.method
    if model.parts.combination is not None:
        return f"{len(model.parts.combination.models)} combined"
    name = getattr(model.fn, "__name__", "fn") if module is None else type(uncompiled(module)).__name__
    how = "wrapped" if method is None else "quantized" if method.bits else "live" if model.parts.live else "optimized"
    return f"{name}, {how}"


def precision_of(model: Model) -> str:
    module, method = model.parts.module, model.parts.method
    if method is not None and method.bits:
        return f"{method.bits}-bit weights"
    parameters = () if module is None else module.parameters()
    kind = model.parts.dtype or next((each.dtype for each in parameters if each.is_floating_point()), None)
    own = "unknown precision" if kind is None else name_of(kind)
    if (cast := autocast_type(model.device)) is not None:
        return f"{own} under {name_of(cast)} autocast"
    if method is not None and model.device.type == "cpu" and not method.shortfall():
        return own if own == "float32" else f"{own} weights in float32 arithmetic"
    is_prepared = module is not None and vars(module).keys() >= {"forward", "_original_forward"}
    return f"{own} under accelerate's mixed precision" if is_prepared and model.parts.dtype is None else own


def amend(model: Model, **fields: object) -> Model:
    """A copy of the model with some fields replaced."""
    copy = object.__new__(Model)
    copy.__dict__.update(model.__dict__, **fields)
    return copy


def leaves_of(model: Model) -> list[Model]:
    """The models that really run: itself, or those that it combines."""
    combination = model.parts.combination
    return [model] if combination is None else [leaf for member in combination.models for leaf in leaves_of(member)]


def fingerprint(model: Model) -> Fingerprint | None:
    """That of the model's weights. A snapshot has that of the module that it was made from."""
    if model.parts.combination is not None:
        return joint_fingerprint([fingerprint(member) for member in model.parts.combination.models])
    if model.parts.is_snapshot:
        return model.parts.fingerprint
    own, dtype = fingerprint_of(model.parts.module), model.parts.dtype
    return own if dtype is None else rounded(own, name_of(dtype))


def device_of(owner: object) -> torch.device:
    """Where its first tensor is. If accelerate has offloaded that, where it is brought to for a call."""
    if not isinstance(owner, nn.Module):
        return torch.device("cpu")
    for layer in owner.modules():
        if (device := getattr(vars(layer).get("_hf_hook"), "execution_device", None)) is not None:
            return torch.device(device)
        for parameter in layer.parameters(recurse=False):
            return parameter.device
    return next(owner.buffers(), torch.empty(0)).device


def check_model(model: object) -> None:
    """Raise a `DecodeError` unless `model` is a `Model`.

    >>> fd.extend.check_model(torch.nn.Embedding(3, 3))
    Traceback (most recent call last):
    fdecode.DecodeError: `model` must be an `fd.Model`, got Embedding. Use `fd.wrap(module)` first.
    """
    if not isinstance(model, Model):
        advice = "Check the order of the arguments." if hasattr(model, "finished") else "Use `fd.wrap(module)` first."
        raise DecodeError(f"`model` must be an `fd.Model`, got {type(model).__name__}. {advice}")
