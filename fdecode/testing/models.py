"""Check that a model lets the laws hold."""

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.core.forward.members import members_of
from fdecode.core.state.state import logits_of
from fdecode.steps.assisted.protocol import DraftRequest
from fdecode.steps.assisted.state import assisted_init
from fdecode.steps.assisted.step import assisted_step
from fdecode.steps.simple import greedy_step
from fdecode.testing.case import Case
from fdecode.testing.subjects import starting_rows
from fdecode.testing.walk import Walk
from fdecode.testing.watch import changing_nothing, counting

_PROGRAMS = (1, 2, 3, 5, 8)  # their numbers of moves: short ones first, so that a failure has a small case


def check_model(
    model: fd.Model, *, start: fd.State | None = None, seed: int = 0, tolerance: float | None = None
) -> None:
    """Raise an `AssertionError`, which names the law and a small case, unless the laws hold for this model.

    It finds a cache that is written into, ignored positions or masks, a wrong `cache_length_axis` and the like.

    >>> fd.testing.check_model(counter)
    >>> def blind(input_ids, position_ids, attention_mask, cache):  # it sums the padding too
    ...     return torch.eye(5)[(input_ids + 1).cumsum(1) % 5], None
    >>> fd.testing.check_model(fd.Model(blind, vocab_size=5))
    Traceback (most recent call last):
    AssertionError: Law 3 (a row is alone) is broken: ...

    Args:
        model: From `wrap`, `optimize`, `combine` or `Model`. It is called a few hundred times, on short rows.
        start: A few rows from `init`, for a model that needs more than ids. By default, random prompts.
        seed: Another seed tries other cases.
        tolerance: How far logits may differ, as a share of the largest (bans aside). By default 0.0002, and more for
            half precision or quantized weights.
    """
    start = fd.with_stop(starting_rows(model, start, seed), None)
    for law, check in ((5, _runs), (1, _pure), (2, _decodes), (3, _rows_alone), (4, _drafts), (6, _nothing_twice)):
        with (case := Case(model, start, tolerance)).trying(law):
            check(case)
    for index, moves in enumerate(_PROGRAMS):
        with (case := Case(model, start, tolerance)).trying(2):
            walk = Walk(case, seed * len(_PROGRAMS) + index)
            walk.go(moves)
            walk.check(*walk.move("append", *walk.random.choice(walk.visited)))


def _first_row(case: Case) -> fd.State:
    """The first row after its prefill, with room for a few tokens."""
    row = case(fd.select_rows, case.start, [0])
    budget = min(4, (case.model.max_positions or 2**20) - int(row.length))
    return case(fd.forward, case.model, case(fd.next_turn, row, [[]], max_new_tokens=budget))


def _words(case: Case) -> list[int]:
    """A few ids that end no row, the highest among them."""
    ids = (~extend.eos_mask(case.start)).nonzero().flatten().tolist()
    return [ids[-1], ids[len(ids) // 2], ids[len(ids) // 3]]


def _after(case: Case, state: fd.State, token: int) -> fd.State:
    return case(fd.forward, case.model, case(fd.append, state, [token]))


def _runs(case: Case) -> None:
    first = _first_row(case)
    for state in (first, _after(case, first, _words(case)[0])):
        case.expect(logits_of(state).amax().isfinite(), f"`{case.show(state)}.logits` are NaN, +inf or all -inf.")


def _pure(case: Case) -> None:
    one, other, last = _words(case)
    with changing_nothing(case, case.start):
        root = _first_row(case)
        branch = _after(case, root, one)
        first = _after(case, branch, last)
        _after(case, _after(case, root, other), other)
        pairs = (_after(case, branch, last), first), (_first_row(case), root)
    for again, before in pairs:
        problem = (
            f"`{case.show(again)}.logits` differ from `{case.show(before)}.logits`. Does `fn` write into its cache?"
        )
        case.expect_close(logits_of(again), logits_of(before), problem)


def _decodes(case: Case) -> None:
    state = _first_row(case)
    for token in _words(case):
        state = _after(case, state, token)
        fresh = case(fd.forward, case.model, case(fd.with_logits, case(fd.without_cache, state), None))
        problem = f"`{case.show(state)}.logits` differ from the uncached `{case.show(fresh)}.logits`"
        case.expect_close(logits_of(state), logits_of(fresh), problem)


def _rows_alone(case: Case) -> None:
    rows = [case(fd.select_rows, case.start, [row]) for row in range(case.start.batch_size)]
    batch = case.start
    for _ in range(2):
        batch, rows = case(fd.forward, case.model, batch), [case(fd.forward, case.model, row) for row in rows]
        for index, row in enumerate(rows):
            problem = f"`{case.show(batch)}.logits[{index}]` differ from `{case.show(row)}.logits[0]`, that row's alone"
            case.expect_close(logits_of(batch)[index], logits_of(row)[0], problem)
        token = _words(case)[1]
        batch, rows = case(fd.append, batch, [token] * len(rows)), [case(fd.append, row, [token]) for row in rows]


def _drafts(case: Case) -> None:
    """Rounding may settle a near tie either way, so each token is compared with the best by its plain logits."""
    plain = start = _first_row(case)
    while not plain.finished.all():
        plain = greedy_step(case.model, plain)
    drafts = torch.cat([plain.new_ids[:, :2], (plain.new_ids[:, 2:3] + 1) % plain.vocab_size], dim=1)
    case.lines.append(f"# Then `fd.assisted_step`, with the draft {drafts.tolist()}.")

    def drafter(request: DraftRequest, memo: None) -> tuple[Int[Tensor, "1 n"], None]:
        return drafts, None

    for token in fd.completions(assisted_step(case.model, assisted_init(start, drafter)).state)[0]:
        logits = logits_of(start := fd.forward(case.model, start))[0]
        is_best = logits[token] >= logits.max() - 2 * case.slack(logits)
        case.expect(is_best, f"a draft led to token {token}, where plain decoding takes {int(logits.argmax())}.")
        start = fd.append(start, [token])


def _nothing_twice(case: Case) -> None:
    """A model that never keeps a cache is given whole rows, which is no fault."""
    if case.model.parts.combination is not None:
        for member in members_of(case.model, case.start, case.model.weights.version()):
            _nothing_twice(Case(member.model, member.state))
        return
    if (state := _first_row(case)).cache is None:
        return
    model, counts = counting(case.model)
    for token in _words(case)[: int(state.max_new_tokens) - 1]:
        state = case(fd.forward, model, case(fd.append, state, [token]))
    case.expect(max(counts, default=0) <= 1, f"the calls ran {counts} tokens, where each lacked one.")
