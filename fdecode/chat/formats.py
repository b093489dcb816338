"""Find how a chat template writes an assistant's turn, and say that as one of transformers' response templates."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from fdecode.chat.calls import ANY_NAME, ARGUMENTS, Calls, loosely
from fdecode.chat.find_calls import find_calls
from fdecode.chat.messages import Json
from fdecode.chat.probes import ANSWER, KEY, NAME, QUESTION, RESULT, THOUGHT, VALUE, Probes, calling, saying

_USUAL_THOUGHT = "<think>", "</think>"
_LONGEST_HEADER = 80


class Thought(NamedTuple):
    open: str
    close: str  # all from the reasoning to the next part of the turn
    end: str  # the marker in `close` that ends the reasoning


@dataclass(frozen=True)
class Format:
    """A turn is perhaps a thought, then an answer, or calls, or both. Each text is the template's own."""

    anchors: tuple[str, ...]  # one of these precedes the turn
    thought: Thought | None
    thought_lead: str  # white space before a thought
    answer_open: str  # if it is more than white space, each part of the turn has a header
    answer_close: str  # before the marker that ends the turn
    calls: Calls | None
    ends: tuple[str, ...]  # the markers that end the answer or the turn

    @property
    def has_headers(self) -> bool:
        return bool(self.answer_open.strip())


def find_format(probes: Probes) -> Format | None:
    asked, (lead, found, ending) = probes.after_question(prompt=True), _around(probes, saying(ANSWER), ANSWER)
    if not found:
        return None
    called = probes.after_question(calling({KEY: VALUE}))
    start = probes.common_start(asked, lead, *([called] if VALUE in called else []))
    thought = _rendered_thought(probes) or _stripped_thought(probes)
    answer_open = lead.removeprefix(start)
    if thought is not None and thought.end in answer_open:  # an empty thought
        answer_open = answer_open.rpartition(thought.end)[2]
    if thought is not None and answer_open.strip():
        thought = _with_header(probes, thought, start, answer_open)
    elif thought is not None:
        answer_open = answer_open if thought.end not in lead else ""
    calls = find_calls(probes, start)
    if calls is not None and thought is not None and thought.end in calls.open:
        closing = thought.close.strip() if answer_open.strip() else thought.end
        calls = replace(calls, open=calls.open.rpartition(closing)[2])
    ends = (*probes.markers(ending), *probes.markers(probes.end_of_calls))
    if thought is not None and answer_open.strip():
        ends += (thought.end,)
    answer_close = ending.removesuffix(probes.from_last_marker(ending))
    lead = "" if thought is None else _around(probes, saying(ANSWER, THOUGHT), thought.open)[0].removeprefix(start)
    lead = lead if lead.isspace() else ""
    format_ = Format(_anchors(probes, start, thought), thought, lead, answer_open, answer_close, calls, ends)
    return _with_loose_header(probes, format_)


def own_markers(probes: Probes, format_: Format | None) -> frozenset[str]:
    """The paired control tokens that may stand inside a turn. Others that the template writes frame its messages."""
    inside, template = "" if format_ is None else repr((format_.thought, format_.calls)), probes.template
    return frozenset(each for each in template.controls.paired if each in inside or each not in template.source)


def _around(probes: Probes, message: Json, word: str) -> tuple[str, str, str]:
    return probes.after_question(message).partition(word)


def _rendered_thought(probes: Probes) -> Thought | None:
    """Some templates show reasoning only before a call."""
    for message in (saying(ANSWER, THOUGHT), calling({KEY: VALUE}, thought=THOUGHT)):
        before, found, after = _around(probes, message, THOUGHT)
        if found and (end := probes.marker.search(after := after.partition(ANSWER)[0])):
            close = after if "tool_calls" not in message else after[: end.end()]
            return Thought(probes.from_last_marker(before), close, end[0])
    return None


def _stripped_thought(probes: Probes) -> Thought | None:
    """The markers around text that the template cuts out of earlier answers. Failing that, the usual ones, if known."""
    source = probes.template.source
    for name in sorted(set(re.findall(r"<\|(\w+)>", source))):
        first, last = f"<|{name}>", f"<{name}|>"
        later = probes.after_question(saying(first + THOUGHT + last + ANSWER), {"role": "user", "content": QUESTION})
        if last in source and ANSWER in later and THOUGHT not in later:
            label = re.search(rf"{re.escape(first)}(\w+)(\\n|\n)", source)
            return Thought(first + (f"{label[1]}\n" if label else ""), last, last)
    first, last = _USUAL_THOUGHT
    is_known = first in source or last in source or last in probes.template.tokenizer.get_added_vocab()
    return Thought(first, last, last) if is_known else None


def _with_header(probes: Probes, thought: Thought, start: str, answer_open: str) -> Thought:
    before, found, _ = _around(probes, saying(ANSWER, THOUGHT), THOUGHT)
    return (
        Thought(before.removeprefix(start), thought.close.removesuffix(answer_open), thought.end) if found else thought
    )


def _anchors(probes: Probes, start: str, thought: Thought | None) -> tuple[str, ...]:
    """What opens the turn after a user's message, and after a tool's if that differs."""

    def before_thought(text: str) -> str:
        for marker in () if thought is None or thought.end in unasked else (thought.open.strip(), thought.end):
            text = text.partition(marker)[0]
        return text.rstrip()

    unasked = probes.after_question()
    usual = before_thought(start)
    usual = usual.removeprefix(probes.common_start(usual, unasked)).strip() or usual.strip()
    result = probes.after_question(calling({KEY: VALUE}), {"role": "tool", "content": RESULT}, prompt=True)
    other = before_thought(result.partition(RESULT)[2])
    return tuple(filter(None, (usual, "" if usual and other.endswith(usual) else probes.from_last_marker(other))))


def _header_end(probes: Probes, format_: Format) -> str | None:
    """The marker that ends every header, if they have one in common. A model varies what precedes it."""
    last = probes.from_last_marker(format_.answer_open)
    return last if last and format_.thought is not None and format_.thought.open.endswith(last) else None


def _any_header(probes: Probes, format_: Format) -> str:
    """A pattern for the words and markers that a header may have before its end."""
    markers = "".join(f"|{re.escape(each)}" for each in probes.markers(format_.answer_open)[:-1])
    return rf"(?:[^\n<]{markers}){{0,{_LONGEST_HEADER}}}?"


def _with_loose_header(probes: Probes, format_: Format) -> Format:
    """If a call's header names its tool, that name may stand anywhere in it."""
    calls, end = format_.calls, _header_end(probes, format_)
    if calls is None or end is None or not calls.body.endswith(end + ARGUMENTS):
        return format_
    words = _any_header(probes, format_)
    header = rf"{words}{loosely(calls.open)}(?P<name>{ANY_NAME}){words}{re.escape(end)}"
    return replace(format_, calls=replace(calls, header=header))


def response_template(probes: Probes, format_: Format) -> Json:
    """It leaves calls as text, since transformers' parsers of arguments read only some of what templates write."""
    thought, calls, ends = format_.thought, format_.calls, [*format_.ends]
    fields: Json = {}
    if format_.has_headers:
        end = _header_end(probes, format_)
        header = loosely(format_.answer_open) if end is None else _any_header(probes, format_) + re.escape(end)
        # Its name sorts last, so that a header which is also a thought's or a call's counts as that.
        fields["written"] = {"open_pattern": header} | _closed_by(ends)
        restart = "" if thought is None else thought.close.partition(thought.end)[2].strip()
        ends += [restart] if restart else []
    if thought is not None:
        marker = probes.markers(thought.open)[:1]
        is_anywhere = format_.has_headers or not set(marker).isdisjoint(probes.template.controls.names.values())
        space = r"\s{0,4}" if format_.has_headers else "" if is_anywhere else r"\A\s*+"
        opening = space + loosely(thought.open)
        # Some templates close an empty thought that they never opened.
        fields["reasoning_content"] = {"open_pattern": rf"{opening}|\A\s*+(?={re.escape(thought.end)})"}
        fields["reasoning_content"] |= _closed_by([thought.end, *format_.ends])
    if calls is not None and (opening := _opening_of_calls(probes, format_, calls)):
        last = probes.markers(calls.closing)[-1:]
        fields["tool_calls"] = {"open_pattern": opening} | _closed_by([*last, *format_.ends])
    fields["content"] = _closed_by(ends)
    return {"start_anchor_pattern": "|".join(map(loosely, format_.anchors)) or "(?!)", "fields": fields}


def _closed_by(markers: list[str]) -> Json:
    return {"close": markers} if markers else {}


def _opening_of_calls(probes: Probes, format_: Format, calls: Calls) -> str | None:
    """Calls that no marker opens count only at the start of the turn, and only if there are tools."""
    if calls.header is not None:  # one that names a recipient which is no tool of ours is not an answer either
        words, recipient = _any_header(probes, format_), "".join(calls.open.partition("=")[:2])
        return words + loosely(recipient) + words + re.escape(_header_end(probes, format_) or "")
    if format_.has_headers:
        return r"\s{0,4}" + loosely(calls.open)
    if marker := first_marker(calls):
        return re.escape(marker)
    body = re.escape("{") if calls.paths else ANY_NAME
    return rf"\A\s*+{loosely(calls.open)}\s*+(?={body})" if probes.template.tools else None


def first_marker(calls: Calls) -> str:
    """The start of what opens calls, as far as it is like no ordinary text. It is empty if nothing like that does."""
    found = re.match(r"\s*(<[^<>\n]*>?|\[[A-Z_]+\]|```\w+)", calls.open.partition(NAME)[0])
    return found[1].rstrip() if found else ""
