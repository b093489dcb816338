"""Several models as one."""

from dataclasses import dataclass

import pytest
import torch

import fdecode as fd
from tests.support.families import VOCAB, WIDTH, Family, assert_close, build, family
from tests.support.loops import LOOPS, greedy
from tests.support.spies import tokens_run
from tests.support.toys import counter
from tests.support.walk import Walk


def contrast(expert, amateur):
    return expert.log_softmax(-1) - 0.5 * amateur.log_softmax(-1)


@dataclass(frozen=True)
class Pair(Family):
    members: tuple

    def oracle(self, row, new=()):
        return contrast(*(member.oracle(row, new) for member in self.members))


def pair(names):
    members = tuple(family(name, seed) for seed, name in enumerate(names.split("+")))
    return Pair(members[0].name, members[0].module, fd.combine(contrast, *(each.model for each in members)), members)


PAIRS = ("plain+gemma3", "llama+mamba", "t5+t5", "llama+gpt2", "bloom+mamba", "llava+llava", "own_cache+jamba")
PAIRS += ("plain+plain", "whisper+whisper", "paligemma+paligemma")


@pytest.mark.parametrize("names", PAIRS)
@pytest.mark.rotates(1)
def test_the_laws_hold(names):
    both = pair(names)
    for seed in range(2):
        Walk(both, seed).go(12)
    start = fd.init(both.model, **both.batch(both.rows([3, 1])), max_new_tokens=4, seed=0, record="logprobs")
    fd.testing.check_model(both.model, start=start)
    done = greedy(both.model, start)
    assert_close(fd.token_logprobs(both.model, done), done.record.raw_logprobs)


@pytest.mark.parametrize("loop", LOOPS)
def test_every_search_follows_the_rule(loop):
    both = pair("llama+bloom")
    (row,) = both.rows([4])
    done = LOOPS[loop](both.model, fd.init(both.model, row.prompt, max_new_tokens=4, seed=0, record="logprobs"))
    for tokens, logprobs in zip(fd.completions(done), done.record.raw_logprobs, strict=True):
        for at, token in enumerate(tokens):
            assert_close(logprobs[at], both.oracle(row, tokens[:at]).log_softmax(-1)[token])


def test_each_member_runs_nothing_twice():
    both = pair("llama+gpt2")
    model, prompt = both.model, list(range(3, 33))
    with tokens_run(both.members[0].module) as first, tokens_run(both.members[1].module) as second:
        state = fd.forward(model, fd.init(model, [[*prompt, 5], [*prompt, 6]], max_new_tokens=5, eos_token_id=[]))
        state = fd.forward(model, fd.append(fd.select_rows(state, [0, 0, 1]), [[7, 8], [7, 9], [7, 8]]))
        fresh = fd.init(model, [[*prompt, 9, 9]], max_new_tokens=5, eos_token_id=[])
        fd.forward(model, fd.concat_rows([fd.rewind(state, 2), fd.with_cache(fresh, state)]))
        fd.forward_all(model, [fd.append(state, [3, 4, 5]), fresh], max_tokens=10)
    assert first == second == [32, 5, 2 + 2, 10]


def test_members_may_be_combined_snapshots_and_drafts():
    modules = [build(name).module.float() for name in ("llama", "gpt2")]
    inner = fd.combine(contrast, *map(fd.wrap, modules))
    model = fd.combine(torch.maximum, inner, fd.wrap(modules[1]))
    ids = fd.generate(model, [[3, 4, 5]], max_new_tokens=5, min_new_tokens=5)
    fast = fd.optimize(model)
    assert torch.equal(fd.generate(fast, [[3, 4, 5]], max_new_tokens=5, min_new_tokens=5, assistant_model=inner), ids)
    state = fd.init(model, [[3, 4, 5]], max_new_tokens=1)
    modules[0].lm_head.weight.data.mul_(2)
    logits = [module(ids[:, :3]).logits[:, -1] for module in modules]
    assert_close(fd.forward(fd.refresh(fast, model), state).logits, torch.maximum(contrast(*logits), logits[1]))
    assert fd.quantize(model).weight_bytes != model.weight_bytes
    with pytest.raises(fd.DecodeError, match="must both come from"):
        fd.refresh(fast, fd.wrap(modules[0]))


def test_a_change_to_any_member_is_noticed_by_states_and_files(tmp_path):
    members = [build("llama"), build("gpt2")]
    model = fd.combine(contrast, *(each.model for each in members))
    state = fd.sample_step(model, fd.init(model, [[3, 4]], max_new_tokens=4, seed=0))
    fd.save_state(model, state, path := tmp_path / "state")
    assert fd.completions(greedy(model, fd.load_state(model, path))) == fd.completions(greedy(model, state))
    for other in (members[0].model, fd.combine(contrast, members[1].model, members[0].model)):
        with pytest.raises(fd.DecodeError, match="other weights"):
            fd.forward(other, state)
        with pytest.raises(fd.DecodeError, match="another model"):
            fd.load_state(other, path)
    with torch.no_grad():
        members[1].module.lm_head.weight.add_(1)
    with pytest.raises(fd.DecodeError, match="updated"):
        fd.forward(model, state)


def test_another_rule_takes_the_cache_but_not_the_logits():
    both = pair("llama+gpt2")
    other, start = (
        fd.combine(torch.add, *(each.model for each in both.members)),
        fd.init(both.model, [3, 4], max_new_tokens=1),
    )
    state = fd.forward(both.model, start)
    with tokens_run(both.module) as counts:
        assert_close(fd.forward(other, state).logits, fd.forward(other, start).logits)
    assert counts == [1, 2]


def test_gradients_reach_every_member():
    modules, ids = [build(name).module for name in ("llama", "bloom")], torch.tensor([[3, 4, 5, 6]])
    model = fd.combine(contrast, *(fd.wrap(module, differentiable=True) for module in modules))
    start, weights = fd.init(model, [[3, 4]], max_new_tokens=3), [each.lm_head.weight for each in modules]
    plain = contrast(*(module(ids).logits[0, 1:-1] for module in modules)).log_softmax(-1)[range(2), ids[0, 2:]].sum()
    expected = torch.autograd.grad(plain, weights)
    for ours in (fd.token_logprobs(model, fd.append(start, [[5, 6]])), fd.score(model, start, [[5, 6]])):
        torch.testing.assert_close(torch.autograd.grad(ours.sum(), weights), expected, atol=1e-4, rtol=1e-4)


def test_encoder_outputs_of_the_user_or_of_one_member_serve():
    both, encoded = pair("t5+t5"), torch.randn(1, 3, WIDTH).double()
    for inputs in ({"encoder_outputs": encoded}, {"input_ids": [[3, 4]]}):
        states = [fd.init(each.model, **inputs, max_new_tokens=2) for each in both.members]
        logits = contrast(*(fd.forward(each.model, own).logits for each, own in zip(both.members, states, strict=True)))
        assert_close(fd.forward(both.model, states[0]).logits, logits)
        assert_close(fd.token_logprobs(both.model, fd.append(states[0], [7]))[:, 0], logits.log_softmax(-1)[:, 7])


def test_what_cannot_be_combined_is_refused():
    llama = family("llama").model
    for arguments, cause in [
        ((contrast, llama, counter()), "vocabulary size"),
        ((contrast, llama, family("t5").model), "is_encoder_decoder"),
        ((contrast, family("t5").model, family("whisper").model), "same input"),
        ((contrast, llama, family("llama").module), "fd.wrap"),
        ((contrast, llama), "logits of 1 models"),
        ((llama, llama), "a function"),
        ((contrast,), "one or more"),
    ]:
        with pytest.raises(fd.DecodeError, match=cause):
            fd.combine(*arguments)
    with pytest.raises(fd.DecodeError, match=rf"`rule`.*\[1, {VOCAB}\]"):
        fd.generate(fd.combine(lambda *logits: torch.stack(logits), llama, llama), [[3]], max_new_tokens=1)
    llava = family("llava")
    with pytest.raises(fd.DecodeError, match="pixel_values"):
        fd.init(fd.combine(contrast, llava.model, llama), **llava.batch(llava.rows([2])), max_new_tokens=1)
