"""Try a format that was found: what the template renders must read back as it was given."""

from dataclasses import replace

from fdecode.chat.find_calls import AWKWARD
from fdecode.chat.formats import Format
from fdecode.chat.messages import Json, Message, function_of
from fdecode.chat.probes import ANSWER, KEY, NAME, THOUGHT, Probes, calling, saying
from fdecode.chat.replies import Reader
from fdecode.core.public import DecodeError

_ARGUMENTS: Json = {f"{KEY}1": AWKWARD, f"{KEY}2": -1.5, f"{KEY}3": [True, None, "a, b", {KEY: {}}], f"{KEY}4": False}


class UnknownFormat(DecodeError):
    """Replies cannot be read without a `response_template`."""


def tried(probes: Probes, format_: Format | None) -> tuple[Format | None, str | None]:
    """As much of the format as is right, and what it lacks that this chat needs."""
    if format_ is None:
        return None, "an answer"
    reader = Reader(probes, format_, None)
    reader.parameters = {NAME: {}}

    def read(message: Message) -> Message:
        text = probes.after_question(message)
        start = next(reader.spec.start_anchor_re.finditer(text), None)
        return reader.message(text[start.end() if start else 0 :].lstrip(), is_whole=True)

    answers = [read(saying(ANSWER, thought)) for thought in (None, THOUGHT)]
    if any(each["content"].strip() != ANSWER or each.get("reasoning_content", THOUGHT) != THOUGHT for each in answers):
        return None, "an answer"
    for arguments in (_ARGUMENTS, {}) if format_.calls else ():
        message = read(calling(arguments))
        found = [function_of(each) for each in message.get("tool_calls", ())]
        if message["content"].strip() or found != [{"name": NAME, "arguments": arguments}]:
            format_ = replace(format_, calls=None)
    return format_, "a tool call" if probes.template.tools and format_.calls is None else None
