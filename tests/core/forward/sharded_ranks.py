"""What each of two ranks runs for test_synced.py. Every case must give the tokens of an unsharded model."""

import os
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import fdecode as fd
from tests.support import families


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
    for check in (through_generate, in_own_loops, forks_under_fully_shard, under_tensor_parallelism, after_mistakes):
        for case in check(distributed.get_rank()):
            print(f"<{distributed.get_rank()} {case}>", flush=True)
    distributed.barrier()
    os._exit(0)  # FSDP keeps gloo's threads alive, and they sometimes abort the interpreter as it shuts down
