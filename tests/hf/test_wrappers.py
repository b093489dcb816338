"""Models inside the wrappers of training, and with weights that accelerate moves."""

import accelerate
import peft
import pytest
import torch
from torch import distributed
from torch.nn.parallel import DataParallel, DistributedDataParallel

import fdecode as fd
from tests.support.families import EOS, Row, assert_close, build, sensitive
from tests.support.loops import LOOPS
from tests.support.spies import tokens_run

PROMPTS = [[3, 4, 5], [6]]


@pytest.fixture
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def decoded(model, loop="greedy"):
    return fd.completions(LOOPS[loop](model, fd.init(model, PROMPTS, max_new_tokens=3, eos_token_id=[], seed=0)))


def with_lora(module, **options):
    return peft.get_peft_model(module, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), **options)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    "around",
    [
        DistributedDataParallel,
        DataParallel,
        lambda module: with_lora(module, mixed=True),
        lambda module: DistributedDataParallel(with_lora(module)),
    ],
)
def test_a_wrapped_model_is_served_as_the_model_itself(around):
    tiny = build("llama")
    model = fd.wrap(around(tiny.module).eval())
    with tokens_run(tiny.module) as counts:
        ours = decoded(model)
    assert ours == [tiny.greedy(Row(prompt), 3) for prompt in PROMPTS]
    assert counts == [4, 2, 2]
    assert model.special_tokens.eos.tolist() == [EOS]


@pytest.mark.usefixtures("one_rank")
def test_gradients_go_through_ddp_so_that_it_can_average_them():
    tiny, reduced = build("llama"), []
    parallel = DistributedDataParallel(tiny.module)

    def note(_, bucket):
        reduced.append(bucket.index())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    parallel.register_comm_hook(None, note)
    model = fd.wrap(parallel)
    rollouts = LOOPS["greedy"](model, fd.init(model, PROMPTS, max_new_tokens=3))
    fd.token_logprobs(model, rollouts).sum().backward()
    assert reduced == [0]


@pytest.mark.parametrize(("name", "loop"), [("llama", "sampled"), ("llama", "beams"), ("t5", "greedy")])
def test_offloaded_weights_are_served(name, loop, tmp_path):
    tiny = build(name)
    tiny.module.save_pretrained(tmp_path / "model")
    offloaded = type(tiny.module).from_pretrained(
        tmp_path / "model", device_map="auto", max_memory={"cpu": 1}, offload_folder=tmp_path / "offloaded"
    )
    assert next(offloaded.parameters()).is_meta
    assert decoded(fd.wrap(offloaded), loop) == decoded(tiny.model, loop)


def test_a_model_that_is_partly_offloaded_has_the_same_weights_until_the_rest_change(tmp_path):
    tiny = build("llama")
    start = fd.init(tiny.model, PROMPTS, max_new_tokens=3)
    fd.save_state(tiny.model, start, tmp_path / "state")
    accelerate.cpu_offload(tiny.module.model.layers[0])
    state = fd.greedy_step(tiny.model, fd.load_state(tiny.model, tmp_path / "state"))
    assert_close(fd.forward(fd.wrap(tiny.module), state).logits[0], tiny.oracle(Row(state.ids[0].tolist())))
    tiny.module.model.norm.weight = torch.nn.Parameter(2 * tiny.module.model.norm.weight)
    with pytest.raises(fd.DecodeError, match="other weights"):
        fd.forward(tiny.model, state)


def test_params_are_used_under_accelerates_hooks_or_refused():
    tiny, other = build("llama"), sensitive(build("llama").module, seed=1)
    accelerate.hooks.attach_align_device_hook(tiny.module, execution_device="cpu")
    model = fd.wrap(tiny.module, params=dict(other.named_parameters()))
    logits = fd.forward(model, fd.init(model, PROMPTS[:1], max_new_tokens=1)).logits
    assert_close(logits, other(torch.tensor(PROMPTS[:1])).logits[:, -1])
    with pytest.raises(fd.DecodeError, match="`params"):
        fd.wrap(accelerate.cpu_offload(build("llama").module), params=dict(other.named_parameters()))
