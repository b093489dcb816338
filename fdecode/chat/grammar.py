"""A processor for a whole turn: reasoning is free, the answer meets a schema, and each call meets its tool's."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, cast

from jaxtyping import Bool
from torch import Tensor

from fdecode.chat.call_grammar import calls_rule, preambles
from fdecode.chat.formats import Format, Thought, first_marker
from fdecode.chat.lark import ANYTHING, Lark, as_regex, one_of
from fdecode.chat.messages import Json, function_of
from fdecode.chat.probes import Probes
from fdecode.chat.replies import Reader
from fdecode.core.base.pytrees import evolve
from fdecode.core.public import DecodeError, Finish, State, rowwise
from fdecode.extend import completion_from, require_values, to_device
from fdecode.processors.compose import longest_forced
from fdecode.processors.grammars.builders import LENIENCY, asks_for_leniency, json_schema, regex, schema_text
from fdecode.processors.grammars.grammar import Grammar
from fdecode.processors.grammars.schemas import Digits, Scan, SchemaCheck
from fdecode.processors.rule import Logits
from fdecode.text.tokenizer import tokens_in_mid_text
from fdecode.text.vocabulary import Matcher, Vocabulary, llguidance, vocabulary_of

Stage = Literal["start", "thinking", "answering"]  # in which the template leaves a turn to the model
_REMEMBERED = 256
_GAP = r"/[ \n]{1,3}/?"
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True)
class Demands:
    schema: Json | None
    regex: str | None
    tools: dict[str, Json]  # that may be called, each with the schema of its arguments
    must_call: bool
    is_parallel: bool
    may_think: bool  # where the template has not opened a thought
    lenient: bool
    max_digits: int | None


def callable_tools(parameters: dict[str, Json], choice: object) -> dict[str, Json]:
    """By OpenAI's `tool_choice`. Unless its schema says otherwise, a tool takes no arguments that it does not name."""
    match choice:
        case "auto" | "required" | "none":
            names = [] if choice == "none" else list(parameters)
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            names = [name]
        case _:
            raise DecodeError(
                '`tool_choice` must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}; '
                f"got {choice!r:.60}."
            )
    if choice not in ("auto", "none") and not (names and names[0] in parameters):
        raise DecodeError(f"`tool_choice` is {choice!r:.80}, but the tools are {list(parameters)!r:.200}.")
    own = {name: json.loads(schema_text(parameters[name])) for name in names}
    closed = {"additionalProperties": False}
    return {
        name: {"type": "object"} | (closed if "properties" in each else {}) | _with_nulls(each | {"nullable": False})
        for name, each in own.items()
    }


def _with_nulls(schema: Json) -> Json:
    """transformers marks what may be None as `nullable`, which is no keyword of JSON Schema."""

    def within(each: object) -> object:
        return [*map(within, each)] if isinstance(each, list) else _with_nulls(each) if isinstance(each, dict) else each

    own = schema | {key: within(schema[key]) for key in _SUBSCHEMAS if key in schema}
    for key in _NAMED_SUBSCHEMAS:
        if isinstance(named := own.get(key), dict):
            own[key] = {name: within(each) for name, each in named.items()}
    return {"anyOf": [own, {"type": "null"}]} if own.pop("nullable", False) is True else own


@rowwise
class TurnGrammar:
    def __init__(self, probes: Probes, format_: Format, demands: Demands) -> None:
        self.probes, self.format, self.demands = probes, format_, demands
        self.tokenizer, self.reader = probes.template.tokenizer, Reader(probes, format_, None)
        self.grammars: dict[Stage, Grammar] = {}
        self.starts: dict[str, tuple[Stage, list[int]]] = {}
        usual = self._start_after(probes.after_question(prompt=True))
        self.has_parts = not self._is_all_answer(usual)
        try:
            self._grammar(usual)
        except DecodeError as error:
            advice = LENIENCY if self.has_parts and self._leniency_helps(usual) else ""
            raise DecodeError(f"{error}{advice}") from None

    def __call__(self, logits: Logits, state: State) -> Logits:
        for grammar, given, own in self._by_stage(state):
            logits = grammar.after_given(given, logits, own)
        return logits

    def forces(self, state: State) -> list[list[int]]:
        return longest_forced([grammar.forces(own, given) for grammar, given, own in self._by_stage(state)])

    def _by_stage(self, state: State) -> Iterator[tuple[Grammar, list[list[int]], State]]:
        """Each grammar that some rows need, what their prompts have begun, and the state with all others ended."""
        require_values(state.new_ids, "A grammar")
        turns = list(self.reader.turns.of(state))
        starts = [self._start(turn.given) for turn in turns]
        state = completion_from(state, [turn.start for turn in turns])
        for stage in set[Stage](stage for stage, _ in starts):
            own = to_device([each == stage for each, _ in starts], state.device)
            others_ended = evolve(state, finish_reason=state.finish_reason.where(own, int(Finish.STOP)))
            yield self._grammar(stage), [tokens for _, tokens in starts], others_ended

    def _start_after(self, prompt: str) -> Stage:
        anchors = list(self.reader.spec.start_anchor_re.finditer(prompt))
        return self._start(prompt[anchors[-1].end() :].lstrip() if anchors else "")[0]

    def _start(self, given: str) -> tuple[Stage, list[int]]:
        """Where the prompt leaves a turn, and the tokens of any answer that it has begun."""
        if (start := self.starts.get(given)) is None:
            stage = "start" if not given else "thinking" if self.reader.is_thinking(given) else "answering"
            begun = self.reader.message(given + "x", is_whole=True)["content"][:-1] if stage == "answering" else ""
            start = stage, tokens_in_mid_text(self.tokenizer, begun) if begun else []
            self.starts = (self.starts if len(self.starts) < _REMEMBERED else {}) | {given: start}
        return start

    def _grammar(self, stage: Stage) -> Grammar:
        if stage not in self.grammars:
            self.grammars[stage] = self._built(stage, lenient=self.demands.lenient)
        return self.grammars[stage]

    def _leniency_helps(self, stage: Stage) -> bool:
        try:
            return bool(self._built(stage, lenient=True))
        except DecodeError:
            return False

    def _is_all_answer(self, stage: Stage) -> bool:
        thinks = stage == "thinking" or (stage == "start" and self.demands.may_think and self.format.thought)
        return not (thinks or self.probes.template.tools or self.format.has_headers)

    def _built(self, stage: Stage, *, lenient: bool) -> Grammar:
        demands, names, thought = self.demands, self.probes.template.controls.names, self.format.thought
        if self._is_all_answer(stage):
            if demands.schema is None:
                return cast(Grammar, regex(demands.regex or "", self.tokenizer))
            return cast(
                Grammar, json_schema(demands.schema, self.tokenizer, lenient=lenient, max_digits=demands.max_digits)
            )
        vocabulary = vocabulary_of(self.tokenizer)
        lark = Lark(vocabulary, names, self.reader.turns.silent, lenient=lenient)
        source = llguidance().LLMatcher.grammar_from_lark(lark.source(self._turn(lark, stage)))
        given = {"start": "", "thinking": thought.open if thought else "", "answering": self.format.answer_open}[stage]
        rules = _TurnRules(vocabulary, self.reader, demands, given)
        name = "tools" if demands.tools else "json_schema" if demands.regex is None else "regex"
        return Grammar(name, source, self.tokenizer, rules, markers=[*names.keys() & vocabulary.aliases.keys()])

    def _turn(self, lark: Lark, stage: Stage) -> str:
        thought, has_headers = self.format.thought, self.format.has_headers
        opening = self.format.answer_open if has_headers and stage != "answering" else ""
        rest = lark.rule(self._after_thought(lark, lark.text(opening)))
        if stage == "answering" or thought is None or (stage == "start" and not self.demands.may_think):
            return rest
        thinking = f"{self._to_next_part(lark, thought)} {rest}"
        if stage == "thinking":
            return thinking
        lead = "" if has_headers else lark.text(self.format.thought_lead)
        return one_of([f"{lead} {lark.text(thought.open.rstrip())} {thinking}", rest])

    def _to_next_part(self, lark: Lark, thought: Thought) -> str:
        joint = lark.text(thought.close.partition(thought.end)[2]) if self.format.has_headers else _GAP
        return f"{lark.until(thought.end)} {joint}"

    def _after_thought(self, lark: Lark, opening: str) -> str:
        demands, format_, calls = self.demands, self.format, self.format.calls
        close = lark.text(format_.answer_close) if format_.answer_close.strip() else ""
        marker = "" if calls is None or format_.has_headers else first_marker(calls)
        is_free = demands.schema is None and demands.regex is None
        forms = [] if demands.must_call else [f"{opening} {self._answer(lark, marker)} {close}"]
        if calls is None or not demands.tools:
            return one_of(forms)
        rule = calls_rule(lark, self.probes, calls, demands.tools, written=marker, is_parallel=demands.is_parallel)
        if format_.has_headers and format_.thought is not None and is_free and not demands.must_call:
            opening = one_of([opening, *map(lark.text, preambles(self.probes, calls))])
            forms.append(f"({opening} {self._to_next_part(lark, format_.thought)})? {rule}")
        elif not marker:
            forms.append(rule if format_.has_headers else f"{lark.stray()}? {rule}")
        elif is_free and not demands.must_call:
            forms.append(f"{lark.until(marker)} {rule}")
        else:
            lead = calls.open.partition(marker)[0]
            forms.append(f"{one_of([lark.text(lead), ''])} {lark.text(marker)} {rule}")
        return one_of(forms)

    def _answer(self, lark: Lark, marker: str) -> str:
        if self.demands.schema is not None:
            return lark.json(self.demands.schema)
        if self.demands.regex is not None:
            return lark.rule(as_regex(self.demands.regex))
        calls = self.format.calls
        if calls is None or marker or self.format.has_headers or not self.probes.template.tools:
            return f"{lark.free(marker)}?"
        start = re.escape((calls.open + calls.body).lstrip()[0])  # no marker tells a call from an answer
        return f"{lark.free(within=f'{ANYTHING} & ~' + as_regex(rf'(?s:[[:space:]]*{start}.*)'))}?"


class _TurnRules:
    """`given` is the text that stands for what the template has written of the turn."""

    def __init__(self, vocabulary: Vocabulary, reader: Reader, demands: Demands, given: str) -> None:
        self.reader, self.given, self.letter = reader, given, vocabulary(b"x")[-1]
        self.must_call = demands.must_call
        self.digits = Digits(vocabulary, None if demands.regex is not None else demands.max_digits)
        schemas = {**demands.tools, **({} if demands.schema is None else {None: demands.schema})}
        self.checks = {
            name: SchemaCheck(json.dumps(schema), lenient=demands.lenient or asks_for_leniency(schema))
            for name, schema in schemas.items()
        }

    def after(self, scan: Scan, text: bytes) -> Scan:
        digits = len(text) - len(text.rstrip(b"0123456789"))
        return Scan(digits=digits + scan.digits * (digits == len(text)))

    def narrowed(self, allowed: Bool[Tensor, "tokens"], scan: Scan, matcher: Matcher) -> Bool[Tensor, "tokens"]:
        """Where a letter may follow, digits are text and no number."""
        return allowed if allowed[self.letter] else self.digits.narrowed(allowed, scan, matcher)

    def fault(self, tokens: Sequence[int], matcher: Matcher) -> str | None:
        if not self.checks or matcher.validate_tokens([self.letter]):  # free text needs no check
            return None
        message = self.reader.message(self.given + self.reader.turns.spell(tokens, ()), is_whole=True)
        if self.must_call and message["content"].strip():
            return "a call cannot be read back"
        calls = map(function_of, message.get("tool_calls", ()))
        texts = [(each["name"], json.dumps(each["arguments"])) for each in calls] or [(None, message["content"])]
        for name, text in texts:
            if name in self.checks and (fault := self.checks[name].fault(text.encode())):
                return fault
        return None
