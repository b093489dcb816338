"""What a processor is, and how processors are applied and combined."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from jaxtyping import Float
from torch import Tensor

from fdecode.core.public import DecodeError, State
from fdecode.extend import check_result, is_rowwise
from fdecode.processors.rule import Logits, Rule


@runtime_checkable
class Processor(Protocol):
    """Any function from logits and a state to logits. It bans a token by giving it `-inf`."""

    def __call__(self, logits: Float[Tensor, "batch vocab"], state: State, /) -> Float[Tensor, "batch vocab"]: ...


@dataclass(frozen=True)
class Chain:
    processors: tuple[Processor, ...]

    @property
    def rowwise_if(self) -> tuple[object, ...]:
        return self.processors

    def __hash__(self) -> int:
        return hash(getattr(self, "processors", ()))  # torch 2.11 hashes one that is built in a trace before it has any

    def __call__(self, logits: Logits, state: State) -> Logits:
        given = logits
        for process in self.processors:
            if isinstance(process, Rule | Chain):
                logits = process(logits, state)
            else:  # a user's own may write into its argument, or return anything
                name = f"The processor `{getattr(process, '__name__', type(process).__name__)}`"
                result = process(logits.clone() if logits is given else logits, state)
                logits = check_result(name, result, logits.shape, "float")
        return logits


def chain(*processors: Processor | None) -> Processor:
    """One processor that applies the given ones in order. None is skipped, so a rule can be optional.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.chain(fd.temperature(0.5), fd.top_k(2))(torch.tensor([[3.0, 1.0, 2.0]]), state).tolist()
    [[6.0, -inf, 4.0]]
    """
    for process in processors:
        if process is not None and not callable(process):
            raise DecodeError(f"`chain` takes processors as separate arguments, got a {type(process).__name__}.")
    return Chain(tuple(process for process in processors if process is not None))


def marked_part(process: Processor | None) -> Processor | None:
    """The processor without its parts that are not `rowwise`, for guesses that need not be exact."""
    if is_rowwise(process):
        return process
    return chain(*map(marked_part, process.processors)) if isinstance(process, Chain) else None


def forced_by(process: Processor | None, state: State) -> list[list[int]] | None:
    """The tokens that must come next in each row, if the processor or a part of it can tell, as grammars can."""
    if isinstance(process, Chain):
        found = [own for part in process.processors if (own := forced_by(part, state)) is not None]
        return longest_forced(found) if found else None
    forces = getattr(process, "forces", None)
    return None if forces is None else forces(state)


def longest_forced(answers: list[list[list[int]]]) -> list[list[int]]:
    return [max(row, key=len) for row in zip(*answers, strict=True)]


def apply_processor(process: Processor | None, logits: Logits | None, state: State) -> Logits:
    """Apply a step's `process` argument, leaving `logits` as they are."""
    assert logits is not None, "steps call `forward` first"
    if process is None:
        return logits
    return (process if isinstance(process, Chain) else chain(process))(logits, state)
