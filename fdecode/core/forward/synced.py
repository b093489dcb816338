"""Keep the ranks of a sharded model in step, whatever each of them is decoding.

Before every call the ranks vote on which part of which model runs next. A rank that wants another part, or none, runs
the winner on a dummy input, so all of them take part in its collectives. The last part that anyone wants wins, but
calls with gradients come after all others, since their backward pass needs every rank to have made them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import torch
from torch import distributed

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import tensors_in
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.model.combine import map_members
from fdecode.core.model.gathered import Gathered, fit_gathered
from fdecode.core.model.model import Model, ModelFn, ModelInputs, amend, check_model, leaves_of

_AXES = 4  # a vote has room for the shape of one row of an encoder's input or output
_open_groups: set[object] = set()


def synced(
    model: Model | Sequence[Model], group: distributed.ProcessGroup | None = None, *, gather: bool | None = None
) -> AbstractContextManager[Any]:
    """A context in which the ranks agree before every call of the model, so that a sharded one cannot hang.

    Every rank of the group must enter it. Inside, each may run any steps on any prompts, or none. On leaving, even by
    an exception, a rank makes dummy calls until all are done. Without a process group it changes nothing.

    >>> with fd.synced(counter) as model:
    ...     fd.generate(model, [[1]], max_new_tokens=2).tolist()
    [[1, 2, 3]]

    Args:
        model: The model; or a list of them, such as a target and its draft, in the same order on every rank. The
            context gives what to use in its place, or a list of those.
        group: A `torch.distributed` process group. By default, all ranks.
        gather: Whether a model under `fully_shard` keeps its whole weights on each rank until the block ends, so that
            they are gathered once and not for each token. By default it does if they take at most half of the free
            memory on every rank.
    """
    models = cast(list[Model], list(model) if isinstance(model, list | tuple) and model else [model])
    for each in models:
        check_model(each)
    if gather is not None and not isinstance(gather, bool):
        raise DecodeError(f"`gather` must be True, False or None, got {gather!r:.80}.")
    return _Block(models, group, gather, single=isinstance(model, Model))


def is_synced(model: Model) -> bool:
    return isinstance(leaves_of(model)[0].fn, _Voting)


@dataclass(frozen=True, eq=False)
class _Part:
    """A model's decoder or its encoder: what is called as one."""

    model: Model
    is_encoder: bool

    def shape_of(self, inputs: ModelInputs) -> list[int]:
        """What another rank must know to make up an input."""
        encoder = self.model.parts.encoder
        tensors = tensors_in(inputs.get(encoder.main_input if encoder and self.is_encoder else "encoder_outputs"))
        return list(tensors[0].shape[1:]) if tensors else []

    def run_dummy(self, shape: list[int]) -> None:
        model, encoder = self.model, self.model.parts.encoder
        if encoder and self.is_encoder:
            dtype = torch.long if encoder.main_input == "input_ids" else None
            encoder.fn(**{encoder.main_input: torch.zeros(1, *shape or [1], dtype=dtype, device=model.device)})
            return
        ids, inputs = torch.zeros(1, 1, dtype=torch.long, device=model.device), {}
        if shape:
            dtype = getattr(model.parts.module, "dtype", None)
            inputs["encoder_outputs"] = torch.zeros(1, *shape, dtype=dtype, device=model.device)
        positions = ids + model.signature.position_offset if "position_ids" in model.signature else None
        model.fn(ids, positions, ids == 0 if "attention_mask" in model.signature else None, None, **inputs)


class _Block:
    def __init__(
        self, models: list[Model], group: distributed.ProcessGroup | None, gather: bool | None, *, single: bool
    ) -> None:
        self.models, self.group, self.single = models, group, single
        self.gather, self.gathered = gather, Gathered([])
        self.parts: list[_Part] = []
        self.active = False
        self.in_call = False  # stays set if a call raises: the ranks are then out of step for good

    def __enter__(self) -> Model | list[Model]:
        models = self.models
        if distributed.is_available() and distributed.is_initialized():
            self.group = distributed.group.WORLD if self.group is None else self.group
            if self.group in _open_groups:
                raise DecodeError("`fd.synced` is open on this group already. Give one block a list of all the models.")
            leaves = [leaf for model in models for leaf in leaves_of(model)]
            gathers = (
                fit_gathered(leaves, distributed.get_world_size(self.group)) if self.gather is None else self.gather
            )
            (is_vetoed,) = self._most([int(not gathers)])
            self.gathered = Gathered([] if is_vetoed else leaves)
            _open_groups.add(self.group)
            self.active, self.parts = True, []
            models = [self._voting(model) for model in models]
        return models[0] if self.single else models

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if self.active and not self.in_call and kind is not KeyboardInterrupt:
                self._wait_for(None, [])
        finally:
            self.active = False
            _open_groups.discard(self.group)
            self.gathered.close()
            self.gathered = Gathered([])

    def _voting(self, model: Model) -> Model:
        if model.parts.combination is not None:
            return map_members(self._voting, model)
        part, encoder = len(self.parts), model.parts.encoder
        self.parts += [_Part(model, is_encoder=False), _Part(model, is_encoder=True)]
        encoder = encoder and dataclasses.replace(encoder, fn=_Voting(self, part + 1, encoder.fn))
        return amend(model, fn=_Voting(self, part, model.fn), parts=dataclasses.replace(model.parts, encoder=encoder))

    def call(self, part: int, fn: ModelFn, arguments: tuple[PyTree, ...], inputs: ModelInputs) -> PyTree:
        if not self.active:
            raise DecodeError("This `model` belongs to a `fd.synced` block that has ended. Open another.")
        self.in_call = True
        self._wait_for(part + len(self.parts) * (not torch.is_grad_enabled()), self.parts[part].shape_of(inputs))
        outputs = fn(*arguments, **inputs)
        self.in_call = False
        return outputs

    def _wait_for(self, wanted: int | None, shape: list[int]) -> None:
        """Make dummy calls until the vote goes to `wanted`, which is None once no rank wants anything."""
        while True:
            winner, its_shape = self._vote(wanted, shape)
            if winner is None or winner == wanted:
                return
            with torch.no_grad():
                self.parts[winner % len(self.parts)].run_dummy(its_shape)

    def _vote(self, wanted: int | None, shape: list[int]) -> tuple[int | None, list[int]]:
        ballot = [[0] * (1 + _AXES) for _ in 2 * self.parts]  # with gradients, and without
        if wanted is not None:
            ballot[wanted][: 1 + len(shape)] = [1, *shape]
        is_updated, *votes = self._most([int(self.gathered.are_stale()), *chain.from_iterable(ballot)])
        if is_updated:
            self.gathered.drop()
        by_part = (votes[at : at + 1 + _AXES] for at in range(0, len(votes), 1 + _AXES))
        asked = [(part, [size for size in sizes if size]) for part, (on, *sizes) in enumerate(by_part) if on]
        return asked[-1] if asked else (None, [])

    def _most(self, numbers: list[int]) -> list[int]:
        """The greatest of each that any rank has."""
        device = "cpu" if "gloo" in distributed.get_backend(self.group) else self.models[0].device
        distributed.all_reduce(votes := torch.tensor(numbers, device=device), distributed.ReduceOp.MAX, self.group)
        return votes.tolist()


@dataclass(frozen=True, eq=False)
class _Voting:
    block: _Block
    part: int
    fn: ModelFn

    def __call__(self, *arguments: PyTree, **inputs: PyTree) -> PyTree:
        return self.block.call(self.part, self.fn, arguments, inputs)
