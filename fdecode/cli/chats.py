"""The `fd.Chat` for a request, and the request's prompt as tokens."""

import argparse
import functools
import json

import fdecode as fd
from fdecode.chat.trial import UnknownFormat
from fdecode.cli.fields import Json
from fdecode.text.tokenizer import FastTokenizer, is_text

_ALL_CONTENT = {"start_anchor_pattern": "(?!)", "fields": {"content": {}}}


class Chats:
    def __init__(self, tokenizer: FastTokenizer, arguments: argparse.Namespace) -> None:
        self.tokenizer, self.system = tokenizer, arguments.system
        self.options = dict(arguments.template_option or ())
        self._cached = functools.lru_cache(64)(self._chat)
        if not tokenizer.chat_template and (self.system is not None or self.options):
            flag = "--template-option" if self.options else "--system"
            raise fd.DecodeError(f"This model has no chat template, so it cannot take {flag}.")

    def of(self, request: Json) -> fd.Chat | None:
        """None if the prompt goes in as it is."""
        if request.get("raw") or not self.tokenizer.chat_template:
            return None
        return self._cached(json.dumps([request.get("tools"), self._options(request)]))

    def asks_for_thought(self, request: Json) -> bool:
        options = self._options(request)
        return bool(options.get("enable_thinking")) or options.get("reasoning_effort") not in (None, "none")

    def _options(self, request: Json) -> Json:
        return self.options | request.get("chat_template_kwargs", {})

    def _chat(self, key: str) -> fd.Chat:
        tools, options = json.loads(key)
        for name in options.keys() & {"self", "tokenizer", "tools", "response_template"}:
            raise fd.DecodeError(f"`{name}` is not an option of this model's chat template. Leave it out.")
        try:
            return fd.Chat(self.tokenizer, tools=tools, **options)
        except UnknownFormat:  # the answers are still good, and all of each is its content
            return fd.Chat(self.tokenizer, tools=tools, response_template=_ALL_CONTENT, **options)

    def encode(self, request: Json) -> list[int]:
        """A request's `messages`, or its `prompt` as a user's turn."""
        request = {"system": self.system} | request
        if not is_text(json.dumps(request, ensure_ascii=False)):
            raise fd.DecodeError("The prompt is not valid text in this terminal's encoding.")
        if (chat := self.of(request)) is not None:
            messages = request.get("messages") or [{"role": "user", "content": request["prompt"]}]
            if request["system"] is not None and messages[0]["role"].strip().lower() not in ("system", "developer"):
                messages = [{"role": "system", "content": request["system"]}, *messages]
            ids = chat.inputs(messages)["input_ids"][0].tolist()
        elif asked := [name for name in ("messages", "tools", "tool_choice", "system") if request.get(name)]:
            raise fd.DecodeError(f"This model has no chat template, so it cannot take `{asked[0]}`. Give a `prompt`.")
        else:
            ids = self.tokenizer.encode(request["prompt"])
        if len(ids) > (most := self.tokenizer.model_max_length):
            raise fd.DecodeError(f"The prompt has {len(ids)} tokens, but the model takes {most}.")
        return ids
