"""What is particular to the Triton attention. What every attention must do is in `forward/packed/`."""

import numpy as np
import pytest
import torch

from fdecode.core.forward.packed.batch import Scoring, Segment
from fdecode.core.forward.packed.torch_attention import TorchAttention
from fdecode.core.forward.packed.triton_attention import TritonAttention, addresses_of, plan_for
from fdecode.core.kernels.spans import PER_TASK, SPAN
from tests.support.kernels import interpreted

BFLOAT16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield interpreted()


def segments_of(*rows):
    """From each row's slots and its number of queries."""
    offsets = np.cumsum([0, *(count for _, count in rows)]).tolist()
    return [Segment(np.array(slots), count, at) for (slots, count), at in zip(rows, offsets, strict=False)]


def fenced(*shape, dtype=FLOAT32):
    """Random numbers with NaN just before and after them in memory, and all of that memory."""
    memory = torch.full((int(np.prod(shape)) + 64,), torch.nan, dtype=dtype)
    return memory[32:-32].view(shape).normal_(), memory


def buffers(groups, slots, dims, dtypes=(FLOAT32, FLOAT32)):
    pair = [fenced(groups, slots, dim, dtype=dtype) for dim, dtype in zip(dims, dtypes, strict=True)]
    for buffer, _ in pair:
        buffer[:, 0] = 0
    return zip(*pair, strict=True)


# The heads, those with keys, the sizes of a key and of a value, and the types of queries, keys and values.
HEADS = {
    "odd": (3, 1, (6, 19), (FLOAT32,) * 3),
    "mixed, as under autocast": (2, 2, (16, 16), (BFLOAT16, FLOAT32, BFLOAT16)),
    "71 on one": (71, 1, (8, 8), (FLOAT16,) * 3),
    **{f"{dim} wide": (2, 1, (dim, dim), (BFLOAT16,) * 3) for dim in (64, 80, 96, 128, 256, 512)},
    "latent": (2, 1, (192, 128), (FLOAT16,) * 3),
    "512 wide in float32": (2, 1, (512, 512), (FLOAT32,) * 3),
}


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.rotates(2, kind=["odd", "mixed, as under autocast"])
def test_it_stores_and_reads_any_head_at_the_edges_of_its_buffers_and_spans(kind):
    from fdecode.core.kernels.triton.attention import attend

    heads, groups, dims, (dtype, *stored) = HEADS[kind]
    last, trunk = SPAN + 4, [*range(2, SPAN + 2)]
    segments = segments_of((trunk, 1), ([*trunk, SPAN + 2, last], 2), ([1], 1))
    writes, plan_size = [0, SPAN + 2, last, 1], 6  # the first is stored already, and the last two are padding
    (keys, values), memory = buffers(groups, last + 1, dims, stored)
    queries = fenced(plan_size, heads, dims[0], dtype=dtype)[0]
    new = [fenced(plan_size, groups, dim, dtype=each)[0] for dim, each in zip(dims, stored, strict=True)]
    expected = [each.clone() for each in (keys, values)]
    for buffer, own in zip(expected, new, strict=True):
        buffer[:, writes[1:]] = own[1:4].transpose(0, 1)

    numbers, partials = plan_for(segments, 2, [*writes, 0, 0])
    tables = torch.from_numpy(addresses_of([keys, values])), torch.from_numpy(numbers), partials
    ours = attend(queries, *new, *tables, True, dims[0] ** -0.5, None, None, None)
    assert all(map(torch.equal, (keys, values), expected)) and all(each.isnan().sum() == 64 for each in memory)
    wide = (each.float() for each in (queries[None, :4], *expected))
    tolerance = max(1e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(
        ours[:4].float(), TorchAttention(segments).attend(*wide, Scoring(dims[0] ** -0.5))[0], atol=tolerance, rtol=0
    )
    assert ours.dtype is dtype and not ours[4:].any()


@pytest.mark.parametrize("window", [None, 300])
def test_a_token_has_the_same_bits_in_a_prefill_a_draft_check_and_any_decode_step(window):
    (keys, values), _ = buffers(1, 600, (16, 16))
    row, other = [*range(1, 2 * SPAN + 4)], [*range(1, SPAN + 1), *range(550, 560)]
    query, scoring = torch.randn(2, 16), Scoring(0.5, window, 5.0, torch.tensor([0.0, 3.0]))

    def result(place, *rows, **options):
        queries = torch.randn(1, sum(count for _, count in rows), 2, 16)
        queries[0, place] = query
        return TritonAttention(segments_of(*rows), **options).attend(queries, keys, values, scoring)[0, place]

    alone = result(0, (row, 1))
    assert torch.equal(result(38, ([*row, 590], 40), splits_prefills=False), alone)
    assert torch.equal(result(4, ([*row, 590, 591], 7)), alone)
    assert torch.equal(result(2, (other, 1), ([*row[:-1], 592], 1), (row, 1), ([599], 1)), alone)


def test_a_shared_prompt_is_read_and_sent_once_for_its_rows_in_any_order():
    prompts = [range(1, 4 * SPAN + 1), range(2001, 2001 + 4 * SPAN)]
    numbers, _ = plan_for(segments_of(*(([*prompts[row % 2], 5000 + row], 1) for row in range(32))), 16)
    tasks = numbers[numbers[1] :][: numbers[0] * PER_TASK].reshape(-1, PER_TASK)
    assert sorted(tasks[:, 1].tolist()) == [1] * 32 + [16] * 8
    assert len(numbers) < 2.5 * 4 * SPAN


@pytest.mark.parametrize(("queries", "tasks"), [(32, 2 * 64), (48, 3 * 64), (512, 32), (1024, 64)])
def test_a_few_new_tokens_on_a_long_row_still_make_many_tasks_and_many_make_few_partial_results(queries, tasks):
    assert plan_for(segments_of((range(1, 64 * SPAN + 1), queries)), 16).numbers[0] == tasks
