"""Draft without a model: guess that the text goes on as it did the last time that it looked like this."""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.processors.matching import history, suffix_matches
from fdecode.steps.assisted.protocol import Drafter, DraftRequest


@dataclass(frozen=True)
class PromptLookup:
    max_ngram: int
    min_ngram: int

    def __call__(self, request: DraftRequest, memo: object) -> tuple[Int[Tensor, "batch n"], None]:
        state, text = request.state, history(request.state)
        if (source := extend.encoder_tokens(state)) is not None:
            text = torch.cat([torch.constant_pad_nd(source, (0, 1), -1), text], dim=1)
        width, places = text.shape[1], torch.arange(text.shape[1], device=text.device)
        matched = suffix_matches(text, fd.last_tokens(state, self.max_ngram)).where(text >= 0, 0)
        start = (matched * width + places).argmax(1, keepdim=True)  # the latest of the longest
        # A copy that runs into the end of the text goes on with what it has just drafted.
        steps = torch.arange(request.count, device=text.device)
        drafts = text.gather(1, start + steps % (width - start))
        longest = matched.gather(1, start)
        # A match of a token or two is often chance, so it earns only a short draft.
        earned = (longest == self.max_ngram) | (steps < 3 ** longest.clamp(max=6))
        return drafts.where((longest >= self.min_ngram) & earned, -1), None


def prompt_lookup(max_ngram: int = 6, min_ngram: int = 1) -> Drafter:
    """Draft what followed the longest earlier match of each row's last tokens, in the row or in its encoder's input.

    It costs next to nothing, and pays where the output copies the input: editing, extraction, code.

    >>> start = fd.assisted_init(fd.init(counter, [[1, 2, 3, 4, 1]], max_new_tokens=3), fd.prompt_lookup())
    >>> fd.assisted_step(counter, start).accepted.tolist()
    [2]
    """
    extend.check_count("min_ngram", min_ngram)
    extend.check_count("max_ngram", max_ngram, min_ngram)
    return PromptLookup(max_ngram, min_ngram)
