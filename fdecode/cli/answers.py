"""From a request to a first state and a step. A request's own settings override the flags, and those the model's."""

import argparse
import functools
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import fdecode as fd
from fdecode.api.generate.options import Options, resolve
from fdecode.api.generate.processing import build_processor
from fdecode.api.generate.searches import choose_search
from fdecode.chat.grammar import TurnGrammar
from fdecode.cli.chats import Chats
from fdecode.cli.fields import SETTINGS, Json
from fdecode.cli.loading import Loaded, load_model
from fdecode.cli.options import DEFAULT_BUDGET, SAMPLING
from fdecode.cli.terminal import printable
from fdecode.loops.decoding import Decoding
from fdecode.processors.grammars.builders import MAX_DIGITS

_OF_GENERATE = (*SAMPLING, "repetition_penalty", "num_beams")
_OF_RULES = (*SETTINGS, "tools", "chat_template_kwargs", "raw")
# The stored settings that force or ban tokens, and so could leave a grammar no way on.
_BANS = (
    *("forced_bos_token_id", "forced_eos_token_id", "min_length", "min_new_tokens", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
)


@dataclass(frozen=True, eq=False)
class Rules:
    """How a request's tokens are chosen, and where they end."""

    options: Options
    process: fd.Processor
    stop: fd.Stop | None
    chat: fd.Chat | None
    has_grammar: bool
    shapes_answer: bool  # whether a schema or a pattern is for only a part of the turn, which is then all its text


class Answerer:
    def __init__(self, loaded: Loaded, arguments: argparse.Namespace, drafter: fd.Drafter | None = None) -> None:
        self.loaded, self.model, self.tokenizer, self.arguments = loaded, loaded.model, loaded.tokenizer, arguments
        self.chats = Chats(self.tokenizer, arguments)
        self.drafter = drafter or self._drafter()
        self._cached_rules = functools.lru_cache(64)(self._rules)  # a grammar is slow to build
        try:
            self.rules({})  # a bad option is the command's error, not each request's
        except fd.DecodeError as error:
            if not any(f"`{name}`" in str(error) for name in loaded.stored):
                raise
            raise fd.DecodeError(f"{error} The model stores it; --ignore-stored-settings leaves it out.") from error

    @property
    def num_beams(self) -> int:
        return self.rules({}).options.num_beams or 1

    def with_flags_alone(self) -> "Answerer":
        """Without the stored settings and the tokenizer's eos, which the first results files did not follow."""
        loaded = replace(self.loaded, stored={}, eos=self.model.special_tokens.eos.tolist())
        return Answerer(loaded, self.arguments, self.drafter)

    def rules(self, request: Json) -> Rules:
        return self._cached_rules(json.dumps({name: request[name] for name in _OF_RULES if name in request}))

    def start(self, request: Json, seed: int | None) -> fd.State:
        ids = self.chats.encode(request)
        budget = request.get("max_new_tokens") or self.arguments.max_new_tokens or self._default_budget(len(ids))
        settings = {"max_new_tokens": budget, "seed": seed, "stop": self.rules(request).stop}
        state = fd.init(self.model, ids, [1] * len(ids), eos_token_id=self.loaded.eos, **settings)
        if int(state.length) > (most := self.loaded.trained_positions or math.inf):
            warnings.warn(f"A prompt is longer than the {most} positions that the model was trained on.", stacklevel=1)
        return state

    def search(self, state: fd.State, rules: Rules) -> tuple[Callable[[Decoding], Decoding], Decoding]:
        """The step, and the state that it starts from."""
        forces = rules.has_grammar and (rules.options.num_beams or 1) == 1
        if (drafter := fd.forced_tokens(self.drafter) if forces else self.drafter) is None:
            step, search = choose_search(self.model, state, rules.options)
        else:
            step = functools.partial(fd.assisted_step, do_sample=rules.options.do_sample)
            search = fd.assisted_init(state, drafter)
        return functools.partial(step, self.model, process=rules.process), search

    def stream(self, state: fd.State, rules: Rules) -> Iterator[tuple[fd.State, str]]:
        """The state after each step, with its new text. Reasoning that is not part of that goes to stderr."""
        step, search = self.search(state, rules)
        if rules.chat is None or not rules.shapes_answer:
            skip = not self.arguments.keep_special_tokens
            pieces = fd.stream(step, search, self.tokenizer, skip_special_tokens=skip)
            yield from ((each.state, text) for each, (text,) in pieces)
            return
        (shown,) = rules.chat.replies(state)
        for each in fd.iterate(step, search):
            (reply,) = rules.chat.replies(each.state)
            thought, text = (
                reply.get(name, "")[len(shown.get(name, "")) :] for name in ("reasoning_content", "content")
            )
            is_over = "reasoning_content" in reply and not shown["content"] and (text or each.finished.all())
            print(printable(thought), end="\n" if is_over else "", file=sys.stderr, flush=True)
            shown = reply
            yield each.state, text

    def _default_budget(self, prompt_length: int) -> int:
        """The stored budget, or ours, as far as the model's positions go."""
        stored, used = self.rules({}).options, 1 if self.model.is_encoder_decoder else prompt_length
        left = 0 if stored.max_length is None else stored.max_length - used
        budget = stored.max_new_tokens or (left if left > 0 else DEFAULT_BUDGET)
        return budget if self.model.max_positions is None else max(1, min(budget, self.model.max_positions - used))

    def _rules(self, overrides: str) -> Rules:
        own = json.loads(overrides)
        shape = {"regex": None, "json_schema": None} if own.keys() & {"regex", "json_schema"} else {}
        settings = vars(self.arguments) | shape | own
        grammar = self._grammar(settings, chat := self.chats.of(own))
        options = self._options(settings, has_grammar=grammar is not None)
        penalties = {"presence_penalty": fd.presence_penalty, "frequency_penalty": fd.frequency_penalty}
        own_processors = [build(own[name]) for name, build in penalties.items() if own.get(name)]
        if own.get("logit_bias"):
            own_processors.append(self._logit_bias(own["logit_bias"]))
        probe = fd.init(self.model, [[0]], [[1]], max_new_tokens=1, seed=0, eos_token_id=self.loaded.eos)
        process = fd.chain(grammar, *own_processors, build_processor(options, probe, 1))
        strings = options.stop_strings if settings["stop"] is None else settings["stop"]
        is_shaped = (settings["json_schema"], settings["regex"]) != (None, None)
        is_shaped = is_shaped and isinstance(grammar, TurnGrammar) and grammar.has_parts
        stop = fd.stop_strings(strings, self.tokenizer) if strings else None
        return Rules(
            options, process, stop, chat, grammar is not None, is_shaped and not self.arguments.keep_special_tokens
        )

    def _options(self, settings: Json, *, has_grammar: bool) -> Options:
        stored = {name: value for name, value in self.loaded.stored.items() if not (has_grammar and name in _BANS)}
        given = {name: settings[name] for name in _OF_GENERATE if settings[name] is not None}
        # transformers' default `top_k` is part of what a stored `do_sample` means, but no part of what a flag means.
        defaults = {} if stored.get("do_sample") else {"top_k": None}
        given["do_sample"] = bool(stored.get("do_sample") or given.keys() & SAMPLING.keys())
        if self.drafter is not None:
            given["num_beams"] = 1
        return resolve(defaults | stored, given)

    def _grammar(self, settings: Json, chat: fd.Chat | None) -> fd.Processor | None:
        schema, regex = settings["json_schema"], settings["regex"]
        limits = {"lenient": settings["lenient"], "max_digits": settings["max_digits"] or MAX_DIGITS}
        choice = settings.get("tool_choice", "auto")
        if schema is None and regex is None:
            if chat is None or choice == "auto":
                return None
            # Tools' schemas are seldom written for a grammar. Each finished call is still checked against its own.
            return chat.grammar(tool_choice=choice, lenient=True, max_digits=limits["max_digits"])
        if chat is not None:
            # A thought that nobody asked for could spend the budget, and leave no answer.
            may_think = self.chats.asks_for_thought(settings)
            return chat.grammar(json_schema=schema, regex=regex, may_think=may_think, tool_choice=choice, **limits)
        return fd.regex(regex, self.tokenizer) if schema is None else fd.json_schema(schema, self.tokenizer, **limits)

    def _logit_bias(self, biases: Json) -> fd.Processor:
        size = self.model.vocab_size
        if not all(token.isdecimal() and len(token) < 20 and int(token) < size for token in biases):
            raise fd.DecodeError(f"The keys of `logit_bias` must be this model's token ids, which are below {size}.")
        if not all(type(bias) in (int, float) and abs(bias) < 1e30 for bias in biases.values()):
            raise fd.DecodeError("The values of `logit_bias` must be numbers, below 1e30.")
        return fd.logit_bias({int(token): bias for token, bias in biases.items()})

    def _drafter(self) -> fd.Drafter | None:
        if self.arguments.draft is None:
            return fd.prompt_lookup() if self.arguments.lookup else None
        from fdecode.hf.heads.load import is_head_checkpoint

        if is_head_checkpoint(self.arguments.draft, self.arguments.model):
            return fd.draft_head(self.arguments.draft)
        draft = load_model(self.arguments.draft, self.arguments)
        return fd.draft_model(draft.model, tokenizer=self.tokenizer, draft_tokenizer=draft.tokenizer)
