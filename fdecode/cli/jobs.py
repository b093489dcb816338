"""Decode lines of a prompts file in shared batches, each under its own settings."""

import argparse
import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice

import torch
from jaxtyping import Bool, Int
from torch import Tensor

import fdecode as fd
from fdecode.cli.options import SETTINGS, begin_search, drafter, encode_prompt, grammar, sampler, stop
from fdecode.cli.prompts import Line, short_hash
from fdecode.loops.stream import before_stops
from fdecode.processors.rule import Logits
from fdecode.processors.stops import strings_of
from fdecode.text.tokenizer import FastTokenizer

_FAILED = "Decoding failed: every token was banned, or the scores held NaN."


@dataclass(frozen=True, eq=False)
class _Rules:
    process: fd.Processor
    stop: fd.Stop | None
    sampled: bool


class Jobs:
    """Each row carries its line's index in `extras`, by which one processor and one stop find its rules."""

    def __init__(self, model: fd.Model, tokenizer: FastTokenizer, arguments: argparse.Namespace) -> None:
        self.model, self.tokenizer, self.arguments = model, tokenizer, arguments
        self.drafter = drafter(arguments, tokenizer)
        self.running: dict[int, tuple[Line, _Rules]] = {}
        self.rules = functools.lru_cache(64)(self._rules)  # a grammar is slow to build
        self.rules("{}")  # a bad option is the command's error, not each line's

    def start(self, line: Line) -> fd.State:
        """The line's first state. Raises if the line cannot be served."""
        if line.error:
            raise fd.DecodeError(line.error)
        fields = line.fields
        rules = self.rules(json.dumps({name: fields[name] for name in SETTINGS if name in fields}))
        ids = encode_prompt(self.tokenizer, fields.get("messages") or fields["prompt"])
        if len(ids) > (most := self.tokenizer.model_max_length):
            raise fd.DecodeError(f"The prompt has {len(ids)} tokens, but the model takes {most}.")
        budget = fields.get("max_new_tokens", self.arguments.max_new_tokens)
        seed = fields.get("seed", int(short_hash(f"{self.arguments.seed or 0} {line.index}"), 16))
        state = fd.init(self.model, ids, [1] * len(ids), max_new_tokens=budget, seed=seed, stop=self._stop)
        self.running[line.index] = line, rules
        return fd.with_extras(state, line=[line.index])

    def finish(self, states: Iterable[fd.State]) -> Iterator[tuple[Line, dict[str, str]]]:
        """Each line with its outcome, in the order in which they end."""
        if self.arguments.num_beams > 1 or self.drafter is not None:
            rows = self._searched(states)
        else:
            step = functools.partial(fd.sample_step, self.model, process=self._process)
            rows = (row for _, row in fd.run_continuous(step, states, batch_size=self.arguments.batch_size))
        for row in rows:
            line, rules = self.running.pop(int(row.extras["line"]))
            yield line, self._outcome(row, rules)

    def _rules(self, overrides: str) -> _Rules:
        own = json.loads(overrides)
        shape = {"regex": None, "json_schema": None} if own.keys() & {"regex", "json_schema"} else {}
        settings = argparse.Namespace(**vars(self.arguments) | shape | own)
        sampling = sampler(settings)
        # At temperature 0 a row is greedy, so it can share a sampling step with the others.
        choice = fd.temperature(0) if sampling is None and settings.num_beams == 1 else sampling
        process = fd.chain(grammar(settings, self.tokenizer), choice)
        return _Rules(process, stop(settings, self.tokenizer), sampled=choice is not None)

    def _searched(self, states: Iterable[fd.State]) -> Iterator[fd.State]:
        """A search has a state of its own, which takes no newcomers, so it runs in fixed batches."""
        for sampled, alike in groupby(states, lambda state: self.running[int(state.extras["line"])][1].sampled):
            while batch := list(islice(alike, self.arguments.batch_size)):
                step, search = begin_search(
                    fd.concat_rows(batch), self.arguments.num_beams, self.drafter, sampled=sampled
                )
                try:
                    state = fd.run(functools.partial(step, self.model, process=self._process), search).state
                except fd.DecodeError as error:
                    if (state := error.state) is None:
                        raise
                yield from (fd.select_rows(state, [row]) for row in range(state.batch_size))

    def _by_rules(self, state: fd.State) -> Iterator[tuple[_Rules, Int[Tensor, "_"], fd.State]]:
        groups: dict[_Rules, list[int]] = {}
        for row, index in enumerate(state.extras["line"].tolist()):
            groups.setdefault(self.running[index][1], []).append(row)
        for rules, rows in groups.items():
            yield rules, state.new_length.new_tensor(rows), state if len(groups) == 1 else fd.select_rows(state, rows)

    def _process(self, logits: Logits, state: fd.State) -> Logits:
        for rules, rows, part in self._by_rules(state):
            logits[rows] = rules.process(logits[rows], part)
        return logits

    def _stop(self, state: fd.State) -> Bool[Tensor, "batch"]:
        met = torch.zeros_like(state.finished)
        for rules, rows, part in self._by_rules(state):
            if rules.stop is not None:
                met[rows] = rules.stop(part)
        return met

    def _outcome(self, row: fd.State, rules: _Rules) -> dict[str, str]:
        reason = fd.Finish(int(row.finish_reason))
        if reason == fd.Finish.FAILED:
            return {"error": _FAILED}
        text = self.tokenizer.decode(fd.completions(row)[0], skip_special_tokens=True)
        return {"text": before_stops(text, strings_of(rules.stop)), "finish_reason": reason.name.lower()}
