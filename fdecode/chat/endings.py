"""Find what a template puts between the end of a model's turn and the start of its next.

That comes from a probe in place of the model's turn. Its own text is never rendered, which many templates would change.
"""

import re
from collections.abc import Sequence

from fdecode.chat.controls import any_of
from fdecode.chat.drops import check_all_are_shown
from fdecode.chat.messages import Json, Message, function_of, parameters_of
from fdecode.chat.probes import ANSWER, KEY, QUESTION, VALUE, Probes, saying
from fdecode.core.public import DecodeError


def what_follows(probes: Probes, calls: Sequence[Json], messages: Sequence[Message]) -> tuple[str, list[Message]]:
    """All after a turn's calls, or if it has none after its answer, and the messages in the order that it has them."""
    template = probes.template
    stand_ins = [call | {"function": function_of(call) | {"arguments": {KEY: VALUE}}} for call in calls]
    turn = {"role": "assistant", "content": ""} | ({"tool_calls": stand_ins} if calls else {"content": ANSWER})
    conversation = template.matched([{"role": "user", "content": QUESTION}, turn, *messages])
    check_all_are_shown(template, conversation, prompt=True)
    text = template.render(conversation, prompt=True)
    if not calls:
        return text.partition(ANSWER)[2], conversation[2:]
    closing = template.render(conversation[:2], prompt=False).rpartition(VALUE)[2].removesuffix(probes.end_of_calls)
    if not (rest := text.split(VALUE, len(calls))[-1]).startswith(closing):
        raise DecodeError("This model's chat template rewrites a call once its result follows. Use `chat.next_turn`.")
    return rest.removeprefix(closing), conversation[2:]


def attempted_call(probes: Probes, content: str, result: Message) -> Json:
    """What stands for a call that did not parse. It is of the tool that the result or the turn's text names."""
    named = any_of(parameters_of(probes.template.tools)).search(content)
    return {"type": "function", "function": {"name": result.get("name") or (named[0] if named else "unknown")}}


def still_missing(probes: Probes, follows: str, written: str, eos: str | None) -> tuple[str, str]:
    """The part of `follows` that a turn does not have yet, and the marker that precedes it.

    `written` is the turn's text, and `eos` the name of the token that ended it.
    """
    last = probes.from_last_marker(written[-200:] + (eos or ""))
    marker, at, leading = re.compile(rf"\s*({probes.marker.pattern})"), 0, []
    while found := marker.match(follows, at):
        leading.append(found[1])
        if found[1] == last.rstrip():
            return follows[found.end() :].removeprefix(last.removeprefix(found[1])), last
        at = found.end()
    if leading and eos is not None and _stands_for(probes, eos, leading[0]):
        return follows.partition(leading[0])[2], eos
    return follows, ""


def _stands_for(probes: Probes, eos: str, marker: str) -> bool:
    """Whether the template ends some turns with this eos, and the marker does no more than end a message."""
    is_known = eos in probes.template.source or eos in probes.after_question(saying(ANSWER))
    return is_known and eos not in probes.end_of_calls and marker in probes.after_question()
