"""Render made-up turns, whose words show where a template puts each part of a message."""

import re
from functools import cached_property
from itertools import takewhile

from fdecode.chat.messages import Json, Message, as_messages
from fdecode.chat.template import Template
from fdecode.core.public import DecodeError

QUESTION, ANSWER, THOUGHT, RESULT = "fdQuestion", "fdAnswer", "fdThought", "fdResult"
NAME, KEY, VALUE, ID = "fdName", "fdKey", "fdValue", "fdCallId0"  # some templates want an id of nine characters


def calling(*calls: Json, thought: str | None = None) -> Message:
    """A turn with a call for each of these sets of arguments."""
    made = [
        {"type": "function", "id": ID[:-1] + str(number), "function": {"name": NAME, "arguments": arguments}}
        for number, arguments in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": made}


def saying(content: str, thought: str | None = None) -> Message:
    return {"role": "assistant", "content": content, "reasoning_content": thought}


class Probes:
    def __init__(self, template: Template) -> None:
        self.template = template
        # A marker is a control token, or looks like one.
        self.marker = re.compile(rf"<[^<>\n]+>|\[/?[A-Z_]+\]|{template.controls.pattern.pattern}")

    def after_question(self, *messages: Message, prompt: bool = False) -> str:
        """What follows a user's text when these messages do. It is empty if the template refuses them."""
        try:
            text = self.template.render(as_messages([{"role": "user", "content": QUESTION}, *messages]), prompt=prompt)
        except DecodeError:
            return ""
        text = text.partition(QUESTION)[2]
        ends_in_turn = bool(messages) and not prompt and messages[-1]["role"] == "assistant"
        return text.removesuffix(self._unasked_prompt) if ends_in_turn else text

    @cached_property
    def _unasked_prompt(self) -> str:
        """What opens the next turn, if the template writes that whether or not it is asked to."""
        asked = self.after_question(prompt=True)
        end = self.marker.search(asked)
        return asked[end.end() :] if end and asked == self.after_question() and self.markers(asked)[1:] else ""

    def markers(self, text: str) -> list[str]:
        return self.marker.findall(text)

    def from_last_marker(self, text: str) -> str:
        """The text from its last marker on, or nothing if it has none."""
        return text[found[-1].start() :] if (found := [*self.marker.finditer(text)]) else ""

    def common_start(self, *texts: str) -> str:
        """What all the texts begin with, in whole markers and words."""
        columns = zip(*(re.findall(rf"{self.marker.pattern}|\w+|\W", text) for text in texts), strict=False)
        return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))

    @cached_property
    def end_of_calls(self) -> str:
        """What ends a turn that has calls, once those are closed. A marker between two calls is part of a call."""
        last = self.from_last_marker(self.after_question(calling({KEY: VALUE})).partition(VALUE)[2])
        between = self.after_question(calling({KEY: VALUE}, {KEY: VALUE})).split(VALUE)[1:-1]
        return "" if between and last.strip() in between[0] else last
