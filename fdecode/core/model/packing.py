"""What a model's layers keep between calls, as far as a call must know it."""

from collections.abc import Mapping
from typing import NamedTuple


class Recurrence(NamedTuple):
    """What a model's recurrent layers can do. A short convolution counts as one."""

    scans: bool = True  # some have a state beside the last inputs of a convolution
    resumes: bool = False  # a scan over several tokens goes on from a state, where some would start from zero
    records: bool = False  # on request, a scan takes its last tokens one by one, and gives the state after each
    state_bytes: int = 0  # of one row in all layers. Only a trial finds this

    @property
    def is_tried(self) -> bool:
        return self.state_bytes > 0


class Packing(NamedTuple):
    """What a trial has found of a model whose calls are packed."""

    layers: int = 0  # how many attend or recur
    expands: bool = False  # attention computes its keys and values from what it caches, as latent attention does
    owners: Mapping[int, int] = {}  # for each layer that caches nothing, the one whose keys and values it reads
    recurrence: Recurrence | None = None
    takes_embeds: bool = True  # a token's embedding can stand for its id
