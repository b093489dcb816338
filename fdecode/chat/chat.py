"""`fd.Chat`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fdecode.chat.drops import check_all_are_shown, check_tools_are_shown
from fdecode.chat.encoding import encode, encode_after
from fdecode.chat.endings import attempted_call, still_missing, what_follows
from fdecode.chat.formats import Format, find_format
from fdecode.chat.grammar import Demands, TurnGrammar, callable_tools
from fdecode.chat.messages import Json, Message, Tool, as_conversations, as_messages, as_schemas
from fdecode.chat.probes import Probes
from fdecode.chat.replies import Reader
from fdecode.chat.template import Template
from fdecode.chat.trial import UnknownFormat, tried
from fdecode.core.base.convert import as_counts
from fdecode.core.public import (
    DecodeError,
    Finish,
    State,
    completions,
    insert,
    last_tokens,
    next_turn,
    select_rows,
    with_budget,
)
from fdecode.extend import TensorLike, check_state, require_values
from fdecode.processors.compose import Processor, chain
from fdecode.processors.grammars import builders


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Chat:
    """A model's chat template, with its tools and options. It holds no conversation: a `State` does.

    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> model, chat = fd.wrap(AutoModelForCausalLM.from_pretrained(name)), fd.Chat(AutoTokenizer.from_pretrained(name))
    >>> inputs = chat.inputs([{"role": "user", "content": "What is the capital of France?"}])
    >>> chat.replies(fd.run(partial(fd.greedy_step, model), fd.init(model, **inputs, max_new_tokens=7)))
    [{'role': 'assistant', 'content': 'The capital of France is Paris.'}]

    Args:
        tokenizer: The model's tokenizer, or for images and other media, its processor.
        tools: JSON schemas as OpenAI has them, or functions with type hints and docstrings.
        response_template: How replies are read, in transformers' format. By default it is the tokenizer's, or else
            it is found from the chat template.
        **template_options: Variables of the chat template, such as `enable_thinking`.
    """

    _probes: Probes
    _format: Format | None
    _reader: Reader

    def __init__(
        self,
        tokenizer: object,
        *,
        tools: Sequence[Tool] | None = None,
        response_template: Mapping[str, object] | None = None,
        **template_options: object,
    ) -> None:
        probes = Probes(Template(tokenizer, as_schemas(tools), template_options))
        check_tools_are_shown(probes.template)
        given = response_template or getattr(probes.template.tokenizer, "response_template", None)
        format_, fault = tried(probes, find_format(probes))
        if fault is not None and given is None:
            raise UnknownFormat(
                f"The way that this model writes {fault} cannot be found from its chat template. Describe it in "
                "transformers' format, as `response_template=`."
            )
        vars(self).update(_probes=probes, _format=format_, _reader=Reader(probes, format_, given))

    def __repr__(self) -> str:
        template = self._probes.template
        return (
            f"Chat({type(template.owner).__name__}, tools={list(self._reader.parameters)}, options={template.options})"
        )

    def inputs(self, conversations: Sequence[Message] | Sequence[Sequence[Message]]) -> dict[str, Any]:
        """The keyword arguments for `fd.init`, media included, for one conversation or a list of them.

        A conversation that ends in an assistant's message without calls goes on in that message.
        """
        template, texts = self._probes.template, []
        rows = list(map(template.matched, as_conversations(conversations)))
        for messages in rows:
            goes_on = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
            check_all_are_shown(template, messages, prompt=not goes_on)
            texts.append(
                template.render(messages, prompt=not goes_on, goes_on=goes_on, own_markers=self._reader.own_markers)
            )
        return encode(template, texts, rows)

    def replies(self, state: State) -> list[Message]:
        """Each row's last assistant turn: its `content`, and its `reasoning_content` and `tool_calls` if it has them.

        A call that does not parse stays in `content`. A row that is still live gives what is settled, so its fields
        only grow from step to step. Raises if a row has failed.
        """
        _check_readable(state)
        return [self._reader.message(text, is_whole=has_ended) for text, has_ended in self._reader.texts(state)]

    def insert(
        self, state: State, messages: Sequence[Sequence[Message]], *, max_new_tokens: TensorLike | None = None
    ) -> State:
        """Close each row's turn, insert that row's list of messages, and open the next turn.

        What the model chose is not tokenized again, and `generated_mask` is False on exactly what is added. A row with
        an empty list is unchanged. The others may choose `max_new_tokens` more tokens, or what they had left.
        """
        check_state(state)
        if not isinstance(messages, list | tuple) or len(messages) != state.batch_size:
            raise DecodeError(f"`messages` must have a list of messages for each of the {state.batch_size} rows.")
        given = {row: own for row, each in enumerate(messages) if (own := as_messages(each))}
        if any(message["role"] == "assistant" for own in given.values() for message in own):
            raise DecodeError("`chat.insert` takes tool, user and system messages. For others, use `chat.next_turn`.")
        if not given:
            return state
        rows = state if len(given) == state.batch_size else select_rows(state, list(given))
        inputs = dict(zip(given, self._insertions(rows, list(given.values())), strict=True))
        if max_new_tokens is not None:
            asked = as_counts(max_new_tokens, "max_new_tokens", state.batch_size, state.device)
            is_given = asked.new_tensor([row in given for row in range(state.batch_size)]).bool()
            state = with_budget(state, asked.where(is_given, state.max_new_tokens - state.new_length))
        tokens, media = _by_row([inputs.get(row, {}) for row in range(state.batch_size)])
        return insert(state, tokens, **media)

    def _insertions(self, state: State, messages: list[list[Message]]) -> list[Json]:
        _check_readable(state)
        probes, reader, insertions = self._probes, self._reader, []
        thought = None if self._format is None or self._format.has_headers else self._format.thought
        ends = last_tokens(state, 1)[:, 0]
        rows = zip(reader.texts(state), ends.tolist(), state.finish_reason.tolist(), messages, strict=True)
        for (text, _), last, reason, own in rows:
            eos = probes.template.tokenizer.convert_ids_to_tokens(last) if reason == Finish.EOS else None
            reply = reader.message(text, is_whole=True)
            calls = reply.get("tool_calls", [])
            if not calls and own[0]["role"] == "tool" and self._format is not None and self._format.calls is not None:
                calls = [attempted_call(probes, reply["content"], own[0])]
            follows, own = what_follows(probes, calls, own)
            missing, before = still_missing(probes, follows, text, eos)
            if thought is not None and eos is None and reader.is_thinking(text):
                missing = thought.close + missing
            insertions.append(encode_after(probes.template, before, missing, own))
        return insertions

    def next_turn(
        self,
        state: State,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        max_new_tokens: TensorLike,
    ) -> State:
        """A new completion after each row's whole conversation, as the template renders it.

        That may drop earlier reasoning. The cache is kept for what still matches.
        """
        check_state(state)
        if len(rows := as_conversations(conversations)) != state.batch_size:
            raise DecodeError(f"There are {len(rows)} `conversations`, but the state has {state.batch_size} rows.")
        tokens, media = _by_row([self.inputs(messages) for messages in rows])
        return next_turn(state, tokens, max_new_tokens=max_new_tokens, whole=True, **media)

    def grammar(
        self,
        *,
        json_schema: Mapping[str, object] | str | bool | None = None,
        tool_choice: str | Mapping[str, object] = "auto",
        parallel_tool_calls: bool = True,
        regex: str | None = None,
        may_think: bool = True,
        lenient: bool = False,
        max_digits: int | None = builders.MAX_DIGITS,
    ) -> Processor:
        """A processor: reasoning is free, the answer meets `json_schema` or `regex`, and a call meets its tool's.

        Args:
            json_schema: For the answer. By default any text will do.
            tool_choice: OpenAI's: "auto", "none", "required", or `{"type": "function", "function": {"name": ...}}`.
            parallel_tool_calls: Whether a turn may have several calls, where the template has room for them.
            regex: For the answer, in place of a schema.
            may_think: Whether the model may begin a thought. One that the template has opened is always free.
            lenient: As for `fd.json_schema`.
            max_digits: Likewise.
        """
        template, format_ = self._probes.template, self._format
        if json_schema is not None and regex is not None:
            raise DecodeError("Give `json_schema` or `regex`, and not both.")
        tools = callable_tools(self._reader.parameters, tool_choice)
        if json_schema is None and regex is None and not template.tools:
            return chain()
        if format_ is None or (template.tools and format_.calls is None):
            raise DecodeError("`chat.grammar` needs a chat template that shows how the model writes a turn.")
        schema = None if json_schema is None else json.loads(builders.schema_text(json_schema))
        must_call = tool_choice not in ("auto", "none")
        is_parallel = parallel_tool_calls and isinstance(tool_choice, str)
        regex = None if regex is None else builders.within_size("regex", regex)
        demands = Demands(schema, regex, tools, must_call, is_parallel, may_think, lenient, max_digits)
        return TurnGrammar(self._probes, format_, demands)


def _check_readable(state: State) -> None:
    check_state(state)
    require_values(state.new_ids, "A chat")
    if (state.finish_reason == int(Finish.FAILED)).any():
        completions(state)  # raises, with the cause


def _by_row(inputs: list[Json]) -> tuple[list[list[int]], Json]:
    """Each row's ids, and for every other input, each row's value or None."""
    tokens = [torch.as_tensor(own["input_ids"][0]).tolist() if own else [] for own in inputs]
    names = dict.fromkeys(name for own in inputs for name in own if name not in ("input_ids", "attention_mask"))
    return tokens, {name: [own.get(name) for own in inputs] for name in names}
