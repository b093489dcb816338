"""What each of two ranks runs for test_synced.py. Every case must give the tokens of an unsharded model."""

import os
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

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
    for check in (through_generate, in_own_loops, after_mistakes):
        for case in check(distributed.get_rank()):
            print(f"<{distributed.get_rank()} {case}>", flush=True)
    distributed.barrier()
    os._exit(0)  # FSDP keeps gloo's threads alive, and they sometimes abort the interpreter as it shuts down
