"""Turn a prompt or a chat into tokens."""

import contextlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence

from fdecode.cli.fields import Json
from fdecode.core.public import DecodeError
from fdecode.text.tokenizer import FastTokenizer, is_text


def encode(tokenizer: FastTokenizer, request: Json) -> list[int]:
    """A request's `messages`, or its `prompt` as a user's turn. With no chat template, a prompt goes in as it is."""
    if not is_text(json.dumps(request, ensure_ascii=False)):
        raise DecodeError("The prompt is not valid text in this terminal's encoding.")
    if tokenizer.chat_template and not request.get("raw"):
        ids = _through_template(tokenizer, request)
    elif asked := [name for name in ("messages", "tools") if request.get(name)]:
        raise DecodeError(f"This model has no chat template, so it cannot take `{asked[0]}`. Give a `prompt`.")
    else:
        ids = tokenizer.encode(request["prompt"])
    if len(ids) > (most := tokenizer.model_max_length):
        raise DecodeError(f"The prompt has {len(ids)} tokens, but the model takes {most}.")
    return ids


def check_variables(tokenizer: FastTokenizer, variables: Mapping[str, object]) -> None:
    """Refuse those that the chat template would ignore."""
    read = set(re.findall(r"\w+", f"{tokenizer.chat_template}".replace("\\n", " "))) if variables else set()
    read -= {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
    for name in variables:
        if name not in read:
            raise DecodeError(f"`{name}` is not an option of this model's chat template. Leave it out.")


def _through_template(tokenizer: FastTokenizer, request: Json) -> list[int]:
    messages = list(map(_plain, request.get("messages") or [{"role": "user", "content": request["prompt"]}]))
    if request.get("system") is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": request["system"]})
    check_variables(tokenizer, variables := request.get("chat_template_kwargs", {}))
    goes_on = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    try:
        return tokenizer.apply_chat_template(
            messages,
            tools=request.get("tools") or None,
            add_generation_prompt=not goes_on,
            continue_final_message=goes_on,
            sanitize_control_tokens=True,
            return_dict=False,
            **variables,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise DecodeError(f"The model's chat template refuses this prompt: {error!s:.300}") from error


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
