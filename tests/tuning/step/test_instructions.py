"""Recorded operators and the attention kernel against torch's, for each set of instructions."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fdecode.core.cache.pool import Pool
from fdecode.core.forward.packed.batch import Batch, Scoring, Segment
from fdecode.tuning.step.constants import parts_of
from fdecode.tuning.step.program import Program
from fdecode.tuning.step.recorder import Recorder
from fdecode.tuning.step.tracer import Unsupported

GAIN, EMBEDDING = torch.linspace(-1, 2, 37), nn.Embedding.from_pretrained(torch.ones(9, 37))
OPERATORS = {
    "arithmetic": lambda x: (2 - x) * x / (x * x + 1) - x[..., 3:4] + (-x) ** 3,
    "powers": lambda x: (
        (x * x + 1).rsqrt() + (x * x).sqrt() + (x * x + 1) ** 0.3 + 2 ** x.clamp(max=5) + (x * x + 2).reciprocal()
    ),
    "steps": lambda x: (x.floor() ** 2 + 1).log() + x.maximum(-x) - x.minimum(x * x) + (x > 0.5) - 2 * (x < 0),
    "exp": lambda x: x.exp(),
    "sin and cos": lambda x: torch.cat([(9 * x).sin(), (9 * x).cos()], -1),
    "tanh": lambda x: x.tanh(),
    "activations": lambda x: torch.stack([x.sigmoid(), functional.silu(x), x.relu(), x.clamp(-1, 2)], -1),
    "gelu": lambda x: torch.stack([functional.gelu(x), functional.gelu(x, approximate="tanh")], -2),
    "sums": lambda x: x.mean(-1, keepdim=True) + x[..., ::2].sum(-1)[..., None] + x.norm(dim=-1, keepdim=True).hypot(x),
    "layer norm": lambda x: functional.layer_norm(x, (37,), torch.linspace(-1, 2, 37), torch.arange(37.0)),
    "views": lambda x: x[..., 1:].unflatten(-1, (3, 6, 2)).transpose(-1, -3).contiguous()[..., 1:, :] * 2,
    "in place": lambda x: (lambda y: (y[..., 5:9].mul_(3), y[..., :4].copy_(x[..., 9:13]), y)[2])(x.clone()),
    "matmul": lambda x: torch.addmm(torch.arange(5.0), x[0], torch.linspace(0, 1, 185).view(37, 5))[None],
    "other axes": lambda x: torch.cat([grid(x).sum(-2), grid(x).mean(-2), grid(x).softmax(-2).flatten(2)], -1),
    "weighted rows": lambda x: (x[..., None, :2] @ x[..., 1:].unflatten(-1, (2, 18)))[..., 0, :],
    "softmax": lambda x: torch.cat([(30 * x).softmax(-1), functional.softplus(x)], -1),
    "near 0": lambda x: (x * 1e-8).expm1() * 1e8 + (x * x * 1e-9).log1p() * 1e7,
    "either": lambda x: ((x > 0) + (x > 1)) * torch.arange(37.0)[x.topk(1).indices - 20],
    "assignments": lambda x: torch.zeros(x.shape).copy_(x).index_put_([(x > 1).logical_and(x < 3)], torch.tensor(5.0)),
    "every second": lambda x: x[..., 1::2] - x[..., :-1:2],
    "top": lambda x: torch.cat([*x.topk(5), *grid(x).max(-2), grid(x).topk(2).values.sum(-1), grid(x).amax(-1)], -1),
    "take": lambda x: (2 * x).gather(-1, (-x).topk(3).indices) + torch.arange(37.0).sin()[x.topk(3).indices],
    "put": lambda x: (
        torch.zeros_like(x).scatter_(-1, x.topk(4).indices, 3) + x.scatter(-1, x.topk(2).indices, x[..., 7:9])
    ),
    "masks": lambda x: x.masked_fill(~x.floor().bool() | (x >= 2), -7) + x.where((x != x.relu()) & (x <= -1), 2 * x),
}


def grid(x):
    return x[..., 1:].unflatten(-1, (4, 9))


def run(program, ids, rows, first=0):
    """Each row lists its tokens by their index in `ids`. Those before `first` run in a call of their own."""
    lease, outputs = Pool().lease(), []
    slots = np.random.default_rng(0).permutation(lease.claim(len(ids), int))
    seen = {token: slots[row[: at + 1]] for row in map(list, rows) for at, token in enumerate(row)}
    for part in filter(None, (range(first), range(first, len(ids)))):
        segments, every = [Segment(seen[token], 1, at) for at, token in enumerate(part)], [*range(len(part))]
        tokens = np.asarray(ids)[part].tolist(), [0] * len(part), slots[part].tolist()
        outputs.append(program.run(Batch(*tokens, segments, every, lease.store)))
    return None if outputs[-1] is None else torch.cat([each.logits for each in outputs])


def program_of(operator, embedding, kernels):
    parts = parts_of(embedding)
    recorder = Recorder(parts)
    with torch.no_grad(), recorder.tracer:
        result = operator(recorder, embedding(recorder.ids))
    return Program(recorder.finish(result.reshape(1, 1, -1)), parts, kernels)


def attend(recorder, queries, keys, values, *settings):
    recorder.store(0, keys, values)
    return recorder.attend(0, queries, keys, values, *settings)


def after_attention(operator, *, before=lambda x: None):
    def model(recorder, x):
        before(x)
        attend(recorder, *[x[None]] * 3, Scoring(1.0))
        return operator(x)

    return model


def test_each_operator_gives_torchs_result(kernels):
    table = torch.randn(9, 37) * torch.tensor([1e-4, 0.1, 1, 1, 1, 3, 10, 25, 1])[:, None]
    table[8, 5] = torch.nan
    embedding = nn.Embedding.from_pretrained(table)
    for name, operator in OPERATORS.items():
        ours = run(
            program_of(after_attention(operator), embedding, kernels), np.arange(9), [[each] for each in range(9)]
        )
        expected = operator(table[None]).reshape(9, -1)
        atol = 1e-37 if name in ("exp", "tanh") else 2e-5
        torch.testing.assert_close(
            ours, expected, atol=atol, rtol=2e-5, equal_nan=True, msg=lambda text, name=name: name + text
        )


@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        (lambda x: x.cumsum(-1), "cumsum"),
        (lambda x: x.long().float(), "rounds"),
        (lambda x: x * float(x[0, 0, 0]), "reads values"),
        (lambda x: x + torch.rand(1), "random"),
        (lambda x: x * GAIN, "not one of its parameters"),
        (lambda x: torch.zeros(1, 1, 37).add_(x), "writes"),
        (lambda x: x * torch.ones(40)[:37].copy_(EMBEDDING.weight[0]), "to its weights"),
        (lambda x: x.view(torch.int32), "view"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.add(x, alpha=2), "options"),
        (lambda x: torch.addmm(x[0], x[0], torch.eye(37), beta=2), "options"),
        (lambda x: x[..., 1:].unflatten(-1, (6, 6)).sum((-2, -1)), "axes"),
        (lambda x: x.topk(2, largest=False).values, "smallest"),
        (lambda x: x.scatter(-1, x.topk(2).indices, 2, reduce="add"), "options"),
        (lambda x: x.topk(2).indices & 1, "bits"),
    ],
)
def test_what_cannot_be_recorded_is_named(operator, reason):
    with pytest.raises(Unsupported, match=reason):
        program_of(after_attention(operator), EMBEDDING, None)


@pytest.mark.usefixtures("three_threads")
def test_a_call_is_declined_if_a_token_takes_another_branch_or_has_no_embedding(kernels):
    embedding = nn.Embedding.from_pretrained(torch.arange(9.0)[:, None].expand(-1, 4).contiguous())
    program = program_of(after_attention(torch.neg, before=lambda x: bool(x[0, 0, 0] > 5)), embedding, kernels)
    results = [run(program, np.array([0, last]), [[0, 1]]) for last in (5, 6, 9, -1)]
    assert results[0].tolist() == [[0] * 4, [-5] * 4] and results[1:] == [None] * 3


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    ("heads", "groups", "dim", "value_dim", "dtype", "options"),
    [
        (9, 3, 64, 64, torch.float32, {}),
        (2, 2, 6, 70, torch.float32, {"window": 70}),
        (7, 1, 20, 9, torch.float32, {"softcap": 2.0, "window": 3}),
        (
            4,
            2,
            8,
            8,
            torch.float32,
            {"sinks": lambda: torch.arange(4.0), "bias": lambda: torch.arange(1200.0).sin().view(1, 4, 1, 300)},
        ),
        (2, 1, 36, 36, torch.bfloat16, {}),
        (2, 1, 36, 36, torch.float16, {}),
    ],
)
def test_attention_follows_a_tree_of_scattered_tokens(kernels, heads, groups, dim, value_dim, dtype, options):
    sizes = [heads * dim, groups * dim, groups * value_dim]
    trunk, branch = list(range(150)), list(range(150, 200))
    rows = [
        trunk + branch,
        [*range(200, 205)],
        *([*trunk[:cut], 205 + each] for each, cut in enumerate([0, 63, 64, 128, 150])),
    ]
    rows += [trunk + branch + [210 + each] for each in range(70)]
    embedding = nn.Embedding.from_pretrained(torch.randn(280, sum(sizes)))

    def split(x):
        queries, keys, values = (
            part.unflatten(-1, (count, -1))
            for part, count in zip(x.split(sizes, -1), (heads, groups, groups), strict=True)
        )
        return queries, keys.to(dtype).transpose(1, 2), values.to(dtype).transpose(1, 2)

    def settings():
        made = {name: each() if callable(each) else each for name, each in options.items()}
        return made.pop("bias", None), Scoring(0.3, **made)

    def plain(row):
        (queries, keys, values), (bias, scoring) = split(embedding.weight[row][None]), settings()
        keys, values = (each[0].double().repeat_interleave(heads // groups, 0) for each in (keys, values))
        scores = queries[0, -1, :, None].double() @ keys.mT * 0.3
        scores = scores if scoring.softcap is None else (scores / scoring.softcap).tanh() * scoring.softcap
        scores = scores if bias is None else scores + bias[0, ..., -len(row) :]
        scores[..., : -(scoring.window or len(row))] = -torch.inf
        sinks = torch.full((heads,), -torch.inf) if scoring.sinks is None else scoring.sinks
        return (torch.cat([scores, sinks[:, None, None]], 2).softmax(2)[..., :-1] @ values).flatten().float()

    program = program_of(lambda recorder, x: attend(recorder, *split(x), *settings()[::-1]) + 0, embedding, kernels)
    ours = run(program, np.arange(280), rows)
    for row in (*rows[:9], rows[-1], trunk[:1], trunk[:64], trunk[:65], trunk[:100]):
        torch.testing.assert_close(ours[row[-1]], plain(row), atol=1e-5, rtol=1e-5)
    for first in (77, 205, 279):  # however the tokens are cut into calls
        assert torch.equal(run(program, np.arange(280), rows, first), ours)
