"""Constrained beam search, by dynamic beam allocation (Post and Vilar 2018).

Hypotheses are sorted into banks by how many required tokens they lack, and the beam is shared out among the banks. So
one that uses a word early survives beside the likelier ones that have not used it yet.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.matching import Sequences, occurs, sequences
from fdecode.steps.beams.search import Extensions, Search, best_of


@dataclass(frozen=True, eq=False)
class Constraints:
    """Each constraint is met by any of its phrases. A phrase has an entry for each of its proper prefixes."""

    phrases: Sequences
    phrase_owner: Int[Tensor, "phrases"]
    steps: Sequences  # a proper prefix and the token after it
    step_owner: Int[Tensor, "steps"]
    step_missing: Int[Tensor, "steps"]  # the tokens of the phrase that the prefix lacks
    shortest: Int[Tensor, "constraints"]

    def progress(self, state: fd.State) -> tuple[Int[Tensor, "rows"], Bool[Tensor, "rows steps"]]:
        """How many tokens each row still needs to meet all constraints, and which `steps` it could take next."""
        count = len(self.shortest)
        met = occurs(self.phrase_owner.where(self.phrases.found(state), -1), count)
        prefix_length = extend.to_device((self.steps.tokens.ids >= 0).sum(1), met.device) - 1
        open_ = self.steps.begun(state) & (state.new_length[:, None] >= prefix_length) & ~met[:, self.step_owner]
        saved = (self.shortest[self.step_owner] - self.step_missing) * open_  # only one phrase can be under way
        return (self.shortest * ~met).sum(1) - saved.amax(1), open_


def _is_any_of(entry: object) -> bool:
    return isinstance(entry, list | tuple) and bool(entry) and isinstance(entry[0], list | tuple)


def read_constraints(force_words_ids: object, state: fd.State) -> Constraints:
    if not isinstance(force_words_ids, list | tuple) or not force_words_ids:
        raise fd.DecodeError("`force_words_ids` must be a list of phrases (lists of ids) or any-of lists of phrases.")
    choices = [each if _is_any_of(each) else [each] for each in force_words_ids]
    owned = [(owner, phrase) for owner, options in enumerate(choices) for phrase in options]
    phrases = sequences("force_words_ids", [phrase for _, phrase in owned])
    ids = phrases.tokens.within(extend.eos_mask(state)[None].float())
    if extend.eos_mask(state)[ids[ids >= 0]].any():
        raise fd.DecodeError("`force_words_ids` holds an eos, which would end the sequence. Leave out special tokens.")
    steps = [(owner, phrase[: at + 1], len(phrase) - at) for owner, phrase in owned for at in range(len(phrase))]
    tensor = state.new_length.new_tensor
    shortest = tensor([min(map(len, options)) for options in choices])
    if shortest.max() > state.max_new_tokens.min():
        raise fd.DecodeError(
            f"`force_words_ids` has a phrase of {int(shortest.max())} tokens, but `max_new_tokens` is "
            f"{int(state.max_new_tokens.min())}."
        )
    step_owner, step_ids, step_missing = zip(*steps, strict=True)
    owners = tensor([owner for owner, _ in owned])
    return Constraints(phrases, owners, sequences("", step_ids), tensor(step_owner), tensor(step_missing), shortest)


@dataclass(frozen=True, eq=False, kw_only=True)
class Constrained(Search):
    constraints: Constraints

    def propose(
        self, beams: fd.State, cum_logprobs: Float[Tensor, "batch width vocab"], ranks: Float[Tensor, "batch width"]
    ) -> Extensions:
        """The best overall, each beam's own best, and every token that advances a constraint."""
        extend.require_values(cum_logprobs, "Constrained beam search")
        missing, open_ = self.constraints.progress(beams)
        rows = cum_logprobs.flatten(0, 1).masked_fill((missing > 0)[:, None] & extend.eos_mask(beams), -torch.inf)
        wanted = occurs(self.constraints.steps.tokens.within(rows)[:, -1].where(open_, -1), rows.shape[1])
        wanted = wanted.scatter(1, rows.argmax(1, keepdim=True), True).reshape(cum_logprobs.shape)
        cum_logprobs = rows.reshape(cum_logprobs.shape)
        best = best_of(cum_logprobs, self.num_candidates)
        wanted[torch.arange(len(cum_logprobs))[:, None], best.beam, best.token] = True
        return best_of(cum_logprobs.where(wanted, -torch.inf), max(self.width, int(wanted.flatten(1).sum(1).max())))

    def prioritize(
        self, candidates: fd.State, ranks: Float[Tensor, "batch n"]
    ) -> tuple[Float[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
        """The best of each bank first, from the one that lacks least; then the second best of each, and so on."""
        missing = self.constraints.progress(candidates)[0].reshape(ranks.shape)
        live = ~candidates.finished.reshape(ranks.shape)
        place = ranks.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        same_bank = missing[:, :, None] == missing[:, None]
        ahead = (same_bank & live[:, None] & (place[:, None] < place[:, :, None])).sum(2)
        too_late = missing > (candidates.max_new_tokens - candidates.new_length).reshape(ranks.shape)
        turn = (too_late * ranks.shape[1] + ahead) * (self.constraints.shortest.sum() + 1) + missing
        return (-turn.to(ranks.dtype)).where(ranks.isfinite(), -torch.inf), missing == 0
