"""Find out whether a transformers model can be packed, and how, by comparing packed calls with a padded one.

One row runs between two rows of NaN, which would show the least leak. It runs in two calls, so that it reads the cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from fdecode.core.base.errors import summary
from fdecode.core.base.memory import is_out_of_memory
from fdecode.core.base.torch_internals import PyTree, is_sharded
from fdecode.core.cache.checkpoints import Checkpoint, bytes_of
from fdecode.core.cache.keyvalues import KeyValues
from fdecode.core.cache.plain import Plain
from fdecode.core.cache.tape import Tape
from fdecode.core.forward.packed.batch import Batch, Segment
from fdecode.core.forward.packed.cache import PackedCache
from fdecode.core.model.model import ModelInputs
from fdecode.core.model.packing import Packing, Recurrence
from fdecode.hf.calls import DecoderCall
from fdecode.hf.closeness import are_close
from fdecode.hf.packed import CausalMask
from fdecode.hf.sharded import with_stand_ins
from fdecode.hf.structure import embeds_ids_for_each_layer
from fdecode.hf.twin import without_additions
from fdecode.hf.wrappers import inner_model

_HALF = 4  # the tokens of a row in each call


class _Refused(Exception):
    """With the reason, as a sentence."""


class _Outcome(NamedTuple):
    logits: Float[Tensor, "tokens vocab"]
    cache: Plain


def packing_of(call: DecoderCall) -> Packing | str:
    """How the module is packed, or why it cannot be."""
    try:
        with torch.no_grad(), closing(_Trial(call)) as trial:
            return trial.packing()
    except Exception as error:  # this runs the model's own code, which may raise anything
        return _reason(error)


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    if isinstance(error, _Refused):
        return str(error)
    if isinstance(error, NotImplementedError):
        return f"In a packed trial, {error}."
    if CausalMask.__name__ in str(error):
        return (
            "In a packed trial, it read its attention mask itself, and not through transformers' attention interface."
        )
    return f"A packed trial raised {summary(error)}"


class _Trial:
    def __init__(self, call: DecoderCall) -> None:
        module = without_additions(with_stand_ins(call.module) if is_sharded(call.module) else call.module)
        embed = cast(PreTrainedModel, inner_model(module)).get_input_embeddings()
        weight, self.table, self.embed = cast(Tensor, embed.weight), embed, embed.forward
        vars(embed)["forward"] = self._embedded
        self.call = call.on(module)
        self.ids = torch.arange(2 * _HALF, device=weight.device)[None] * (len(weight) // (3 * _HALF)) + 1
        self.positions = torch.arange(2 * _HALF, device=weight.device)[None] + call.signature.position_offset

    def close(self) -> None:
        """Or a cycle would keep the weights alive until Python next collects garbage."""
        del vars(self.table)["forward"]

    def _embedded(self, ids: Int[Tensor, "*shape"], *others: object) -> Float[Tensor, "*shape width"]:
        embeds = self.embed(ids, *others)
        if ids.shape != (1, 3 * _HALF):
            return embeds
        return torch.cat(
            [part * factor for part, factor in zip(embeds.chunk(3, 1), (np.nan, 1, np.nan), strict=True)], 1
        )

    def packing(self) -> Packing:
        self.expected = self._padded()
        reasons = []
        for packing in self._candidates():
            try:
                packing = self._checked(packing)
            except Exception as error:
                reasons.append(_reason(error))
            else:
                return packing._replace(takes_embeds=self._takes_embeds(packing))
        raise _Refused(reasons[0])

    def _padded(self) -> _Outcome:
        logits, cache, _ = self.call(
            self.ids, self._given(self.positions), self.ids >= 0, None, **self._types(self.ids)
        )
        if not isinstance(cache, KeyValues):
            raise _Refused("It caches more than its tokens' keys, values and recurrent states.")
        return _Outcome(cast(Tensor, logits)[0], cache.plain())

    def _given(self, positions: Int[Tensor, "1 n"]) -> Int[Tensor, "1 n"] | None:
        return positions if "position_ids" in self.call.signature else None

    def _types(self, ids: Int[Tensor, "1 n"]) -> ModelInputs:
        """Without them, a model that attends both ways within a prompt would take all these tokens for one."""
        signature = self.call.signature
        is_prefixed = signature.types_shape_attention and signature.new_token_type
        return {"token_type_ids": torch.full_like(ids, cast(int, signature.new_token_type))} if is_prefixed else {}

    def _candidates(self) -> Iterator[Packing]:
        """The fastest first."""
        states, recurrences = self.expected.cache.states, [None]
        if states:
            least = Recurrence(any(kind == "scan" for _, kind, _ in states), state_bytes=bytes_of(states))
            ways = [(True, True), (False, True), (True, False), (False, False)] if least.scans else [(True, True)]
            recurrences = [least._replace(resumes=resumes, records=records) for resumes, records in ways]
        for expands in (False, True)[: 1 + bool(self.expected.cache.layers())]:
            yield from (Packing(expands=expands, recurrence=recurrence) for recurrence in recurrences)

    def _checked(self, packing: Packing) -> Packing:
        found, layers = self._packed(packing)
        if owners := _owners(found.cache, self.expected.cache):
            found, layers = self._packed(packing := packing._replace(owners=owners))
        if found.logits.isnan().any():
            raise _Refused("Its tokens meet outside attention and recurrence, so one row would reach the next.")
        if not self._agree([found.logits], [self.expected.logits]):
            raise _Refused("A packed trial gave other logits, as when a layer goes by a token's place in the call.")
        # Both kinds of call use one cache, so they must store the same things.
        ours, theirs = ({**each.cache.layers(), **each.cache.states} for each in (found, self.expected))
        if ours.keys() != theirs.keys() or not self._agree([ours[name] for name in theirs], [*theirs.values()]):
            raise _Refused("Some of its layers do not attend, or do not cache, through transformers' interfaces.")
        if packing.recurrence is not None and packing.recurrence.scans and not self._reads_states(packing):
            raise _Refused("Its recurrent layers do not go on from their states.")
        return packing._replace(layers=layers)

    def _agree(self, ours: list[Float[Tensor, "..."]], expected: list[Float[Tensor, "..."]]) -> bool:
        # A GPU's kernels for scans may compute float32 in TF32, whatever torch is set to.
        may_be_tf32 = self.expected.cache.states or torch.backends.cuda.matmul.fp32_precision == "tf32"
        return are_close(ours, expected, self.call.module, 1e-2 if may_be_tf32 and not self.ids.is_cpu else 1e-3)

    def _reads_states(self, packing: Packing) -> bool:
        """A state of NaN must reach the logits. A tolerance would miss a scan that drops a state that fades fast."""
        return bool(self._packed(packing, spoils_states=True)[0].logits[_HALF].isnan().any())

    def _takes_embeds(self, packing: Packing) -> bool:
        if embeds_ids_for_each_layer(self.call.module):
            return False
        try:
            cache = PackedCache(self._batch(Tape(), np.zeros((3, 0), np.int64), {}), packing)
            logits = self._logits(cache, None, 0, inputs_embeds=self._embedded(self.ids[:, :_HALF].repeat(1, 3)))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False
        return self._agree([logits], [self.expected.logits[:_HALF]])

    def _packed(self, packing: Packing, *, spoils_states: bool = False) -> tuple[_Outcome, int]:
        """Also returns how many layers were served."""
        tape, table, checkpoints, logits, layers = Tape(), np.zeros((3, 0), np.int64), {}, [], 0
        for first in (0, _HALF):
            batch = self._batch(tape, table, checkpoints)
            # Logits that count make the first call record states. The second takes its tokens in one scan.
            cache = PackedCache(batch._replace(kept=[] if first else batch.kept), packing)
            logits.append(self._logits(cache, self.ids[:, first : first + _HALF].repeat(1, 3), first))
            table, checkpoints, layers = (
                np.stack([each.slots for each in batch.segments]),
                cache.checkpoints(),
                cache.layers(),
            )
            if any(buffer.shape[1] != tape.size for buffer in tape.buffers.values()):
                raise _Refused("Its layers do not each attend once to a cache of their own.")
            for states, _ in (each.place for each in checkpoints.values() if spoils_states):
                states.update({name: each * np.nan for name, each in states.items() if name[1] == "scan"})
        if packing.recurrence is not None:
            tape.checkpoints.keep(checkpoints, packing.recurrence)
        return _Outcome(torch.cat(logits), KeyValues(tape, table[1:2]).plain()), layers

    def _batch(self, tape: Tape, table: Int[np.ndarray, "3 _"], checkpoints: dict[int, Checkpoint]) -> Batch:
        slots = tape.claim(3 * _HALF, lambda: 0)
        rows = np.concatenate([table, slots.reshape(3, _HALF)], axis=1)
        segments = [Segment(row, _HALF, index * _HALF) for index, row in enumerate(rows)]
        tokens = [*range(len(slots))]
        return Batch(tokens, tokens, slots.tolist(), segments, tokens, tape, checkpoints=checkpoints)

    def _logits(
        self, cache: PackedCache, ids: Int[Tensor, "1 _"] | None, first: int, **inputs: PyTree
    ) -> Float[Tensor, "_ vocab"]:
        """Of the row in the middle."""
        positions = self._given(self.positions[:, first : first + _HALF].repeat(1, 3))
        before, own, _ = cast(Tensor, self.call(ids, positions, None, cache, **inputs)[0])[0].chunk(3)
        if ids is not None and not before.isnan().any():
            raise _Refused("A packed trial cannot reach its embeddings, and so cannot tell whether rows stay apart.")
        return own


def _owners(packed: Plain, padded: Plain) -> dict[int, int]:
    """A layer that caches nothing of its own was handed the very keys and values of an earlier one."""
    ours = packed.layers()

    def is_same(index: int, other: int) -> bool:
        return all(torch.equal(ours[index + part], ours[other + part]) for part in (0, 1))

    readers, owners = (
        sorted(index for index in ours if index % 2 == 0 and (index in padded.tensors) is caches)
        for caches in (False, True)
    )
    return {
        reader // 2: owner // 2 for reader in readers for owner in owners if owner < reader and is_same(reader, owner)
    }
