"""What a graph holds under `compile=True`. The stand-in cannot be compiled, so this runs it on the CPU, uncaptured."""

import pytest
import torch
from torch._dynamo.utils import counters

import fdecode as fd
from fdecode.core.cache.pool import Pool
from fdecode.core.forward.capability import capability_of
from fdecode.core.forward.packed.batch import trial_batch
from fdecode.core.forward.packed.runner import ModuleRunner
from fdecode.core.forward.packed.triton_attention import addresses_of, plan_for
from fdecode.core.kernels.spans import SPAN
from fdecode.hf.tuning import graphs
from fdecode.tuning.graphs.graph import Extras, Tables
from fdecode.tuning.graphs.states import FixedStates
from tests.support.adapters import adapted
from tests.support.kernels import interpreted
from tests.tuning.support import in_float32

MODULES = {name: lambda name=name: in_float32(name).module for name in ("llama", "gemma3", "gpt2", "mixtral")}
MODULES["LoRA"] = lambda: adapted().float().eval()
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "backend"), [("llama", "aot_eager"), *(pytest.param(name, "inductor", marks=SLOW) for name in MODULES)]
)
@torch.no_grad()
def test_blocks_of_one_kind_share_two_programs_which_give_the_modules_logits(name, backend, monkeypatch):
    interpreted(torch.compiler.reset())
    import fdecode.core.kernels.triton.attention  # noqa: F401

    if backend != "inductor":  # which takes the most time by far
        compiled = torch.compile(graphs._own_forward, dynamic=True, fullgraph=True, backend=backend)
        monkeypatch.setattr(graphs, "_compiled", lambda: compiled)
    model = fd.wrap(MODULES[name]())
    forward, before = graphs.GraphForward(model.fn, {}), counters["stats"]["unique_graphs"]
    for tokens, room in ((1, 2), (2, 4), (3, 8), (1, 4)):
        batch = trial_batch(pool := Pool(), [tokens], [5, 6, 7][:tokens], model.signature.position_offset)
        expected = ModuleRunner(model, capability_of(model)).run(batch._replace(records=True, layers=(1, -1)))
        stored, numbers = [each.clone() for each in pool.buffers.values()], plan_for(batch.segments, 8, batch.slots)[0]
        plan = torch.nn.functional.pad(torch.from_numpy(numbers), (0, room * SPAN - len(numbers)))
        addresses = torch.from_numpy(addresses_of([*pool.buffers.values()])).view(-1, 4)
        tables = Tables({layer: each.detach() for layer, each in enumerate(addresses)}, plan, FixedStates({}))
        inputs = {"input_ids": torch.tensor(batch.ids), "position_ids": torch.tensor(batch.positions)}
        for fused in (False, True):
            [each.zero_() for each in pool.buffers.values()]
            ours = forward(inputs, tables, fused=fused, extras=Extras(layers=(1, -1) if tokens > 1 else ()))
            torch.testing.assert_close(ours.logits, expected.logits, atol=1e-4, rtol=0)
            torch.testing.assert_close(ours.hidden_states, expected.hidden_states * (tokens > 1), atol=1e-3, rtol=0)
            torch.testing.assert_close(
                [each[:, batch.slots] for each in pool.buffers.values()], [each[:, batch.slots] for each in stored]
            )
    assert counters["stats"]["unique_graphs"] - before == (4 if name == "gemma3" else 2)  # it has two kinds
