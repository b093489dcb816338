"""The state of a beam search."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.steps.beams.search import Search
from fdecode.steps.candidates import repeated


@extend.state_dataclass
class Hypotheses:
    """`n` completions for each search (a prompt, or one of its groups). A rank of -inf marks an empty place."""

    rank: Float[Tensor, "searches n"]
    cum_logprob: Float[Tensor, "searches n"]
    path: Int[Tensor, "searches n steps"]  # the row of the beam that each token extended
    completion: dict[str, Shaped[Tensor, "searches n ..."]]  # as from `completion_of`

    def map(self, change: Callable[..., Shaped[Tensor, "..."]], *others: Hypotheses) -> Hypotheses:
        """Apply `change` to each tensor, together with the same tensor of the `others`."""
        trees = (self, *others)
        fields = (change(*(getattr(tree, name) for tree in trees)) for name in ("rank", "cum_logprob", "path"))
        completion = {name: change(*(tree.completion[name] for tree in trees)) for name in self.completion}
        return Hypotheses(*fields, completion=completion)

    def best(self, count: int) -> Hypotheses:
        """The `count` best of each search. Among equals, the earlier one wins."""
        order = self.rank.argsort(dim=1, descending=True, stable=True)[:, :count]
        searches = torch.arange(order.shape[0], device=order.device)[:, None]
        return self.map(lambda field: field[searches, order])

    def merged(self, later: Hypotheses) -> Hypotheses:
        """The best of these and of `later` ones, which are a token longer."""

        def widened(own: Shaped[Tensor, "..."], other: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
            missing = [max(0, other.shape[axis] - own.shape[axis]) for axis in range(own.ndim - 1, 1, -1)]
            padded = (
                torch.constant_pad_nd(own, [side for each in missing for side in (0, each)], -1) if missing else own
            )
            return padded.to(other.dtype)

        earlier = self.map(widened, later)
        if extend.on_host(later.rank) and later.rank.isneginf().all():
            return earlier
        return earlier.map(lambda old, new: torch.cat([old, widened(new, old)], dim=1), later).best(self.rank.shape[1])


def hypotheses_of(
    rows: fd.State,
    rank: Float[Tensor, "batch n"],
    logprob: Float[Tensor, "batch n"],
    path: Int[Tensor, "batch n steps"],
) -> Hypotheses:
    completion = {name: tensor.unflatten(0, rank.shape) for name, tensor in extend.completion_of(rows).items()}
    return Hypotheses(rank, logprob, path, completion)


@extend.state_dataclass
class BeamState:
    """A beam search under way. `beam_init` or one of its variants makes it, and `beam_step` moves it.

    Attributes:
        live: The beams, `num_beams` rows for each prompt (one, until the first step has run the prompt).
        ranks: What the live beams compete by. A dead one has -inf.
    """

    start: fd.State
    live: fd.State
    ranks: Float[Tensor, "batch beams"]
    cum_logprobs: Float[Tensor, "batch beams"]
    paths: Int[Tensor, "batch beams steps"]
    ended: Hypotheses
    done: Bool[Tensor, "batch groups"]
    failed: Bool[Tensor, "batch"]
    search: Search = extend.static()
    returned: int = extend.static()

    @property
    def finished(self) -> Bool[Tensor, "batch"]:
        """Which prompts' searches are over."""
        return self.done.all(1)

    @property
    def state(self) -> fd.State:
        """The results: `num_return_sequences` rows for each prompt, best first. They are empty until it has finished.

        Where there are fewer possible sequences, the rest stay empty and score -inf. A prompt with none has failed.
        """
        best = self._results()
        found, completion = best.rank.isfinite(), best.completion
        reason = completion["finish_reason"].where(found, int(fd.Finish.STOP))
        reason = reason.where(found[:, :1], int(fd.Finish.FAILED))
        # Where nothing was found, the place still holds the completion that the search began with.
        length = completion["new_length"].where(found, self.start.new_length[:, None])
        completion = completion | {"new_length": length, "finish_reason": reason * self.finished[:, None]}
        flat = {name: tensor.flatten(0, 1) for name, tensor in completion.items()}
        return extend.with_completion(repeated(self.start, self.returned), flat)

    @property
    def scores(self) -> Float[Tensor, "rows"]:
        """Each result's log-probability (or its scorer's score), divided by `new_length ** length_penalty`."""
        best = self._results()
        scores = self.search.reported(best.rank, best.cum_logprob, best.completion["new_length"])
        return scores.where(best.rank.isfinite(), -torch.inf).flatten()

    @property
    def beam_indices(self) -> Int[Tensor, "rows steps"]:
        """For each token of each result, the row of `live` that it extended; then -1."""
        best = self._results()
        path = best.path.where(best.rank.isfinite()[..., None], -1).flatten(0, 1)
        return path[:, : int((path >= 0).sum(1).max())]

    def _results(self) -> Hypotheses:
        """Each prompt's best hypotheses, from all its groups. They rank -inf unless its search has ended well."""
        batch = self.done.shape[0]
        best = self.ended.map(lambda field: field.unflatten(0, (batch, -1)).flatten(1, 2)).best(self.returned)
        return replace(best, rank=best.rank.where((self.finished & ~self.failed)[:, None], -torch.inf))

    def __repr__(self) -> str:
        head = f"BeamState(num_beams={self.ranks.shape[-1]}, steps={self.paths.shape[-1]}"
        if self.done.ndim != 2 or not extend.on_host(self.done.cpu()):  # under a transform
            return f"{head})"
        if not self.finished.all():
            return f"{head}) with the live beams of {self.live}"
        scores = ", ".join(f"{score:.2f}" for score in self.scores[:16].tolist())
        return f"{head}, scores=[{scores}{', ...' * (len(self.scores) > 16)}]) of {self.state}"


def mark_beam_sizes(beams: BeamState) -> None:
    tensors = (beams.ranks, beams.cum_logprobs, beams.paths, beams.ended, beams.done, beams.failed)
    extend.mark_dynamic(tensors, length_axis=2)
