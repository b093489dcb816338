"""The prompt of a speech model whose generation config has tokens for languages and tasks, as Whisper's does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from fdecode.core.public import DecodeError, Model, State, forward, greedy


def speech_prompt(model: Model, state: State, settings: Mapping[str, Any]) -> Int[Tensor, "batch n"]:
    """The tokens that follow the start token of `state`. With no language, each row's likeliest one is taken."""
    languages = settings.get("lang_to_id") if settings.get("is_multilingual", True) else None
    language, task, no_timestamps = settings.get("language"), settings.get("task"), settings["no_timestamps_token_id"]
    if not languages and (language is not None or task is not None):
        raise DecodeError("This model knows one language only, so it takes no `language` or `task`.")
    # As in transformers, a language or a task takes the place of the older `forced_decoder_ids`.
    tokens = _forced(settings["forced_decoder_ids"]) if language is None and task is None else []
    if languages and not tokens:
        if (task := task or "transcribe") not in (tasks := settings["task_to_id"]):
            raise DecodeError(f"`task` must be one of {sorted(tasks)}, got {task!r}.")
        tokens = [None, tasks[task]]
    tokens += [no_timestamps] * (tokens[-1:] != [no_timestamps])
    columns = [torch.full_like(state.new_length, token) for token in tokens if token is not None]
    if languages and tokens[0] is None:
        spoken = _detected(model, state, languages) if language is None else _named(state, languages, language)
        columns = [spoken, *columns]
    return torch.stack(columns, dim=1)


def _forced(pairs: Sequence[Sequence[int | None]] | None) -> list[int | None]:
    if [list(pair)[:1] for pair in pairs or ()] != [[place + 1] for place in range(len(pairs or ()))]:
        raise DecodeError(
            f"`forced_decoder_ids` must list [place, id] for the places 1, 2 and so on, got {pairs!r:.80}."
        )
    return [token for _, token in pairs or ()]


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
