"""A case that a law is tried on. It notes each call as a line of Python, to show if the law is broken."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.forward.members import members_of
from fdecode.core.model.model import leaves_of
from fdecode.core.public import Model, State, forward
from fdecode.core.state.state import logits_of

P = ParamSpec("P")
T = TypeVar("T")

_FLOAT32 = 2e-4  # the tolerance
_BAN = 1e4  # a score of this size stands for -inf, and says nothing of rounding
_LAWS = (
    "pure",
    "the cache is invisible",
    "a row is alone",
    "drafts are invisible",
    "right or refused",
    "nothing twice",
)


class _Broken(AssertionError):
    pass


def default_tolerance(model: Model) -> float:
    """How far rounding may move a logit, as a share of the largest. Half precision and quantized weights need more."""
    leaves = leaves_of(model)
    if any(getattr(leaf.parts.method, "bits", None) for leaf in leaves):
        return 0.05
    kinds = {kind for leaf in leaves for kind, _ in leaf.weights.placement() or ()}  # pyright: ignore
    return max([_FLOAT32, *(8 * torch.finfo(kind).eps for kind in kinds if kind.is_floating_point)])


def _scale_of(values: Shaped[Tensor, "..."]) -> float:
    sizes = values.abs()
    return max(1.0, float(sizes.where(sizes < _BAN, 0).max())) if sizes.numel() else 1.0


def _members_scale(model: Model, start: State) -> float:
    """A combined model rounds as its members do, even if its rule leaves only their small difference."""
    if model.parts.combination is None:
        return 1.0
    members = members_of(model, start, model.weights.version())
    own = (_scale_of(logits_of(forward(member.model, member.state))) for member in members)
    return max(*own, *(_members_scale(member.model, member.state) for member in members))


class Case:
    def __init__(self, model: Model, start: State, tolerance: float | None = None) -> None:
        self.model, self.start, self.law = model, start, 5
        self.tolerance = default_tolerance(model) if tolerance is None else tolerance
        self.least_scale = 1.0
        self.names = weakref.WeakKeyDictionary[State, str]({start: "start"})
        prompts = [ids[mask].tolist() for ids, mask in zip(start.ids, start.mask, strict=True)]
        self.lines = [f"# The rows of `start` are {prompts!r:.200}."]

    def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Note the call, and make it."""
        shown = [*map(self.show, args), *(f"{name}={self.show(value)}" for name, value in kwargs.items())]
        prefix = "fd." if function.__module__.startswith("fdecode.core") else ""
        name = f"s{len(self.lines)}"
        self.lines.append(f"{name} = {prefix}{function.__name__}({', '.join(shown)})")
        result = function(*args, **kwargs)
        parts = enumerate(result) if isinstance(result, list | tuple) else [(None, result)]
        for index, part in parts:
            if isinstance(part, State):
                self.names.setdefault(part, name if index is None else f"{name}[{index}]")
        return result

    def show(self, value: object) -> str:
        if isinstance(value, State | Model):
            return self.names.get(value, "state") if isinstance(value, State) else "model"
        if isinstance(value, Tensor):
            return f"<floats {list(value.shape)}>" if value.is_floating_point() else str(value.tolist())
        return f"[{', '.join(map(self.show, value))}]" if isinstance(value, list | tuple) else repr(value)

    @contextmanager
    def trying(self, law: int) -> Iterator[None]:
        """In this context, a failed expectation or any exception is a failure of that law."""
        self.law = law
        try:
            with torch.no_grad():
                self.least_scale = _members_scale(self.model, self.start)
                yield
        except _Broken as failure:
            raise AssertionError(self._report(str(failure))) from None
        except Exception as error:
            raise AssertionError(self._report(f"the last call raised {type(error).__name__}: {error}")) from error

    def _report(self, problem: str) -> str:
        case = "".join(f"\n    {line}" for line in self.lines)
        if default_tolerance(self.model) > _FLOAT32:
            problem += (
                "\nRounding in half precision or with quantized weights can look like this. Confirm it in float32."
            )
        return f"Law {self.law} ({_LAWS[self.law - 1]}) is broken: {problem}\nThe case:{case}"

    def expect(self, holds: object, problem: str) -> None:
        if not holds:
            raise _Broken(problem)

    def slack(self, expected: Shaped[Tensor, "..."]) -> float:
        """How far rounding may move these values."""
        return self.tolerance * max(self.least_scale, _scale_of(expected))

    def expect_close(self, actual: Shaped[Tensor, "..."], expected: Shaped[Tensor, "..."], problem: str) -> None:
        self.expect(actual.shape == expected.shape, f"{problem}: the shapes are {actual.shape} and {expected.shape}.")
        actual, expected = actual.cpu().double().flatten(), expected.cpu().double().flatten()
        differs = ~torch.isclose(actual, expected, rtol=self.tolerance, atol=self.slack(expected), equal_nan=True)
        if differs.any():
            at = int((actual - expected).abs().nan_to_num(torch.inf).where(differs, -1).argmax())
            raise _Broken(f"{problem}: entry {at} is {actual[at]:.6g}, and should be {expected[at]:.6g}.")
