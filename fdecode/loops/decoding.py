"""What a loop needs of a state."""

from typing import Protocol, TypeVar, runtime_checkable

from jaxtyping import Bool
from torch import Tensor

from fdecode.core.public import State


@runtime_checkable
class Decoding(Protocol):
    """A `State` itself, or a search's own state around one."""

    @property
    def finished(self) -> Bool[Tensor, "batch"]: ...

    @property
    def state(self) -> State: ...


S = TypeVar("S", bound=Decoding)
