"""Read tokens out of a state."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.shapes import take_columns
from fdecode.core.base.tracing import host_array, on_host, require_values
from fdecode.core.state.state import Finish, State, check_state

_SHORT = 256  # columns: copying fewer costs less than the operations that avoid it


def completions(state: State) -> list[list[int]]:
    """Each row's new tokens, its eos included. Raises if a row has failed.

    >>> fd.completions(fd.append(fd.init(counter, [[0], [0]], max_new_tokens=[1, 2]), [[1, 2], [3, 4]]))
    [[1], [3, 4]]
    """
    check_state(state)
    require_values(state.new_ids, "`completions`")
    if failed := (state.finish_reason.flatten() == Finish.FAILED).nonzero().flatten().tolist():
        step = int(state.new_length.flatten()[failed[0]])
        others = f" (and so did rows {failed[1:10]})" if failed[1:] else ""
        raise DecodeError(
            f"Decoding failed in row {failed[0]} at step {step}{others}: every token "
            "was banned, the scores held NaN, the id was outside the vocabulary, or a search found no sequence that "
            "meets its constraints. Check the processors and their settings. This error's `.state` has the other rows.",
            state=state,
        )
    return [row[:length] for row, length in zip(state.new_ids.tolist(), state.new_length.tolist(), strict=True)]


def last_tokens(state: State, n: int) -> Int[Tensor, "batch n"]:
    """Each row's last `n` real tokens, after -1 where it has fewer. Padding and embeddings are not real.

    >>> fd.last_tokens(fd.init(counter, [[1, 2, 3], [4]], max_new_tokens=1), 2).tolist()
    [[2, 3], [-1, 4]]
    """
    check_state(state)
    if n < 0:
        raise DecodeError(f"`n` must be at least 0, got {n}.")
    back, prompt, new = torch.arange(-n, 0, device=state.device), state.prompt.ids, state.new_ids
    columns = back + state.new_length[:, None]
    if on_host(new) and new.shape[1] > n + _SHORT:  # copy none of the tokens that are not asked for
        tokens = take_columns(new, columns).where(columns >= 0, take_columns(prompt, columns + prompt.shape[1]))
    else:
        tokens = state.ids.gather(1, (columns + prompt.shape[1]).clamp(min=0))
    real = state.length if state.prompt.embeds_length is None else state.length - state.prompt.embeds_length
    return tokens.where(back >= -real[:, None], -1)


def encoder_tokens(state: State) -> Int[Tensor, "batch source"] | None:
    """The ids that the encoder read, with -1 for padding. It has no columns if the input was not ids, such as audio.

    >>> fd.extend.encoder_tokens(fd.init(counter, [[0]], max_new_tokens=1)) is None  # a decoder-only model
    True
    """
    check_state(state)
    if state.prompt.encoder is None:
        return None
    inputs = state.prompt.encoder.inputs
    return inputs["input_ids"].where(inputs["attention_mask"], -1) if "input_ids" in inputs else state.new_ids[:, :0]


def eos_mask(state: State) -> Bool[Tensor, "vocab"]:
    """Which ids end a row of this state.

    >>> fd.extend.eos_mask(fd.init(counter, [[0]], max_new_tokens=1, eos_token_id=[2, 5])).nonzero().tolist()
    [[2], [5]]
    """
    check_state(state)
    endings, eos = host_array(state.endings), int(Finish.EOS)
    return state.endings[:-1] == eos if endings is None else torch.from_numpy(endings[:-1] == eos)
