"""Several models as one."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from fdecode.core.base.errors import DecodeError, check_arguments
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.model.model import (
    Combination,
    Encoder,
    LogitsRule,
    Model,
    ModelParts,
    Recorded,
    amend,
    check_model,
)
from fdecode.core.model.signature import Signature
from fdecode.core.model.skeleton import identity_of
from fdecode.core.model.weights import Weights, WeightsVersion, without_readings

_RECORDING = frozenset({"output_hidden_states", "output_attentions"})
_UNSHARED = frozenset({"adapter_names"})  # each model numbers its adapters in its own way


def combine(rule: LogitsRule, *models: Model) -> Model:
    """A `Model` whose logits are `rule(*logits)`, for contrastive decoding, proxy tuning and ensembles.

    Each model keeps its own cache and runs as it would alone, so every search and every function takes the result.
    Special tokens and recorded activations are the first model's.

    >>> contrary = fd.combine(lambda expert, amateur: expert - 2 * amateur, counter, counter)
    >>> fd.generate(contrary, [[0]], max_new_tokens=2).tolist()
    [[0, 0, 0]]

    Args:
        rule: From each model's `[n, vocab]` logits to `[n, vocab]`. Each of the `n` is a place in some row, in no set
            order, so it must treat them alike and apart. Settings that differ by row belong in a processor.
        *models: With one vocabulary, on one device. Either all or none are encoder-decoders. They get the same
            prompt, and so `init` takes only the inputs that all of them take.
    """
    if isinstance(rule, Model) or not callable(rule) or not models:
        raise DecodeError("`combine` takes a function of the models' logits, and then one or more models.")
    for model in models:
        check_model(model)
    check_arguments("`rule`", rule, f"the logits of {len(models)} models", len(models))
    first = models[0]
    for what, values in {
        "vocabulary size": [model.vocab_size for model in models],
        "device": [str(model.device) for model in models],
        "`is_encoder_decoder`": [model.is_encoder_decoder for model in models],
    }.items():
        if len(set(values)) > 1:
            raise DecodeError(f"`models` must agree in their {what}, got {values}.")
    combined = Model(
        _no_single_call,
        vocab_size=first.vocab_size,
        special_tokens=first.special_tokens,
        max_positions=_least(model.max_positions for model in models),
        device=first.device,
        differentiable=any(model.differentiable for model in models),
        signature=_signature(models),
    )
    parts = ModelParts(
        combination=Combination(rule, models),
        embed=first.parts.embed,
        encoder=_encoder(models),
        locate=first.parts.locate,
        placeholders=first.parts.placeholders,
        prompt_vocab_size=_least(model.parts.prompt_vocab_size or model.vocab_size for model in models),
        attentions_refusal=first.parts.attentions_refusal,
    )
    return amend(
        combined, parts=parts, weights=_AllWeights(tuple(model.weights for model in models), identity_of([rule]))
    )


def map_members(change: Callable[..., Model], model: Model, *others: Model) -> Model:
    """The combined model with each member changed. `change` also gets the same member of each of the `others`."""
    combination = model.parts.combination
    members = [() if each.parts.combination is None else each.parts.combination.models for each in (model, *others)]
    if combination is None or len(set(map(len, members))) > 1:
        raise DecodeError("These models must both come from `fd.combine`, of equally many members, or neither.")
    return amend(combine(combination.rule, *map(change, *members)), special_tokens=model.special_tokens)


def _no_single_call(*arguments: object) -> tuple[PyTree, ...]:
    raise DecodeError("A combined model has no `fn` of its own, since its members run apart. Use `fd.forward`.")


def _least(limits: Iterable[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _signature(models: Sequence[Model]) -> Signature:
    """The inputs that all take. Media and token types count only if all read them in the same way."""
    first, signatures = models[0].signature, [model.signature for model in models]
    inputs = frozenset.intersection(*(each.inputs for each in signatures)) - _UNSHARED | (first.inputs & _RECORDING)
    ways = {(each.media, each.placeholder_ids, each.types_shape_attention, each.new_token_type) for each in signatures}
    if len(ways) == 1:
        return replace(first, inputs=inputs)
    media = frozenset().union(*(each.media for each in signatures))
    return Signature(inputs=frozenset(name for name in inputs - media if not name.endswith("token_type_ids")))


def _encoder(models: Sequence[Model]) -> Encoder | None:
    if not (encoders := [model.parts.encoder for model in models if model.parts.encoder]):
        return None
    if len(kinds := {each.main_input for each in encoders}) > 1:
        raise DecodeError(f"The encoders of `models` must read the same input, got {sorted(kinds)}.")
    return Encoder(
        _AllEncoders(tuple(models)),
        frozenset.intersection(*(each.inputs for each in encoders)) - _UNSHARED,
        encoders[0].main_input,
        _least(each.vocab_size for each in encoders),
        _least(each.max_positions for each in encoders),
    )


@dataclass(frozen=True, eq=False)
class _AllEncoders:
    """Its outputs are a tuple of the members'."""

    models: tuple[Model, ...]

    def __call__(self, **inputs: PyTree) -> tuple[PyTree, Recorded]:
        results = []
        for model in self.models:
            assert model.parts.encoder is not None
            with model.weights.watching():
                results.append(model.parts.encoder.fn(**inputs))
            inputs = {name: value for name, value in inputs.items() if name not in _RECORDING}
        return tuple(outputs for outputs, _ in results), results[0][1]


@dataclass(frozen=True, eq=False)
class _AllWeights:
    members: tuple[Weights, ...]
    rule: str

    @property
    def size(self) -> int:
        return sum(each.size for each in self.members)

    def version(self) -> WeightsVersion:
        members = tuple(each.version() for each in self.members)
        adapters = tuple(name for each in members for name in each.adapters)
        rules = self.rule, *(rule for each in members for rule in each.rules)
        random = next((each.random for each in members if each.random), None)
        mixing = next((each.mixing for each in members if each.mixing), None)
        identity = f"{len(members)} combined"
        return without_readings(identity, adapters=adapters, random=random, mixing=mixing, members=members, rules=rules)

    def placement(self) -> Hashable:
        return tuple(each.placement() for each in self.members)

    def checksum(self) -> Hashable | None:
        checksums = tuple(each.checksum() for each in self.members)
        return None if None in checksums else checksums

    def watching(self) -> AbstractContextManager[object]:
        return nullcontext()  # each member's call watches its own
