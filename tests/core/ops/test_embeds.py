"""Tokens that are appended with embeddings. The walks of the law tests mix them with all other functions."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fdecode as fd
from tests.support.families import LLAMA, VOCAB, WIDTH, assert_close, build, causal, family, sensitive
from tests.support.loops import LOOPS
from tests.support.spies import tokens_run
from tests.support.toys import counter

PROMPT = [3, 4, 5]


def uncached(module, *parts):
    """The logits at each place of ids and vectors."""
    embed = module.get_input_embeddings()
    row = torch.cat([embed(torch.tensor(part)) if isinstance(part, list) else part for part in parts])
    return module(inputs_embeds=row[None]).logits[0]


def start(model, rows=1, **options):
    return fd.init(model, [PROMPT] * rows, **{"max_new_tokens": 6, "eos_token_id": [], "seed": 0} | options)


@pytest.mark.parametrize("prepare", [fd.wrap, fd.optimize])
def test_soft_tokens_are_fed_and_their_ids_stay(prepare):
    module = build("llama").module.float()
    model, soft = prepare(fd.wrap(module)), torch.randn(2, WIDTH)
    state = fd.forward(model, start(model))
    for vector in soft.double():  # in any float type
        state = fd.forward(model, fd.append(state, [7], embeds=vector[None]))
    assert_close(state.logits[0], uncached(module, PROMPT, soft)[-1])
    assert fd.completions(state) == fd.last_tokens(state, 2).tolist() == [[7, 7]]
    later = fd.next_turn(fd.without_cache(fd.append(state, [8])), [[9]], max_new_tokens=1)
    assert_close(fd.forward(model, later).logits[0], uncached(module, PROMPT, soft, [8, 9])[-1])
    assert fd.last_tokens(later, 5).tolist() == [[5, 7, 7, 8, 9]]


def test_they_follow_a_prompt_of_embeddings():
    tiny, (prompt, soft) = family("gpt2"), torch.randn(2, 1, 3, WIDTH).double()
    state = fd.append(fd.init(tiny.model, inputs_embeds=prompt, max_new_tokens=5), [6])
    state = fd.next_turn(fd.append(state, [[7, 7, 7]], embeds=soft, mask=[[1, 0, 1]]), [[8]], max_new_tokens=1)
    expected = uncached(tiny.module, prompt[0], [6], soft[0, ::2], [8])[-1]
    assert_close(fd.forward(tiny.model, state).logits[0], expected)


def test_rows_share_a_token_only_if_its_embedding_is_the_same():
    tiny, soft = family("llama"), torch.randn(2, WIDTH).double()
    base = fd.forward(tiny.model, start(tiny.model, 3))
    forks = fd.append(base, [7] * 3, embeds=soft[[0, 1, 0]])
    with tokens_run(tiny.module) as counts:
        ran = fd.forward(tiny.model, forks)
        fd.forward(tiny.model, fd.with_cache(fd.without_cache(fd.append(forks, [8] * 3)), ran))
        plain = fd.forward(tiny.model, fd.with_cache(fd.append(start(tiny.model), [[7, 8]]), ran))
    assert counts[1:] == [2, 2]
    assert_close(ran.logits[1], uncached(tiny.module, PROMPT, soft[1:])[-1])
    assert_close(plain.logits[0], uncached(tiny.module, PROMPT, [7, 8])[-1])


@pytest.mark.parametrize("other", [None, torch.ones(1, WIDTH)])
def test_another_completion_keeps_no_cache_of_other_embeddings(other):
    tiny = family("llama")
    old = fd.forward(tiny.model, fd.append(fd.append(start(tiny.model), [7], embeds=torch.randn(1, WIDTH)), [8]))
    new = fd.append(fd.append(start(tiny.model), [7], embeds=other), [8])
    swapped = fd.extend.with_completion(old, fd.extend.completion_of(new))
    assert_close(fd.forward(tiny.model, swapped).logits, fd.forward(tiny.model, new).logits)


@pytest.mark.parametrize("loop", LOOPS)
def test_every_search_goes_on_from_them(loop):
    tiny, soft = family("llama"), torch.randn(2, WIDTH).double()
    state = fd.append(fd.forward(tiny.model, start(tiny.model, 2, record="logprobs")), [7, 7], embeds=soft)
    done = LOOPS[loop](tiny.model, state)
    for row, tokens in enumerate(fd.completions(done)):
        logits = uncached(tiny.module, PROMPT, soft[[row * 2 // done.batch_size]], tokens[1:])[2:-1]
        expected = logits.log_softmax(-1)[range(6), tokens]
        assert_close(done.record.raw_logprobs[row], expected)
        assert_close(fd.token_logprobs(tiny.model, done)[row], expected)


@pytest.mark.parametrize("differentiable", [False, True])
def test_each_row_gets_its_own_gradient(differentiable):
    module, soft = family("llama").module, torch.randn(1, WIDTH).double().repeat(2, 1).requires_grad_()
    model = fd.wrap(module, differentiable=differentiable)
    state = fd.append(fd.forward(model, start(model, 2)), [7, 7], embeds=soft)
    if differentiable:
        ours = fd.forward(model, state).logits.log_softmax(-1)[1, 9]
    else:
        ours = fd.token_logprobs(model, fd.append(state, [9, 9]))[1, 1]
    expected = uncached(module, PROMPT, soft[1:])[-1].log_softmax(-1)[9]
    assert_close(*(torch.autograd.grad(each, soft)[0] for each in (ours, expected)))


def test_what_cannot_be_fed_is_refused():
    model = family("llama").model
    state = start(model)
    for embeds in (torch.zeros(2, WIDTH), torch.zeros(WIDTH), torch.zeros(1, 2, WIDTH), torch.zeros(1, WIDTH).long()):
        with pytest.raises(fd.DecodeError, match=r"`embeds` must be floats of shape \[1, hidden\]"):
            fd.append(state, [7], embeds=embeds)
    narrow, wide = (fd.append(state, [7], embeds=torch.zeros(1, size)) for size in (3, WIDTH))
    with pytest.raises(fd.DecodeError, match="size 3"):
        fd.forward(model, narrow)
    with pytest.raises(fd.DecodeError, match=rf"\[1, {WIDTH}\]"):
        fd.append(wide, [7], embeds=torch.zeros(1, 3))
    with pytest.raises(fd.DecodeError, match="different sizes"):
        fd.concat_rows([narrow, wide])
    with pytest.raises(fd.DecodeError, match="takes no `inputs_embeds`"):
        fd.forward(toy := counter(), fd.append(fd.init(toy, [[0]], max_new_tokens=2), [1], embeds=torch.zeros(1, 3)))


def test_a_model_that_needs_the_ids_too_is_refused():
    sizes = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4, "num_kv_shared_layers": 0}
    config = {**LLAMA, **sizes, "laurel_rank": 2, "activation_sparsity_pattern": [0.0, 0.0]}
    module = sensitive(causal("gemma3n_text", **config)())
    for layer in module.model.layers:
        torch.nn.init.ones_(layer.altup.correct_output_scale)  # or else its inputs for each layer count for nothing
    model = fd.wrap(module)
    with pytest.raises(fd.DecodeError, match="needs the ids"):
        fd.forward(model, fd.append(start(model), [7], embeds=torch.zeros(1, WIDTH)))


def test_a_users_model_mixes_them_with_tokens_if_it_has_an_embed():
    class Sums(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(8, 8)

        def forward(self, ids, positions, mask, cache, inputs_embeds=None):
            return ((self.embed(ids) if inputs_embeds is None else inputs_embeds) * mask[..., None]).cumsum(1), None

    module = Sums()
    model = fd.Model(module, vocab_size=8, embed=module.embed)
    fd.testing.check_model(model)
    state, fast = fd.append(start(model), [7], embeds=torch.ones(1, 8)), fd.optimize(model)
    expected = module.embed(torch.tensor(PROMPT)).sum(0) + 1
    module.embed.weight.data.zero_()
    assert_close(fd.forward(fast, state).logits[0], expected)
    with pytest.raises(fd.DecodeError, match="its `embed`"):
        fd.forward(fd.Model(module, vocab_size=8), state)


def test_a_state_holds_vectors_only_for_the_tokens_that_have_one():
    model = family("llama").model

    def size(**embeds):
        state = fd.append(fd.append(start(model, max_new_tokens=101), [7], **embeds), [[8] * 100])
        return sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))

    assert size(embeds=torch.ones(1, WIDTH).double()) - size() < 3 * WIDTH * 8
