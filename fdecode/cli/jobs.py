"""Decode the requests of a prompts file in shared batches, each under its own settings."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice

import torch
from jaxtyping import Bool
from torch import Tensor

import fdecode as fd
from fdecode.cli.answers import Answerer, Rules
from fdecode.cli.fields import Json
from fdecode.cli.prompts import Request, short_hash
from fdecode.cli.results import Outcome
from fdecode.loops.donors import Donors
from fdecode.processors.compose import forced_by
from fdecode.processors.failures import collecting
from fdecode.processors.rule import Logits
from fdecode.steps.assisted.forced import reads_target

_KEEP_TOKENS = 4096  # of earlier prompts, besides those of the latest prefill


@dataclass
class _Job:
    request: Request
    answers: list[str] = field(default_factory=list)  # to its `turns` so far
    history: list[Json] = field(default_factory=list)  # the same, as the chat template gets them
    reason: str = "every token was banned, or the scores held NaN."  # if it fails


@fd.rowwise
@dataclass(frozen=True, eq=False)
class _Processor:
    """One that can tell what it forces, as a grammar can."""

    process: fd.Processor
    forces: Callable[[fd.State], list[list[int]]]

    def __call__(self, logits: Logits, state: fd.State) -> Logits:
        return self.process(logits, state)


class Jobs:
    """Each row carries its request's index in `extras`, by which one processor and one stop find its rules."""

    def __init__(self, answerer: Answerer) -> None:
        self.answerer, self.arguments = answerer, answerer.arguments
        self.waiting: deque[_Job] = deque()  # for a later turn
        self.running: dict[int, tuple[_Job, Rules]] = {}
        self.ended: deque[tuple[Request, Outcome]] = deque()
        self.donors = Donors(answerer.model, _KEEP_TOKENS)
        self.process = _Processor(self._process, self._forces)

    def outcomes(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Outcome]]:
        """Each request with its outcome, in the order in which they end."""
        jobs, is_first = map(_Job, requests), True
        while is_first or self.waiting:
            for row in self._finished_rows(self._states(jobs)):
                self._end_turn(row)
                yield from self._take_ended()
            is_first = False
        yield from self._take_ended()

    def _take_ended(self) -> Iterator[tuple[Request, Outcome]]:
        while self.ended:
            yield self.ended.popleft()

    def _states(self, jobs: Iterator[_Job]) -> Iterator[fd.State]:
        while job := self.waiting.popleft() if self.waiting else next(jobs, None):
            try:
                state = self._start(job)
            except fd.DecodeError as error:
                self.ended.append((job.request, Outcome({"error": str(error)})))
            else:
                yield state

    def _start(self, job: _Job) -> fd.State:
        request, turn = job.request, len(job.answers)
        if request.error:
            raise fd.DecodeError(request.error)
        fields = request.fields | _conversation(request.fields.get("turns"), job.history)
        seed = fields.get("seed", int(short_hash(f"{self.arguments.seed or 0} {request.index}"), 16))
        state = self.answerer.start(fields, int(short_hash(f"{seed} {turn}"), 16) if turn else seed)
        self.running[request.index] = job, self.answerer.rules(fields)
        return fd.with_extras(fd.with_stop(state, self._stop), request=[request.index])

    def _finished_rows(self, states: Iterable[fd.State]) -> Iterator[fd.State]:
        if self.answerer.num_beams > 1 or self.answerer.drafter is not None:
            return self._searched(states)
        return (row for _, row in fd.run_continuous(self._step, states, batch_size=self.arguments.batch_size))

    @fd.rowwise
    def _step(self, state: fd.State) -> fd.State:
        state = state if state.new_length.any() else self._prefilled(state)
        model, process = self.answerer.model, fd.chain(self.process, self._greedy)
        if not any(rules.has_grammar for rules in self._rules_of(state)):
            return fd.sample_step(model, state, process=process)
        assisted = fd.assisted_init(state, fd.forced_tokens())  # which remembers nothing
        return fd.assisted_step(model, assisted, process=process, do_sample=True).state

    def _prefilled(self, state: fd.State) -> fd.State:
        """New prompts run only what earlier ones have not."""
        state = fd.forward(self.answerer.model, self.donors.lend(state))
        self.donors.let_go(self)
        self.donors.hold(self, state)
        return state

    def _searched(self, states: Iterable[fd.State]) -> Iterator[fd.State]:
        """A search has a state of its own, which takes no newcomers, so it runs in fixed batches."""
        for _, alike in groupby(states, lambda state: self._rules_of(state)[0].options.do_sample):
            while batch := list(islice(alike, self.arguments.batch_size)):
                own = self._rules_of(state := fd.concat_rows(batch))
                rules = replace(own[0], process=self.process, has_grammar=any(each.has_grammar for each in own))
                try:
                    state = state if reads_target(self.answerer.drafter) else self._prefilled(state)
                    state = fd.run(*self.answerer.search(state, rules)).state
                except fd.DecodeError as error:
                    if (state := error.state) is None:
                        raise
                yield from (fd.select_rows(state, [row]) for row in range(state.batch_size))

    def _rules_of(self, state: fd.State) -> list[Rules]:
        return [self.running[index][1] for index in state.extras["request"].tolist()]

    def _by_rules(self, state: fd.State) -> Iterator[tuple[Rules, list[int], fd.State]]:
        groups: dict[Rules, list[int]] = {}
        for row, rules in enumerate(self._rules_of(state)):
            groups.setdefault(rules, []).append(row)
        for rules, rows in groups.items():
            yield rules, rows, state if len(groups) == 1 else fd.select_rows(state, rows)

    def _process(self, logits: Logits, state: fd.State) -> Logits:
        for rules, rows, part in self._by_rules(state):
            logits[rows] = collecting(reasons := [], rules.process, logits[rows], part)
            for index in part.extras["request"][logits[rows].isneginf().all(1)].tolist() if reasons else ():
                self.running[index][0].reason = reasons[-1]
        return logits

    def _forces(self, state: fd.State) -> list[list[int]]:
        forced: dict[int, list[int]] = {}
        for rules, rows, part in self._by_rules(state):
            forced |= zip(rows, forced_by(rules.process, part) or (), strict=False)
        return [forced.get(row, []) for row in range(state.batch_size)]

    @fd.rowwise
    def _greedy(self, logits: Logits, state: fd.State) -> Logits:
        """At temperature 0 a row is greedy, so it can share a sampling step with the others."""
        return fd.temperature([float(rules.options.do_sample) for rules in self._rules_of(state)])(logits, state)

    @fd.rowwise
    def _stop(self, state: fd.State) -> Bool[Tensor, "batch"]:
        met = torch.zeros_like(state.finished)
        for rules, rows, part in self._by_rules(state):
            if rules.stop is not None:
                met[rows] = rules.stop(part)
        return met

    def _end_turn(self, row: fd.State) -> None:
        job, rules = self.running.pop(int(row.extras["request"]))
        reason, turns = fd.Finish(int(row.finish_reason)), job.request.fields.get("turns", ())
        if reason == fd.Finish.FAILED:
            self.ended.append((job.request, Outcome({"error": f"Decoding failed: {job.reason}"})))
            return
        row, skip = fd.with_stop(row, rules.stop), not self.arguments.keep_special_tokens
        (reply,) = [{}] if rules.chat is None else rules.chat.replies(row)
        (text,) = (
            [reply["content"]]
            if rules.shapes_answer
            else fd.texts(row, self.answerer.tokenizer, skip_special_tokens=skip)
        )
        job.answers.append(text)
        if len(job.answers) < len(turns):
            job.history.append(reply or {"role": "assistant", "content": text})
            self.waiting.append(job)
            return
        outcome = {"text": text, "finish_reason": reason.name.lower()} | ({"turns": job.answers} if turns else {})
        counts = int(row.length - row.new_length), int(row.new_length)
        self.ended.append((job.request, Outcome(outcome, reply, *counts)))


def _conversation(turns: list[str] | None, answers: list[Json]) -> Json:
    """The fields that ask the next of the `turns`."""
    if turns is None:
        return {}
    if len(turns) == 1:  # which a model with no chat template can take too
        return {"prompt": turns[0]}
    questions = [{"role": "user", "content": text} for text in turns]
    earlier = (message for pair in zip(questions, answers, strict=False) for message in pair)
    return {"messages": [*earlier, questions[len(answers)]]}
