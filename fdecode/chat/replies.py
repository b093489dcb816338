"""Read an assistant's turn as a message."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fdecode.chat.calls import as_call
from fdecode.chat.controls import any_of, map_texts
from fdecode.chat.formats import Format, first_marker, own_markers, response_template
from fdecode.chat.last_turn import BREAK, LastTurns, Turn
from fdecode.chat.messages import REASONING, Json, Message, function_of, parameters_of
from fdecode.chat.probes import Probes
from fdecode.core.public import Finish, State
from fdecode.processors.stops import strings_of
from fdecode.text.completion import before_stop
from fdecode.text.regions import Region


class Reader:
    """It follows a `given` response template if there is one, and else the format that was found."""

    def __init__(self, probes: Probes, format_: Format | None, given: Mapping[str, object] | None) -> None:
        from fdecode.hf.chat import loaded_template

        template = probes.template
        self.format = format_ if given is None else None
        spec = response_template(probes, self.format) if self.format else given or {}
        self.spec, self.tools, self.parameters = loaded_template(spec), template.tools, parameters_of(template.tools)
        named = json.dumps(spec, ensure_ascii=False).replace("\\s*+", "").replace("\\", "") + repr(self.format)
        special, self.own_markers = template.controls.special, own_markers(probes, format_)
        kept = {name for name in special if name in named} | self.own_markers
        self.turns, self.unsaid = (
            LastTurns(template, self.spec.start_anchor_re, kept),
            any_of(special - self.own_markers),
        )

    def texts(self, state: State) -> Iterator[tuple[str, bool]]:
        """Each row's last turn, up to its eos or stop string, and whether it has ended."""
        stops = strings_of(state.stop)
        for turn, reason in zip(self.turns.of(state), state.finish_reason.tolist(), strict=True):
            yield turn.given + self._written(turn, Finish(reason), stops), bool(reason)

    def _written(self, turn: Turn, reason: Finish, stops: tuple[str, ...]) -> str:
        tokens = turn.tokens[:-1] if reason == Finish.EOS and self.format else turn.tokens
        text = self.turns.spell(tokens, turn.earlier, last=bool(reason))
        if not stops or reason not in (Finish.NONE, Finish.STOP):
            return text
        calls = self.format and self.format.calls
        closing = "" if calls is None else calls.closing.strip()
        own = [stop for stop in stops if not closing.endswith(stop.strip() or " ")]  # a call needs its end
        earlier = self.turns.spell(tokens[:-1], turn.earlier, last=False) if reason else None
        return before_stop(text, earlier, own)

    def regions(self, text: str, *, is_whole: bool) -> list[Region]:
        from fdecode.hf.chat import regions_of

        return regions_of(text, self.spec, self.tools, is_whole=is_whole)

    def is_thinking(self, text: str) -> bool:
        """Whether a turn that begins so is in its reasoning."""
        last = self.regions(text + " .", is_whole=False)[-1:]
        return any(region.field in REASONING and not region.is_closed for region in last)

    def message(self, text: str, *, is_whole: bool) -> Message:
        """Until the turn `is_whole`, each field only grows as its text does."""
        thoughts, calls, others = [], [], {}
        answers = [[""]]  # the pieces of each text between the other parts
        for region in self.regions(text, is_whole=is_whole):
            if region.field == "written":  # all of it is the model's, from its header on
                answers.append([BREAK, self.unsaid.sub("", region.text)])
            elif region.field == "content":
                answers[-1].append(self.unsaid.sub("", region.text))
            elif region.field in REASONING:
                thoughts.append(self.unsaid.sub("", region.text).strip())
                answers.append([])
            elif region.field != "tool_calls":
                others |= {} if region.value is None else {region.field: region.value}
            elif (found := self._calls(region)) is not None:
                calls += found
                answers.append([])
            elif region.is_closed:
                answers[-1].append(self._unended(region.whole))
        content = self._content(list(map("".join, answers)), is_whole=is_whole)
        parts = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
        message = {"role": "assistant", **others, "content": content} | {
            name: own for name, own in parts.items() if own
        }
        return map_texts(lambda own: own.replace(BREAK, ""), message)

    def _unended(self, text: str) -> str:
        ends = self.format.ends if self.format else ()
        return next((text.removesuffix(end) for end in ends if text.endswith(end)), text)

    def _content(self, answers: list[str], *, is_whole: bool) -> str:
        """White space goes where it borders on another part of the turn, or is the template's own. An indent stays."""
        first, *others = answers
        if self.format and not self.format.has_headers:
            first = first.removeprefix(self.format.answer_open)
        if is_whole and not others:
            return first.removesuffix(self.format.answer_close) if self.format else first.rstrip()
        texts = [first, *(re.sub(r"\A(\s*\n|\s+)", "", each) for each in others)]
        return "\n".join(own for each in texts if (own := each.replace(BREAK, "").rstrip()))

    def _calls(self, region: Region) -> list[Json] | None:
        if self.format is None or self.format.calls is None:
            return _checked(region.value)
        if not region.is_closed:
            return None
        calls = self.format.calls
        found = calls.read(region.whole, self.parameters) or calls.read(self._unended(region.whole), self.parameters)
        is_marked = self.format.has_headers or first_marker(calls)
        return found if is_marked or all(function_of(each)["name"] in self.parameters for each in found or ()) else None


def _checked(value: object) -> list[Json] | None:
    """The calls in what a given response template has parsed."""
    try:
        calls: list[Any] = value if isinstance(value, list) else [value]
        return [as_call(function_of(each)["name"], function_of(each)["arguments"], each.get("id")) for each in calls]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
