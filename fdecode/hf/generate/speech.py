"""The prompt of a speech model whose generation config has tokens for languages and tasks, as Whisper's does."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from fdecode.core.public import DecodeError, Model, State, forward, greedy


def speech_prompt(
    model: Model, state: State, config: Any, language: str | Iterable[str] | None, task: str | None
) -> Int[Tensor, "batch n"]:
    """The tokens that follow the start token of `state`. With no `language`, each row's likeliest one is taken."""
    languages = getattr(config, "lang_to_id", None) if getattr(config, "is_multilingual", True) else None
    no_timestamps = torch.full_like(state.new_length, config.no_timestamps_token_id)
    if not languages:
        if language is not None or task is not None:
            raise DecodeError("This model knows one language only, so it takes no `language` or `task`.")
        return no_timestamps[:, None]
    task = task or getattr(config, "task", None) or "transcribe"
    if task not in config.task_to_id:
        raise DecodeError(f"`task` must be one of {sorted(config.task_to_id)}, got {task!r}.")
    language = language or getattr(config, "language", None)
    spoken = _detected(model, state, languages) if language is None else _named(state, languages, language)
    return torch.stack([spoken, torch.full_like(spoken, config.task_to_id[task]), no_timestamps], dim=1)


def _detected(model: Model, state: State, languages: dict[str, int]) -> Int[Tensor, "batch"]:
    ids, logits = state.new_length.new_tensor(list(languages.values())), forward(model, state).logits
    assert logits is not None
    return ids[greedy(logits[:, ids])]


def _named(state: State, languages: dict[str, int], language: str | Iterable[str]) -> Int[Tensor, "batch"]:
    names = [language] * state.batch_size if isinstance(language, str) else list(language)
    if len(names) != state.batch_size:
        raise DecodeError(f"`language` must be one name, or one for each of {state.batch_size} rows; got {len(names)}.")
    ids = []
    for name in names:
        code = str(name).lower().strip("<|>")
        if (token := f"<|{TO_LANGUAGE_CODE.get(code, code)}|>") not in languages:
            raise DecodeError(f"`language` {name!r} is unknown to this model. Give a name or a code, like 'en'.")
        ids.append(languages[token])
    return state.new_length.new_tensor(ids)
