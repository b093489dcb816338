"""Render messages through a chat template, in the form that it reads, so that their text stays text."""

import inspect
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

from fdecode.chat.controls import Controls, map_texts, unhidden
from fdecode.chat.messages import (
    REASONING,
    RESULT,
    Json,
    Message,
    function_of,
    has_media,
    renamed,
    with_results_matched,
)
from fdecode.core.base.errors import describe
from fdecode.core.public import DecodeError
from fdecode.text.tokenizer import FastTokenizer, is_text

PROBE = str(10**14 + secrets.randbelow(10**14))  # a text that no message has
_USER = {"role": "user", "content": "a"}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "probe", "arguments": {"key": PROBE}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class Template:
    """`owner` is a tokenizer or a processor."""

    def __init__(self, owner: object, tools: list[Json], options: Mapping[str, object]) -> None:
        self.owner, self.tools = cast(FastTokenizer, owner), tools
        self.tokenizer = cast(FastTokenizer, getattr(owner, "tokenizer", owner))
        if not hasattr(self.tokenizer, "apply_chat_template"):
            raise DecodeError(f"`tokenizer` must be a transformers tokenizer or processor, got {describe(owner)}.")
        self.source = self._source()
        self.options, self.controls = self._checked(options), Controls(self.tokenizer, self.source)
        self.probed: dict[str, str | None] = {}

    def _source(self) -> str:
        source = self.owner.chat_template or self.tokenizer.chat_template
        if isinstance(source, dict):
            source = source.get("tool_use" if self.tools and "tool_use" in source else "default")
        if not isinstance(source, str):
            raise DecodeError("This `tokenizer` has no chat template. Use a chat model's, or set its `chat_template`.")
        return source

    def _checked(self, options: Mapping[str, object]) -> Json:
        """OpenAI's `reasoning_effort` is a wish, which a template without it meets as far as it can."""
        read = set(re.findall(r"\w+", self.source.replace("\\n", " ")))
        read -= {"messages", *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        options = dict(options)
        if "reasoning_effort" in options and "reasoning_effort" not in read:
            effort = options.pop("reasoning_effort")
            is_switched = effort is not None and "enable_thinking" in read
            options = {"enable_thinking": effort != "none"} | options if is_switched else options
        for name in options.keys() - read:
            raise DecodeError(f"`{name!s:.60}` is not an option of this model's chat template. Leave it out.")
        return options

    def matched(self, messages: Sequence[Message]) -> list[Message]:
        return with_results_matched(messages, needs_ids="tool_call_id" in self.source)

    def render(
        self,
        messages: Sequence[Message],
        *,
        prompt: bool,
        goes_on: bool = False,
        tools: list[Json] | None = None,
        own_markers: frozenset[str] = frozenset(),
    ) -> str:
        """With transformers' marks around the control tokens in the messages, but for an assistant's `own_markers`."""
        given = {"tools": (self.tools if tools is None else tools) or None, **self.options}
        fitted = list(map(self._fitted, self.matched(messages)))

        def hidden(*, wholly: bool) -> tuple[list[Message], Json]:
            hide = partial(self.controls.hidden, wholly=wholly)
            own = [
                map_texts(hide, each)
                | (
                    {"content": map_texts(partial(hide, but=own_markers), each["content"])}
                    if each["role"] == "assistant"
                    else {}
                )
                for each in fitted
            ]
            return own, map_texts(hide, given)

        def rendered(messages: list[Message], options: Json) -> str:
            try:
                return self._apply(messages, add_generation_prompt=prompt, continue_final_message=goes_on, **options)
            except Exception as error:  # a template is a program, and may raise anything
                cause = unhidden(str(error))
                raise DecodeError(f"The model's chat template refuses this conversation: {cause:.300}") from error

        usual, guarded = hidden(wholly=False), hidden(wholly=True)
        if not is_text(text := rendered(*usual)):
            raise DecodeError("The conversation is not valid text: it holds half a character.")
        if repr(usual) != repr(guarded) and self.controls.count(text) > self.controls.count(rendered(*guarded)):
            raise DecodeError("This model's chat template would cut or join a message's text into a control token.")
        return self.controls.with_marks(text)

    def _apply(self, messages: list[Message], **options: object) -> str:
        return self.owner.apply_chat_template(messages, chat_template=self.source, tokenize=False, **options)

    def _fitted(self, message: Message) -> Message:
        """The message in the form that this template reads."""
        message = dict(message)
        if message["role"] == "developer" and not re.search("[\"']developer[\"']", self.source):
            message["role"] = "system"
        if message.get("tool_calls") and self._needs_text_arguments():
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        if message.get("tool_calls") and message["content"] and REASONING[0] in message and not self._takes_both():
            message |= dict.fromkeys(REASONING, f"{message[REASONING[0]]}\n{message['content']}") | {"content": ""}
        if RESULT in message and self._writes_as_json(result := message.pop(RESULT)):
            return message | {"content": result}
        if self._needs_parts() and not has_media(message):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _needs_parts(self) -> bool:
        forms = PROBE, [{"type": "text", "text": PROBE}]
        return [bool(self._shown(_USER | {"content": each})) for each in forms] == [False, True]

    def _needs_text_arguments(self) -> bool:
        as_text = _CALLING | {"tool_calls": [_with_text_arguments(_CALL)]}
        return not self._shown(_USER, _CALLING) and bool(self._shown(_USER, as_text))

    def _takes_both(self) -> bool:
        """Whether it takes reasoning and text before a call. Some have one place for either."""
        both = _CALLING | {"content": "a"} | dict.fromkeys(REASONING, "a")
        return bool(self._shown(_USER, both)) or not self._shown(_USER, _CALLING)

    def _writes_as_json(self, result: object) -> bool:
        """Whether it would quote a result that is JSON already, or has a way of its own for one of this kind."""
        probe = {"key": PROBE} if isinstance(result, dict) else [PROBE] if isinstance(result, list) else int(PROBE)
        forms = (
            self._shown(
                _USER,
                _CALLING | {"tool_calls": [renamed(_CALL, "probe", arguments={})]},
                {"role": "tool", "name": "probe", "tool_call_id": "call00001", "content": each},
            )
            for each in (probe, json.dumps(probe))
        )
        own, as_text = forms
        return own is not None and own != as_text and f"'{PROBE}'" not in own

    def _shown(self, *messages: Message) -> str | None:
        """Their text, if the probe is in it."""
        if (key := json.dumps(messages)) not in self.probed:
            try:
                self.probed[key] = text if PROBE in (text := self._apply(list(messages))) else None
            except Exception:
                self.probed[key] = None
        return self.probed[key]


def _with_text_arguments(call: Json) -> Json:
    function = function_of(call)
    text = own if isinstance(own := function["arguments"], str) else json.dumps(own, ensure_ascii=False)
    return renamed(call, function["name"], arguments=text)
