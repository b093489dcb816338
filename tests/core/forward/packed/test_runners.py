"""What every `Runner` must do. A new one is a new entry of `MODELS`."""

import pytest
import torch

import fdecode as fd
from fdecode.core.cache.pool import Pool
from fdecode.core.cache.tape import Tape
from fdecode.core.forward.capability import capability_of
from fdecode.core.forward.packed.planner import Plan
from fdecode.core.forward.packed.runner import ModuleRunner, Runner, runners_of
from fdecode.core.forward.rows import WHOLE, Chunk
from tests.support.families import Row, assert_close
from tests.tuning.support import in_float32, with_fast_step

# The first runner of each is tested.
MODELS = {"the module's own code": lambda model: model, "the fast step": with_fast_step}
PROMPTS = [[3, 4, 5, 6, 7, 8, 9], [3, 4, 5, 10], [11]]


@pytest.fixture(scope="module", params=MODELS)
def subject(request):
    tiny = in_float32("gemma3")
    model = MODELS[request.param](tiny.model)
    return tiny, model, runners_of(model, capability_of(model))[0]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def plan_for(model, **options):
    return Plan(model, [fd.init(model, PROMPTS, max_new_tokens=1, **options)])


def batches_of(model, store, chunk=WHOLE, **options):
    plan = plan_for(model, **options)
    with store.lease() as lease:
        return [batch for _, batch in plan.batches(lease, chunk)], plan  # the plan's tables keep the slots


def expected_logits(tiny):
    return torch.stack([tiny.oracle(Row(prompt)) for prompt in PROMPTS])


def test_it_gives_the_logits_of_the_tokens_that_are_kept(subject):
    tiny, model, runner = subject
    (batch,), plan = batches_of(model, Pool())
    assert isinstance(runner, Runner) and runner.refusal(plan) is None
    assert_close(runner.run(batch).logits, expected_logits(tiny))
    assert runner.run(batch._replace(kept=[])).logits.shape == (0, model.vocab_size)
    every = runner.run(batch._replace(kept=[*range(len(batch.ids))])).logits
    assert_close(every[:7], torch.stack([tiny.oracle(Row(PROMPTS[0][:end])) for end in range(1, 8)]))


@pytest.mark.parametrize("first", [0, 1])
def test_it_takes_turns_with_the_modules_own_code_on_one_pool(subject, first):
    tiny, model, runner = subject
    runners = runner, ModuleRunner(model, capability_of(model))
    batches, _plan = batches_of(model, Pool(), Chunk(2, by_row=False))
    logits = [runners[turn % 2].run(batch).logits for turn, batch in enumerate(batches, first)]
    assert_close(torch.cat(logits), expected_logits(tiny))


def test_it_writes_only_the_slots_that_it_is_given(subject):
    _, model, runner = subject
    (batch,), _plan = batches_of(model, pool := Pool())
    runner.run(batch)
    before = {index: buffer.clone() for index, buffer in pool.buffers.items()}
    runner.run(batch._replace(ids=[20] * len(batch.ids), slots=[0] * (len(batch.ids) - 1) + batch.slots[-1:]))
    for index, buffer in pool.buffers.items():
        assert not buffer[:, 0].any()
        changed = (buffer.view(torch.int32) != before[index].view(torch.int32)).any(2).any(0)
        assert changed.nonzero()[:, 0].tolist() == batch.slots[-1:]


def test_its_head_gives_the_logits_of_any_tokens_later(subject):
    tiny, model, runner = subject
    (batch,), _plan = batches_of(model, Pool())
    head = runner.run_to_head(batch)
    logits, hidden = head.finish(*(each[0, batch.kept] for each in head.values))
    assert_close(logits, expected_logits(tiny))
    assert_close(tiny.module.lm_head(hidden), logits)


def test_it_takes_a_tape_if_it_is_differentiable(subject):
    _, model, runner = subject
    with torch.enable_grad():
        output = runner.run(batches_of(model, Tape())[0][0])
    assert output.logits.requires_grad if runner.differentiable else output is None


def test_it_records_hidden_states_or_says_that_it_cannot(subject):
    tiny, model, runner = subject
    (batch,), plan = batches_of(model, Pool(), record="hidden_states")
    if (refusal := runner.refusal(plan)) is not None:
        assert "hidden states" in refusal
    else:
        expected = tiny.module(torch.tensor(PROMPTS[:1]), output_hidden_states=True).hidden_states
        assert_close(torch.stack(runner.run(batch).hidden_states)[:, :, :7], torch.stack(expected))
