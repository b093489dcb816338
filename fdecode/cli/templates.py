"""Turn a prompt or a chat into tokens."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Mapping, Sequence

import fdecode as fd
from fdecode.cli.fields import Json
from fdecode.text.tokenizer import FastTokenizer, is_text

_PROBE = "3141592653"


def encode(tokenizer: FastTokenizer, request: Json) -> list[int]:
    """A request's `messages`, or its `prompt` as a user's turn. With no chat template, a prompt goes in as it is."""
    if not is_text(json.dumps(request, ensure_ascii=False)):
        raise fd.DecodeError("The prompt is not valid text in this terminal's encoding.")
    if tokenizer.chat_template and not request.get("raw"):
        ids = _through_template(tokenizer, request)
    elif asked := [name for name in ("messages", "tools", "system") if request.get(name)]:
        raise fd.DecodeError(f"This model has no chat template, so it cannot take `{asked[0]}`. Give a `prompt`.")
    else:
        ids = tokenizer.encode(request["prompt"])
    if len(ids) > (most := tokenizer.model_max_length):
        raise fd.DecodeError(f"The prompt has {len(ids)} tokens, but the model takes {most}.")
    return ids


def check_variables(tokenizer: FastTokenizer, variables: Mapping[str, object]) -> None:
    """Refuse those that the chat template would ignore."""
    if not variables:
        return
    read = set(re.findall(r"\w+", f"{tokenizer.chat_template}".replace("\\n", " ")))
    read -= {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
    for name in variables:
        if name not in read:
            raise fd.DecodeError(f"`{name}` is not an option of this model's chat template. Leave it out.")


def turn_text(state: fd.State, tokenizer: FastTokenizer) -> str:
    """One row's answer as the next turn's template needs it: with its markers, but with no other special token."""
    added = tokenizer.added_tokens_decoder
    special = {added[token].content for token in added.keys() & fd.completions(state)[0] if added[token].special}
    if special.isdisjoint(markers := _markers(tokenizer)):
        return fd.texts(state, tokenizer)[0]
    return _without(special - markers, fd.texts(state, tokenizer, skip_special_tokens=False)[0])


def _markers(tokenizer: FastTokenizer) -> set[str]:
    """The added tokens that come in pairs, as `<think>` and `</think>` do. They stand inside an assistant's turn."""
    names = set(tokenizer.get_added_vocab()) - {tokenizer.bos_token, tokenizer.eos_token}
    closing = {name for name in names if name.startswith("</") and name.replace("/", "", 1) in names}
    return closing | {name.replace("/", "", 1) for name in closing}


def _without(names: set[str], text: str) -> str:
    return functools.reduce(lambda rest, name: rest.replace(name, ""), sorted(names), text)


def _through_template(tokenizer: FastTokenizer, request: Json) -> list[int]:
    messages = list(map(_plain, request.get("messages") or [{"role": "user", "content": request["prompt"]}]))
    if request.get("system") is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": request["system"]})
    check_variables(tokenizer, variables := request.get("chat_template_kwargs", {}))
    goes_on = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    options = {"tools": request.get("tools") or None, "add_generation_prompt": not goes_on, **variables}

    def render(messages: list[Json], *, as_text: bool) -> list[int]:
        if _needs_parts(tokenizer):
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return tokenizer.apply_chat_template(
            messages, continue_final_message=goes_on, sanitize_control_tokens=as_text, return_dict=False, **options
        )

    # transformers turns all of a chat's control tokens into text, or none. So markers stay only if there are no others.
    markers = _markers(tokenizer) if any(each["role"] == "assistant" for each in messages) else set()
    bare = [
        each | {"content": _without(markers, each["content"])} if each["role"] == "assistant" else each
        for each in messages
    ]
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        _refuse_control_tokens(tokenizer, [bare, options])
    try:
        return render(messages, as_text=bare == messages or render(bare, as_text=True) != render(bare, as_text=False))
    except Exception as error:  # a template is a program, and may raise anything
        raise fd.DecodeError(f"The model's chat template refuses this prompt: {error!s:.300}") from error


def _refuse_control_tokens(tokenizer: FastTokenizer, given: object) -> None:
    """Older versions of transformers would obey those in a user's text."""
    text, template = json.dumps(given, ensure_ascii=False), f"{tokenizer.chat_template}"
    for token in tokenizer.added_tokens_decoder.values():
        if (token.special or token.content in template) and token.content.strip() and token.content in text:
            raise fd.DecodeError(
                f"The prompt spells the control token {token.content!r}. To keep that as text, fdecode needs "
                "transformers 5.20 or later."
            )


@functools.lru_cache(2)
def _needs_parts(tokenizer: FastTokenizer) -> bool:
    """Some templates show a message's content only if it is a list of parts."""

    def shows(content: object) -> bool:
        with contextlib.suppress(Exception):
            return _PROBE in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        return False

    return not shows(_PROBE) and shows([{"type": "text", "text": _PROBE}])


def _plain(message: Json) -> Json:
    """One of OpenAI's messages as templates expect it: with one text as content, and objects as arguments."""
    content: str | Sequence[Json] = message.get("content") or ""
    plain = message | {"content": content if isinstance(content, str) else "".join(part["text"] for part in content)}
    if (role := message["role"].strip().lower()) in ("system", "user", "assistant", "tool"):
        plain["role"] = role
    return plain | {"tool_calls": list(map(_parsed, message["tool_calls"]))} if message.get("tool_calls") else plain


def _parsed(call: Json) -> Json:
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):  # then the template gets it as it is
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call
