"""Watch for what the laws forbid but no result shows: changed inputs, and tokens that run again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from fdecode.core.base.pytrees import tensors_in
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.model.combine import map_members
from fdecode.core.model.model import amend, leaves_of
from fdecode.core.public import Model, State, without_cache
from fdecode.testing.case import Case


@contextmanager
def changing_nothing(case: Case, *states: State) -> Iterator[None]:
    """Expect the states' tensors, the model's weights and buffers, and torch's generator to stay as they are."""
    modules = [leaf.parts.module for leaf in leaves_of(case.model) if leaf.parts.module is not None]
    buffers = [buffer for module in modules for buffer in module.buffers()]
    watched = {"a tensor of a state": tensors_in([without_cache(state) for state in states]), "a buffer": buffers}
    before = {what: [tensor.clone() for tensor in tensors] for what, tensors in watched.items()}
    generator, version = torch.get_rng_state(), case.model.weights.version()
    yield
    case.expect(
        generator.equal(torch.get_rng_state()), "torch's generator was used. Draw with `fd.noise` or `fd.sample`."
    )
    case.expect(version.matches(case.model.weights.version()), "the model's weights were changed.")
    for what, tensors in watched.items():
        pairs = zip(tensors, before[what], strict=True)
        case.expect(all(((new == old) | old.isnan()).all() for new, old in pairs), f"{what} was written into.")


def counting(model: Model) -> tuple[Model, list[int]]:
    """The same model, and a list that gets the number of tokens in each call that does more than score."""
    counts: list[int] = []

    def counted(model: Model) -> Model:
        if model.parts.combination is not None:
            return map_members(counted, model)

        def fn(ids: PyTree, *others: PyTree, **inputs: PyTree) -> tuple[PyTree, ...]:
            if inputs.get("use_cache", True) and not inputs.get("defer_head"):
                counts.append((inputs["inputs_embeds"] if ids is None else ids).shape[1])
            if "use_cache" not in model.signature:
                inputs.pop("use_cache", None)
            return model.fn(ids, *others, **inputs)

        signature = replace(model.signature, inputs=model.signature.inputs | {"use_cache"})
        return amend(model, fn=fn, signature=signature, parts=replace(model.parts, runners=(), live=None))

    return counted(model), counts
