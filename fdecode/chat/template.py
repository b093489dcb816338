"""Render messages through a chat template, so that it drops none of them and their text stays text."""

import inspect
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from fdecode.chat.messages import Json, Message, function_of, has_media, with_results_matched
from fdecode.core.base.errors import describe
from fdecode.core.public import DecodeError
from fdecode.text.tokenizer import FastTokenizer, is_text

# While it is rendered, a control token in a user's text has these before, inside and after it, so that the template
# does not act on it. No filter of a template changes digits.
_OPEN, _INSIDE, _CLOSE, _PROBE = (f"{secrets.randbelow(10**20):020}" for _ in range(4))


class Template:
    """`owner` is a tokenizer or a processor."""

    def __init__(self, owner: Any, tools: list[Json], options: Mapping[str, object]) -> None:
        from fdecode.hf.chat import text_marks

        self.owner, self.tools, self.marks = owner, tools, text_marks()
        self.marked = re.compile("(?!)" if self.marks is None else "{0}[^{0}{1}]*{1}|[{0}{1}]".format(*self.marks))
        self.tokenizer: FastTokenizer = getattr(owner, "tokenizer", owner)
        if not hasattr(self.tokenizer, "apply_chat_template"):
            raise DecodeError(f"`tokenizer` must be a transformers tokenizer or processor, got {describe(owner)}.")
        self.source = self._source()
        self.options = self._checked(options)
        added = self.tokenizer.added_tokens_decoder
        named = getattr(self.tokenizer, "chat_control_tokens", None) or ()
        self.special = {token.content for token in added.values() if token.special}
        self.controls: dict[int, str] = {
            at: token.content
            for at, token in added.items()
            if token.special or token.content in named or self._writes(token.content)
        }
        self.control = any_of(self.controls.values())
        names = set(self.controls.values()) - {self.tokenizer.bos_token, self.tokenizer.eos_token}
        closing = {name for name in names if name.startswith("</") and name.replace("/", "", 1) in names}
        # Those that come in pairs, as `<think>` and `</think>` do, and so may stand inside an assistant's turn.
        self.own_markers = closing | {name.replace("/", "", 1) for name in closing}
        self._check_tools_are_shown()

    def _source(self) -> str:
        source = self.owner.chat_template or self.tokenizer.chat_template
        if isinstance(source, dict):
            source = source.get("tool_use" if self.tools and "tool_use" in source else "default")
        if not isinstance(source, str):
            raise DecodeError("This `tokenizer` has no chat template. Use a chat model's, or set its `chat_template`.")
        return source

    def _writes(self, token: str) -> bool:
        """Some templates build a role's token from its name."""
        is_role = re.fullmatch(r"<\|(system|developer|user|assistant|tool)\|>", token) is not None
        return is_role or (token in self.source and not token.isspace())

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

    def disown_markers(self, inside: str) -> None:
        """Pairs that the template writes, but not `inside` a turn, frame its messages: no message may spell them."""
        self.own_markers = {each for each in self.own_markers if each in inside or each not in self.source}

    def text(self, messages: Sequence[Message]) -> str:
        """Up to where the model goes on: in a new turn, or in a last one of its own that has no calls."""
        goes_on = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        self._check_all_are_shown(messages, prompt=not goes_on)
        return self.render(messages, prompt=not goes_on, goes_on=goes_on)

    def render(
        self, messages: Sequence[Message], *, prompt: bool, goes_on: bool = False, tools: list[Json] | None = None
    ) -> str:
        """Control tokens in the messages stand between transformers' marks, by which it encodes them as text."""
        given = {"tools": (self.tools if tools is None else tools) or None, **self.options}
        messages = [self._fitted(self._escaped_message(message)) for message in self.matched(messages)]
        try:
            text = self._apply(
                messages, add_generation_prompt=prompt, continue_final_message=goes_on, **self._escaped(given)
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = re.sub(f"{_OPEN}|{_INSIDE}|{_CLOSE}", "", str(error))
            raise DecodeError(f"The model's chat template refuses this conversation: {cause:.300}") from error
        if not is_text(text):
            raise DecodeError("The conversation is not valid text: it holds half a character.")
        return _with_marks(text.replace(_INSIDE, ""), self.marks)

    def matched(self, messages: Sequence[Message]) -> list[Message]:
        return with_results_matched(messages, needs_ids="tool_call_id" in self.source)

    def _apply(self, messages: list[Message], **options: object) -> str:
        return self.owner.apply_chat_template(messages, chat_template=self.source, tokenize=False, **options)

    def _escaped_message(self, message: Message) -> Message:
        """An assistant's own markers stay tokens, as the model wrote them."""
        escaped = self._escaped(message)
        if message["role"] == "assistant" and not has_media(message):
            for marker in self.own_markers:
                escaped["content"] = escaped["content"].replace(_hidden(marker), marker)
        return escaped

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.control.sub(lambda found: _hidden(found[0]), value)
        if isinstance(value, Mapping):
            return {self._escaped(name): self._escaped(each) for name, each in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list | tuple) else value

    def _fitted(self, message: Message) -> Message:
        """The message in the form that this template reads."""
        if message["role"] == "developer" and not re.search("[\"']developer[\"']", self.source):
            message = message | {"role": "system"}
        if message.get("tool_calls") and self._needs_text_arguments:
            message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
        if self._needs_parts and not has_media(message):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    @cached_property
    def _needs_parts(self) -> bool:
        forms = _PROBE, [{"type": "text", "text": _PROBE}]
        return [self._shows({"role": "user", "content": each}) for each in forms] == [False, True]

    @cached_property
    def _needs_text_arguments(self) -> bool:
        call = {"type": "function", "id": "call00001", "function": {"name": "probe", "arguments": {"key": _PROBE}}}
        turns = (
            {"role": "assistant", "content": "", "tool_calls": [own]} for own in (call, _with_text_arguments(call))
        )
        return [self._shows({"role": "user", "content": "a"}, turn) for turn in turns] == [False, True]

    def _shows(self, *messages: Message) -> bool:
        try:
            return _PROBE in self._apply(list(messages))
        except Exception:
            return False

    def _check_tools_are_shown(self) -> None:
        tools = [_renamed(tool, f"t{_PROBE}_{number}_") for number, tool in enumerate(self.tools)]
        text = self.render([{"role": "user", "content": "a"}], prompt=True, tools=tools) if tools else ""
        for number, tool in enumerate(self.tools):
            if f"{_PROBE}_{number}_" not in text:
                raise DecodeError(
                    f"This model's chat template would drop the tool {function_of(tool)['name']!r:.60}. Use a template "
                    "that takes `tools`, or describe the tool in a system message."
                )

    def _check_all_are_shown(self, messages: Sequence[Message], *, prompt: bool) -> None:
        """Each text and call becomes a number, which must reach the output. Reasoning need not, nor text by a call."""
        probes, wanted = [], {}
        for number, message in enumerate(messages):
            role, calls, mark = f"a message with the role {message['role']!r:.40}", [], f"{_PROBE}_{number}_"
            for at, call in enumerate(message.get("tool_calls", ())):
                calls.append(_renamed(call, f"c{mark}{at}_", arguments={"key": f"a{mark}{at}_"}))
                wanted[f"a{mark}{at}_"] = f"{'a further' if at else 'the'} tool call in {role}"
            if message["content"] and not calls:
                wanted[f"m{mark}"] = role
            media = [part for part in message["content"] if part["type"] != "text"] if has_media(message) else []
            content = [*media, {"type": "text", "text": f"m{mark}"}] if media else message["content"] and f"m{mark}"
            probes.append(message | {"content": content} | ({"tool_calls": calls} if calls else {}))
        text = self.render(probes, prompt=prompt)
        shown = set(re.findall(rf"m{_PROBE}_\d+_|a{_PROBE}_\d+_\d+_", text))
        dropped = [name for mark, name in wanted.items() if mark not in shown]
        for role in {message["role"] for message in probes if has_media(message)}:
            bare = [each | {"content": each["content"][-1:]} if each["role"] == role else each for each in probes]
            bare = [own if has_media(each) else each for each, own in zip(probes, bare, strict=True)]
            if self.render(bare, prompt=prompt) == text:
                dropped.append(f"the media in a message with the role {role!r:.40}")
        if dropped:
            raise DecodeError(f"This model's chat template would drop {dropped[0]}.")


def any_of(texts: Any) -> re.Pattern[str]:
    """A pattern for any of the texts, which prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _hidden(token: str) -> str:
    return _OPEN + token[:1] + _INSIDE + token[1:] + _CLOSE


def _renamed(entry: Json, name: str, **changes: object) -> Json:
    function = function_of(entry) | {"name": name, **changes}
    return entry | {"function": function} if "function" in entry else function


def _with_text_arguments(call: Json) -> Json:
    function = function_of(call)
    text = own if isinstance(own := function["arguments"], str) else json.dumps(own, ensure_ascii=False)
    return _renamed(call, function["name"], arguments=text)


def _with_marks(text: str, marks: tuple[str, str] | None) -> str:
    if marks is not None:
        return text.replace(marks[0], "").replace(marks[1], "").replace(_OPEN, marks[0]).replace(_CLOSE, marks[1])
    if _OPEN in text or _CLOSE in text:
        token = text.partition(_OPEN)[2].partition(_CLOSE)[0]
        raise DecodeError(
            f"A message spells the control token {token!r:.60}. To keep that as text, fdecode needs transformers 5.20 "
            "or later."
        )
    return text
