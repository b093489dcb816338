"""Refuse what a chat template would leave out. Each thing is rendered as a number, which must reach the output."""

import re
from collections.abc import Sequence

from fdecode.chat.messages import RESULT, Message, function_of, has_media, renamed
from fdecode.chat.template import PROBE, Template
from fdecode.core.public import DecodeError


def check_tools_are_shown(template: Template) -> None:
    tools = [renamed(tool, f"t{PROBE}_{number}_") for number, tool in enumerate(template.tools)]
    text = template.render([{"role": "user", "content": "a"}], prompt=True, tools=tools) if tools else ""
    for number, tool in enumerate(template.tools):
        if f"{PROBE}_{number}_" not in text:
            raise DecodeError(
                f"This model's chat template would drop the tool {function_of(tool)['name']!r:.60}. Use a template "
                "that takes `tools`, or describe the tool in a system message."
            )


def check_all_are_shown(template: Template, messages: Sequence[Message], *, prompt: bool) -> None:
    """Reasoning need not be shown, nor the text beside a call."""
    probes, wanted = [], {}
    for number, message in enumerate(messages):
        role, calls, mark = f"a message with the role {message['role']!r:.40}", [], f"{PROBE}_{number}_"
        for at, call in enumerate(message.get("tool_calls", ())):
            calls.append(renamed(call, f"c{mark}{at}_", arguments={"key": f"a{mark}{at}_"}))
            wanted[f"a{mark}{at}_"] = f"{'a further' if at else 'the'} tool call in {role}"
        if message["content"] and not calls:
            wanted[f"m{mark}"] = role
        media = [part for part in message["content"] if part["type"] != "text"] if has_media(message) else []
        content = [*media, {"type": "text", "text": f"m{mark}"}] if media else message["content"] and f"m{mark}"
        own = {name: value for name, value in message.items() if name != RESULT}
        probes.append(own | {"content": content} | ({"tool_calls": calls} if calls else {}))
    text = template.render(probes, prompt=prompt)
    shown = set(re.findall(rf"m{PROBE}_\d+_|a{PROBE}_\d+_\d+_", text))
    dropped = [name for mark, name in wanted.items() if mark not in shown]
    for role in {message["role"] for message in probes if has_media(message)}:
        bare = [
            each | {"content": each["content"][-1:]} if each["role"] == role and has_media(each) else each
            for each in probes
        ]
        if template.render(bare, prompt=prompt) == text:
            dropped.append(f"the media in a message with the role {role!r:.40}")
    if dropped:
        raise DecodeError(f"This model's chat template would drop {dropped[0]}.")
