"""A decoder whose decode step runs as a compiled program."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree, forward_hooks
from fdecode.core.cache import keyvalues
from fdecode.core.model.model import ModelInputs, Recorded
from fdecode.core.public import Model
from fdecode.hf.cache.layer_cache import LayerCache
from fdecode.hf.calls import DecoderCall
from fdecode.hf.tuning import decode_step
from fdecode.tuning.identity import facts_of, source_digest
from fdecode.tuning.program import Program, compile_program
from fdecode.tuning.replay import Replay, Runner

_TRACED_MODULES = ("hf.calls", "hf.cache.layers", "hf.tuning.decode_step", "tuning.attention")
_BESIDE_THE_STEP = frozenset(
    {"generation_config", "name_or_path", "_name_or_path", "_output_capturing_hooks_installed"}
)


@dataclass(frozen=True, eq=False)
class CompiledCall:
    """The `fn` of a compiled model. Every call that the program does not serve goes to `plain`."""

    plain: DecoderCall
    program: Program
    run: Runner
    form: list[object]

    def __call__(self, *arguments: PyTree, **inputs: PyTree) -> tuple[Shaped[Tensor, "batch _ _"], PyTree, Recorded]:
        return self.compiled(*arguments, **inputs) or self.plain(*arguments, **inputs)

    def compiled(
        self,
        ids: Int[Tensor, "batch query"] | None,
        positions: Int[Tensor, "*axes batch query"] | None,
        mask: Bool[Tensor, "batch width"],
        past: object,
        **inputs: PyTree,
    ) -> tuple[Shaped[Tensor, "batch 1 vocab"], LayerCache, Recorded] | None:
        """What `plain` would give, or None if the program does not serve this call."""
        if not isinstance(past, LayerCache) or ids is None or ids.shape[1] != 1 or not keyvalues.may_write_in_place():
            return None
        given = decode_step.given_tensors(ids, positions, mask, inputs)
        if (
            given is None
            or decode_step.form_of(given, past) != self.form
            or not _holds_every_column(past, mask.shape[1])
        ):
            return None
        cache = decode_step.widened(past)
        tensors = decode_step.program_inputs(given, cache)
        if not self.program.serves(decode_step.sizes_of(tensors)):
            return None
        return self.run(tensors.values()), cache, {}


def _holds_every_column(past: LayerCache, width: int) -> bool:
    """Well past a sliding window, dropping old positions saves more than the program does."""
    for layer, window in enumerate(past.windows):
        if window is not None and (width > 2 * window or past.attention.views[2 * layer].shape[2] < width - 1):
            return False
    return True


@torch.no_grad()
def compiled_call(model: Model) -> CompiledCall:
    """Raises an error that says why, if the model's step cannot be compiled."""
    plain = model.fn
    assert isinstance(plain, DecoderCall)
    _check_compilable(plain)
    (ids, positions, mask, past), inputs = decode_step.probe(model, batch=3, width=5, source=6)
    given = decode_step.given_tensors(ids, positions, mask, inputs)
    assert given is not None
    example = decode_step.program_inputs(given, decode_step.widened(past))
    code = [source_digest(f"fdecode.{name}") for name in _TRACED_MODULES]
    facts = [version("transformers"), *code, *facts_of(plain.module, _BESIDE_THE_STEP)]
    step, axes = partial(decode_step.step, plain), decode_step.axes_of(example)
    program = compile_program(plain.module, step, example, axes, facts)
    fixed = keyvalues.has_fixed_capacity(model.device)
    run = Replay(program, copied=decode_step.count_small(example)) if fixed else program
    call = CompiledCall(plain, program, run, decode_step.form_of(given, past))
    for sizes in ((1, 3, 1), (2, 6, 4)):
        _check_agreement(call, *decode_step.probe(model, *sizes))
    return call


def _check_compilable(call: DecoderCall) -> None:
    if not call.signature.cache_keyword or not call.kinds or "attention_mask" not in call.signature:
        raise NotImplementedError("it has no cache of keys and values")
    if any(kind.recurrent_states or not kind.attends for kind in call.kinds):
        raise NotImplementedError("not all its layers are attention layers")
    for layer in call.module.modules():
        # transformers' own hooks only collect outputs, and a call that asks for those is not compiled.
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in forward_hooks(layer)):
            raise NotImplementedError("it has hooks, which a compiled program would not call")


def _check_agreement(call: CompiledCall, arguments: tuple[PyTree, ...], inputs: ModelInputs) -> None:
    """Tracing can go wrong without an error, so try the program on sizes that it has not seen."""
    expected = call.plain(*arguments, **inputs)[0]
    tolerance = max(1e-3, 8 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    _, past, _ = call(*arguments, **inputs)
    ids, positions, mask, _ = arguments
    width = mask.shape[1]
    for _ in range(2):  # on the same buffers, so that on a GPU the second call replays a graph
        past = past.crop([1] * len(expected), width, width - 1)
        if (result := call.compiled(ids, positions, mask, past, **inputs)) is None:
            raise NotImplementedError("its code depends on the sizes of its inputs")
        logits, past = result[:2]
        del result
        if not (logits - expected).abs().max() <= tolerance:
            raise NotImplementedError("the compiled step gave other logits than the model")
