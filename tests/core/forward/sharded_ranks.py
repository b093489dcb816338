"""What each of two ranks runs for test_synced.py. Every case must give the tokens of an unsharded model."""

import copy
import os
import sys
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import fdecode as fd
from fdecode.hf.cache.recurrent import KEEPS_HISTORY
from tests.support import families
from tests.support.adapters import adapted


def sharded(name, seed=0):
    """The family, whose model is whole, and a sharded model with the same weights."""
    module, mesh = families.build(name, seed).module, init_device_mesh("cpu", (2,))
    for layer in list(module.modules()):
        if type(layer).__name__.endswith(("DecoderLayer", "EncoderLayer")):
            fully_shard(layer, mesh=mesh)
    if name == "llama":
        fully_shard(module, mesh=mesh)
    return families.build(name, seed), fd.wrap(module)


def through_generate(rank):
    (whole, model), (whole_draft, draft) = sharded("llama"), sharded("llama", seed=1)
    inputs = whole.batch(whole.rows([3, 5], seed=rank)) | {"max_new_tokens": [[2, 3], [9, 5]][rank], "eos_token_id": []}
    cases = {
        "greedy": ({"synced_gpus": True}, {}),
        "by default": ({}, {}),
        "beams": ({"synced_gpus": True}, {"num_beams": 3}),
        "lookup": ({"synced_gpus": True, "prompt_lookup_num_tokens": 3}, {}),
        "sharded draft": ({"synced_gpus": True, "assistant_model": draft}, {}),
    }
    for case, (ours, both) in cases.items():
        expected = fd.generate(whole.model, **inputs, **both)
        assert torch.equal(fd.generate(model, **inputs, **ours, **both), expected), case
        yield case
    pair, expected = fd.combine(torch.add, model, draft), fd.combine(torch.add, whole.model, whole_draft.model)
    assert torch.equal(fd.generate(pair, **inputs), fd.generate(expected, **inputs))


def in_own_loops(rank):
    for name in ("llama", "whisper"):
        whole, model = sharded(name)

        def decode(model, count, whole=whole):
            rows = whole.rows([2, 4, 3][:count])
            states = (fd.init(model, **whole.batch([row]), max_new_tokens=4, seed=0) for row in rows)
            return [fd.completions(fd.run(partial(fd.sample_step, model), state)) for state in states]

        for counts in ([1, 3], [2, 0]):
            with fd.synced(model) as voting:
                assert decode(voting, counts[rank]) == decode(whole.model, counts[rank])
        yield name


def forked(model, prompt):
    """Forks of a prompt after a few steps, and then the logits of unlike states from one `forward_all`."""
    root = fd.forward(model, fd.init(model, [prompt], max_new_tokens=9, eos_token_id=[], seed=0))
    forks = fd.select_rows(root, [0, 0, 0])
    for _ in range(3):
        forks = fd.sample_step(model, forks)
    unlike = [
        fd.rewind(forks, [0, 2, 1]),
        fd.append(root, [[4, 5, 6]]),
        fd.init(model, [[7], [8, 9]], max_new_tokens=1),
    ]
    with fd.extend.count_calls() as counts:
        logits = torch.cat([state.logits for state in fd.forward_all(model, unlike)])
    with torch.no_grad():
        return (
            forks.new_ids,
            logits,
            fd.score(model, root, [[3, 4], [5]]),
            fd.token_logprobs(model, forks),
        ), counts.calls


def forks_under_fully_shard(rank):
    (whole, model), prompt = sharded("llama"), [3, 4, 5] * (12 + rank)
    with fd.synced(model) as voting:
        ours = forked(voting, prompt)[0]
    torch.testing.assert_close(ours, forked(whole.model, prompt)[0], atol=1e-4, rtol=0)
    yield "forks"


@contextmanager
def gathers():
    """A list with an entry for each time that some unit's weights are gathered."""
    gather = _fsdp_param_group.foreach_all_gather
    with mock.patch.object(_fsdp_param_group, "foreach_all_gather", side_effect=gather) as counting:
        yield counting.call_args_list


def gathered_once(rank):
    whole, model = sharded("llama")
    prompts = [[3, 4, 5] * (2 + rank)] * 3

    def rollout(model):
        state = fd.init(model, prompts, max_new_tokens=3 + 2 * rank, seed=rank, eos_token_id=[])
        return fd.completions(fd.run(partial(fd.sample_step, model), state))

    assert fd.explain(model).packed
    # Each of the two layers is gathered for each of the five calls. The root stays gathered by itself.
    for gather, expected in ((None, 3), (False, 11), (rank == 0, 11), (True, 3)):
        model.parts.module.reshard()
        with gathers() as calls, fd.extend.count_calls() as counts, fd.synced(model, gather=gather) as voting:
            ours = rollout(voting)
        assert ours == rollout(whole.model) and len(calls) == expected, (gather, len(calls))
        assert counts.tokens <= len(prompts[0]) + 3 * (2 + 2 * rank)
    assert all(isinstance(each, DTensor) for each in model.parts.module.parameters())
    yield "gathered once"


UNITS = {
    "layers and root": lambda module: [
        *(each for each in module.modules() if "DecoderLayer" in type(each).__name__),
        module,
    ],
    "the root alone": lambda module: [module],
    "each part": lambda module: [module.model.embed_tokens, *module.model.layers, module.lm_head, module.model, module],
    "a group": lambda module: [*module.model.layers, [module.model.norm, module.lm_head], module],
}


def spread(module, way):
    if way.startswith("DDP"):
        return DistributedDataParallel(module, static_graph=way == "DDP, static")
    for unit in UNITS[way](module):
        fully_shard(unit, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    return module


def trained(rank):
    """Two steps, in which the ranks have unlike numbers of slices and then one has no tokens, against one process."""
    tied = families.causal("llama", **families.LLAMA, tie_word_embeddings=True)
    cases = [("llama", None, way) for way in (*UNITS, "DDP", "DDP, static")]
    cases += [
        ("llama", tied, "layers and root"),
        *((name, None, "layers and root") for name in ("mixtral", "lfm2", "LoRA", "llava")),
    ]
    for name, builder, way in cases:
        whole, module = (
            adapted() if name == "LoRA" else families.build(name, builder=builder).module for _ in range(2)
        )
        if name != "llama":
            module.train().gradient_checkpointing_enable()
        models = fd.wrap(spread(module, way)), fd.wrap(whole)
        optimizers = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in (module, whole)]
        for budgets in ([3, 50], [4, 0]):
            states = [rolled_out(models[1], own, budget) for own, budget in enumerate(budgets)]
            with fd.synced(models[0]) as voting:
                assert fd.completions(rolled_out(voting, rank, budgets[rank])) == fd.completions(states[rank])
            with fd.extend.count_calls() as counts:
                loss_of(models[0], states[rank]).backward()
            is_padded = name == "llava" or (name == "lfm2" and not KEEPS_HISTORY)
            assert counts.calls == 1 and (is_padded or counts.tokens <= 12 + 3 * budgets[rank]), (name, way)
            sum(loss_of(models[1], state) / 2 for state in states).backward()
            for ours, expected in zip(module.parameters(), whole.parameters(), strict=True):
                if expected.grad is not None:
                    families.assert_close(getattr(ours.grad, "full_tensor", ours.grad.clone)(), expected.grad)
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
    yield "trained"


def in_mixed_precision(rank):
    module = families.build("llama").module.float()
    for unit in UNITS["a group"](module):
        fully_shard(unit, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model = fd.optimize(fd.wrap(module), live=True)
    with fd.synced(model) as voting:  # the rank that is done first waits with its training pass
        state = rolled_out(voting, rank, 3 + rank)
        (ours := fd.token_logprobs(voting, state)).sum().backward()
    assert fd.explain(model).packed
    torch.testing.assert_close(ours, state.record.processed_logprobs, atol=0.1, rtol=0)
    assert all(each.grad.dtype is torch.float32 and each.grad.full_tensor().any() for each in module.parameters())
    yield "mixed precision"


def rolled_out(model, seed, budget):
    record = ["support", *["experts"] * ("Mixtral" in repr(model))]
    prompt, media = [3 + seed, 4, 5] * 4, {}
    if "Llava" in repr(model):
        prompt[:4], media = [families.IMAGE] * 4, {"pixel_values": torch.full((3, 3, 4, 4), seed + 0.5).double()}
    state = fd.init(model, [prompt] * 3, **media, max_new_tokens=budget, seed=seed, eos_token_id=[], record=record)
    return fd.run(
        partial(fd.sample_step, model, process=fd.chain(fd.top_p(0.9), fd.suppress_tokens([families.IMAGE]))), state
    )


def loss_of(model, state):
    return fd.map_tokens(lambda own: fd.entropy(own.logits) + own.hidden.mean(1), state, model).sum()


def without_a_block(rank):
    """Ranks that take equally many steps make equally many calls, whatever their rows, and see an update."""
    long = families.build(
        "llama", builder=families.causal("llama", **families.LLAMA | {"max_position_embeddings": 999})
    )
    expected, model = fd.wrap(copy.deepcopy(long.module)), fd.wrap(spread(long.module, "layers and root"))
    states = [fd.init(each, [[3, 4] * [2, 300][rank]], max_new_tokens=[1, 3][rank]) for each in (model, expected)]
    for _ in range(3):
        states = [fd.greedy_step(*pair) for pair in zip((model, expected), states, strict=True)]
    assert fd.completions(states[0]) == fd.completions(states[1])
    shards = list(long.module.parameters())
    with fd.synced(model) as voting, torch.no_grad():
        fd.generate(voting, [[5]], max_new_tokens=2)
        for each in (*shards, *expected.parts.module.parameters()):
            each.neg_()
        assert torch.equal(*(fd.generate(each, [[5]], max_new_tokens=4) for each in (voting, expected)))
    yield "no block"


def under_tensor_parallelism(rank):
    """Both ranks run the same program, each on its own half of the heads."""
    whole = fd.wrap(AutoModelForCausalLM.from_pretrained(sys.argv[1]))
    module = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=DistributedConfig(tp_size=2))
    assert module.model.layers[0].self_attn.k_proj.weight.to_local().shape == (8, families.WIDTH)
    model, prompt = fd.wrap(module), [3, 4, 5] * 12
    ours, calls = forked(model, prompt)
    torch.testing.assert_close(ours, forked(whole, prompt)[0], atol=1e-4, rtol=0)
    assert calls == 1
    beams = [fd.generate(each, [[5, 6]], num_beams=3, max_new_tokens=5) for each in (model, whole)]
    assert torch.equal(*beams)
    yield "tensor parallel"


def after_mistakes(rank):
    whole, model = sharded("llama")
    try:
        with fd.synced(model) as voting:
            ids = fd.generate(voting, [[5, 6], [5, 999]][rank], max_new_tokens=4)
        assert rank == 0 and torch.equal(ids, fd.generate(whole.model, [5, 6], max_new_tokens=4))
    except fd.DecodeError as error:
        assert rank == 1 and "999" in str(error)
    with pytest.raises(fd.DecodeError, match="has ended"):
        fd.generate(voting, [5])
    with fd.synced(model), pytest.raises(fd.DecodeError, match="already"), fd.synced(model):
        pass
    yield "mistakes"


if __name__ == "__main__":
    distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
    checks = {
        "decoding": (through_generate, in_own_loops, forks_under_fully_shard, under_tensor_parallelism, after_mistakes),
        "training": (gathered_once, trained, without_a_block, in_mixed_precision),
    }
    for check in checks[sys.argv[2]]:
        for case in check(distributed.get_rank()):
            print(f"<{distributed.get_rank()} {case}>", flush=True)
    distributed.barrier()
    os._exit(0)  # FSDP keeps gloo's threads alive, and they sometimes abort the interpreter as it shuts down
