"""On the stand-in as CUDA: Triton's kernels, graphs and live models. Run them alone, as `cases.py`."""

import copy
import gc
import re
import threading
from functools import partial

import pytest
import torch

import fdecode as fd
from bench.gpu import stand_in, waits
from fdecode.hf.cache.recurrent import KEEPS_HISTORY
from tests.cli.support import save_model, status_of
from tests.support import families
from tests.support.drafters import Reader, branching
from tests.support.families import LLAMA, causal
from tests.support.loops import LOOPS, run_together

pytest.importorskip("triton")

from bench.gpu import stand_in_cuda as cuda
from fdecode.core.kernels import trial

DEVICE = stand_in.device()
SMALL = LLAMA | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
PROMPTS = [[3, 4, 5], [6, 7]]


@pytest.fixture(autouse=True)
def _as_cuda():
    with cuda.as_cuda():
        yield


def pair(kind="llama", **settings):
    """A module on the CPU, and its copy on the device."""
    module = families.build("llama", builder=causal(kind, **SMALL | settings)).module.float()
    return module, copy.deepcopy(module).to(DEVICE)


def start(model, prompts=PROMPTS, tokens=3, **options):
    return fd.init(model, prompts, max_new_tokens=tokens, **{"eos_token_id": [], "seed": 0} | options)


def decoded(model, *arguments, **options):
    return fd.run(partial(fd.greedy_step, model), start(model, *arguments, record="logprobs", **options))


def assert_same(ours, expected, atol=1e-4):
    assert fd.completions(ours) == fd.completions(expected)
    torch.testing.assert_close(ours.record.raw_logprobs.cpu(), expected.record.raw_logprobs.cpu(), atol=atol, rtol=0)


def logits_of(model, state=None):
    return fd.forward(model, state or start(model)).logits.cpu()


def update(*modules):
    """The same step of an optimizer on each."""
    for module in modules:
        trained = [each for each in module.parameters() if each.requires_grad]
        for each in trained:
            each.grad = torch.randn(each.shape, generator=torch.Generator().manual_seed(0)).to(each)
        torch.optim.SGD(trained, lr=0.05, foreach=False).step()


def captured(run):
    graph = cuda.CUDAGraph()
    with cuda.graph(graph, getattr(torch, stand_in.NAME).graph_pool_handle(), cuda.Stream(), "thread_local"):
        return graph, run()


def test_the_stand_ins_graph_replays_on_the_same_memory_and_refuses_what_cuda_would():
    given, count = torch.ones(2).to(DEVICE), torch.zeros(()).to(DEVICE)
    graph, result = captured(lambda: given * 2 + count.add_(1))
    assert result.cpu().isnan().all() and count.item() == 0
    given.fill_(3)
    graph.replay()
    assert result.tolist() == [7, 7]
    for read in (count.item, given.tolist, given.nonzero, lambda: torch.ones(2).to(DEVICE, non_blocking=True)):
        with pytest.raises(RuntimeError, match="cannot hold"):
            captured(read)
    given.data = given.clone()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_wrap_reads_the_cache_with_triton():
    expected, module = pair()
    explanation = fd.explain(model := fd.wrap(module))
    assert (explanation.attention, explanation.fast) == ("Triton", False) and "CUDA graphs" in explanation.reasons[0]
    assert_same(decoded(model), decoded(fd.wrap(expected)))


KINDS = {
    "llama": ("llama", {"num_hidden_layers": 2}),
    "a window and a soft cap": ("gemma2", {"sliding_window": 3, "attn_implementation": "eager"}),
    "experts": ("mixtral", EXPERTS | {"experts_implementation": "eager"}),
    "experts and sinks": ("gpt_oss", EXPERTS | {"sliding_window": 3}),
    "layers that read another's cache": ("gemma4_text", families.SHARED_LAYERS),
    "a dynamic RoPE": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.rotates(1, kind=["experts"])
def test_every_small_call_replays_a_graph_and_gives_the_cpus_tokens(kind):
    expected, module = pair(KINDS[kind][0], **KINDS[kind][1])
    fast = fd.optimize(fd.wrap(module))
    assert fd.explain(fast).fast and "CUDA graphs" in repr(fast) and "no CUDA" not in repr(fast)
    del module
    assert_same(first := decoded(fast), decoded(fd.wrap(expected)))
    first = first.record.raw_logprobs.cpu()  # its pool goes, and the next state has a new one
    with cuda.counting() as counts:
        assert torch.equal(decoded(fast).record.raw_logprobs.cpu(), first)
    assert (counts["replay"], counts["capture"]) == (3, 0)


@pytest.fixture(scope="module")
def models():
    """The CPU's model, and the one with graphs."""
    with cuda.as_cuda():
        expected, module = pair()
        return fd.wrap(expected), fd.optimize(fd.wrap(module))


def test_old_states_stay_good_while_the_pool_grows_and_shrinks_and_other_threads_replay(models):
    expected, fast = models
    old = fd.forward(fast, start(fast))
    logits, (pool,) = old.logits.cpu().clone(), old.cache.kv.stores()
    addresses = {pool.buffers[0].data_ptr()}
    with pool.lease() as lease:
        lease.claim(1000, lambda: 0)
        addresses.add(pool.buffers[0].data_ptr())
        grown = fd.greedy_step(fast, fd.greedy_step(fast, old))
    del lease
    gc.collect()
    assert len(addresses) == 2 and pool.allocator.capacity < 100
    results = [None, None]

    def go_on(index, state):
        with cuda.stream(cuda.Stream()):
            results[index] = fd.run(partial(fd.greedy_step, fast), state)

    with cuda.counting() as counts:
        threads = [threading.Thread(target=go_on, args=each) for each in enumerate([old, grown])]
        [each.start() for each in threads], [each.join() for each in threads]
    assert [fd.completions(each) for each in results] == [fd.completions(decoded(expected))] * 2
    assert torch.equal(old.logits.cpu(), logits) and counts["wait for a stream"] >= 2 * counts["replay"] > 0


RECURRING = {
    "a gated delta net": ("qwen3_5_text", {"num_hidden_layers": 2, **families.DELTA}),
    "a convolution": ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
    "Mamba-2 alone": ("mamba2", {"num_heads": 4, "n_groups": 1, "state_size": 4, "chunk_size": 4}),
}


@pytest.mark.parametrize("kind", RECURRING)
@pytest.mark.rotates(1)
@pytest.mark.skipif(not KEEPS_HISTORY, reason="older recurrent layers are not packed")
def test_a_decode_step_of_recurrent_layers_replays_a_graph_and_keeps_its_checkpoints(kind):
    expected, module = pair(RECURRING[kind][0], **RECURRING[kind][1])
    fast, plain = fd.optimize(fd.wrap(module)), fd.wrap(expected)
    assert fd.explain(fast).fast and "only in a decode step" in fd.explain(fast, start(fast)).reasons[0]

    def forked(model):
        state = fd.select_rows(fd.rewind(decoded(model, tokens=[3, 2]), 1), [1, 0, 1])
        return fd.forward(model, fd.append(fd.next_turn(state, [[]] * 3, max_new_tokens=2), [8, 9, 10]))

    torch.testing.assert_close(forked(fast).logits.cpu(), forked(plain).logits, atol=1e-4, rtol=0)
    assert_same(decoded(fast), decoded(plain))  # wider buffers have taken the place of those of two rows
    with cuda.counting() as counts:
        assert_same(decoded(fast), decoded(plain))
    assert (counts["replay"], counts["capture"]) == (2, 0)


def test_latent_attention_has_our_kernel_and_says_why_it_has_no_graphs():
    expected = families.build("deepseek_v3").module.float()
    model = fd.optimize(fd.wrap(copy.deepcopy(expected).to(DEVICE)))
    explanation = fd.explain(model)
    assert (explanation.attention, explanation.fast) == ("Triton", False) and "latent" in explanation.reasons[0]
    assert_same(decoded(model), decoded(fd.wrap(expected)))


def test_the_logits_of_one_replay_outlive_the_next(models):
    expected, ours = (fd.forward(model, start(model, [[3], [4]]), chunk=1).logits.cpu() for model in models)
    torch.testing.assert_close(ours, expected)


def test_a_draft_check_is_one_replay(models):
    states = [fd.forward(model, start(model)) for model in models]
    expected, _ = (fd.forward_each(model, state, [[8, 9], [9, 8]]) for model, state in zip(models, states, strict=True))
    with cuda.counting() as counts:
        ours = fd.forward_each(models[1], states[1], [[8, 9], [9, 8]])
    assert counts["replay"] == 1
    torch.testing.assert_close([each.logits.cpu() for each in ours], [each.logits for each in expected])


@pytest.mark.parametrize("ending", ["an eos", "a budget", "a failure"])
def test_run_queues_the_next_step_before_it_waits_and_ends_rows_as_the_cpu_does(models, ending):
    eos = fd.completions(decoded(models[0], tokens=2))[0][1:] if ending == "an eos" else []

    def finished(model):
        state = start(model, tokens=[2 if ending == "a budget" else 4, 4], eos_token_id=eos, record="logprobs")
        fails = fd.extend.to_device([[ending == "a failure"], [False]], model.device)
        step = partial(
            fd.greedy_step,
            model,
            process=lambda logits, state: logits.masked_fill(fails & (state.new_length[:, None] == 1), torch.nan),
        )
        try:
            return fd.run(step, state)
        except fd.DecodeError as error:
            return error.state

    expected, _ = map(finished, models)
    begun = len(cuda.log)
    with fd.extend.count_calls() as counts:
        ours = finished(models[1])
    assert [each for each in cuda.log[begun:] if "stream" not in each] == [
        "replay",
        *["replay", "wait for an event"] * 3,
    ]
    # The prompts and three steps, of which the second has the ended row too, unless its budget told of its end.
    assert counts.tokens == 5 + 2 + (1 if ending == "a budget" else 2) + 1
    for name in ("new_ids", "finish_reason"):
        assert getattr(ours, name).tolist() == getattr(expected, name).tolist()
    assert fd.extend.cached_length(ours).tolist() == fd.extend.cached_length(expected).tolist()
    if ending != "a failure":  # the cache of a row that has ended is still good
        pairs = zip(models, (expected, ours), strict=True)
        torch.testing.assert_close(
            *(logits_of(model, fd.next_turn(each, [[9], [9]], max_new_tokens=1)) for model, each in pairs)
        )


def test_running_ahead_gives_way_if_its_guess_was_wrong(models):
    state = fd.append(fd.forward(models[1], start(models[1])), [[8, 9], [9, 8]])
    assert fd.extend.forward_ahead(models[1], state) is state
    torch.testing.assert_close(
        logits_of(models[1], state), logits_of(models[0], fd.append(start(models[0]), [[8, 9], [9, 8]]))
    )


def test_rows_that_stay_the_same_do_not_stop_running_ahead_and_are_stored_once(models):
    prompts, lengths = [[3, 4], [3, 4], [5, 6], [7, 8]], []
    for model in models:
        decoded(model, prompts)
        with cuda.counting() as counts:
            state = decoded(model, prompts)
        lengths.append((fd.completions(state), len({*state.cache.kv.table.ravel()})))
    assert lengths[0] == lengths[1] and counts["wait for an event"] == 2


def test_a_loop_may_update_the_weights_at_its_last_state():
    module = pair()[1]
    live = fd.optimize(fd.wrap(module), live=True)
    eos = fd.completions(decoded(live, PROMPTS[:1], tokens=1))[0]
    for _ in fd.iterate(partial(fd.greedy_step, live), start(live, PROMPTS[:1], eos_token_id=eos)):
        update(module)


def test_a_pool_that_grows_gives_its_old_buffers_back_as_it_goes(models, monkeypatch):
    (pool,) = (state := fd.forward(models[1], start(models[1]))).cache.kv.stores()
    monkeypatch.setattr("fdecode.core.cache.pool._MOST_IDLE", pool.buffers[0].nbytes)
    with cuda.counting() as counts, pool.lease() as lease:
        lease.claim(1000, lambda: 0)
    assert counts["empty the cache"] == len(pool.buffers) and state.cache is not None


def test_a_window_is_captured_with_the_gpu_as_the_default_device():
    model = fd.wrap(pair("mistral", sliding_window=3)[1])
    with DEVICE:
        assert fd.explain(fd.optimize(model)).fast


def test_the_engine_works_on_the_stream_of_its_block(models):
    seen = []

    def step(state):
        seen.append(cuda.current_stream())
        return fd.append(state, [5])

    with cuda.stream(own := cuda.Stream()):
        run_together(models[1], [start(models[1], PROMPTS[:1], tokens=1)], [step])
    assert seen == [own]


def test_the_engine_runs_ahead_too(models):
    expected, fast = models
    with cuda.counting() as counts:
        results, _ = run_together(fast, [start(fast, [each], tokens=3 + len(each)) for each in PROMPTS])
    assert [fd.completions(each)[0] for each in results] == fd.completions(decoded(expected, tokens=[6, 5]))
    assert counts["wait for an event"] >= 3


def test_a_step_with_graphs_waits_once(models):
    step = partial(fd.sample_step, models[1], process=fd.top_p(0.9))
    _, short, long = (waits.count_waits(DEVICE, partial(fd.run, step, start(models[1], tokens=n))) for n in (2, 2, 4))
    assert long - short == 2


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_a_live_model_follows_updates_with_no_new_capture(dtype):
    expected, module = pair()
    live = fd.optimize(fd.wrap(module), live=True, dtype=dtype)
    old, before = fd.forward(live, start(live)), logits_of(fd.wrap(expected))
    update(expected, module)
    with cuda.counting() as counts:
        ours = logits_of(live)
    assert (counts["replay"], counts["capture"]) == (1, 0) and (ours - before).abs().max() > 0.2
    torch.testing.assert_close(ours, logits_of(fd.wrap(expected)), atol=1e-4 if dtype is None else 0.05, rtol=0)
    with pytest.raises(fd.DecodeError, match="updated"):
        fd.greedy_step(live, old)


def test_a_live_model_reads_the_weights_in_place_and_follows_them_when_they_move():
    expected, module = pair()
    live = fd.optimize(fd.wrap(module.train()), live=True)
    logits_of(live)
    for change in (lambda weight: weight.data.mul_(2), lambda weight: setattr(weight, "data", weight.data * -1)):
        for each in (expected, module):
            change(each.lm_head.weight)
        torch.testing.assert_close(logits_of(live), logits_of(fd.wrap(expected)))
    assert fd.explain(live).fast


def test_a_live_model_follows_its_adapters():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], r=2, init_lora_weights=False)
    expected = peft.get_peft_model(pair()[0], config).eval()
    module = copy.deepcopy(expected).to(DEVICE)
    live, plain = fd.optimize(fd.wrap(module), live=True), fd.wrap(expected)
    logits_of(live)
    update(expected, module)
    with cuda.counting() as counts:
        torch.testing.assert_close(logits_of(live), logits_of(plain))
    assert (counts["replay"], counts["capture"]) == (1, 0)
    with module.disable_adapter(), expected.disable_adapter():
        torch.testing.assert_close(logits_of(live), logits_of(plain))
    torch.testing.assert_close(logits_of(live), logits_of(plain))


def test_under_autocast_a_graph_casts_the_weights_as_they_are_now():
    expected, module = pair()
    live = fd.optimize(fd.wrap(module), live=True)
    outside = [fd.greedy_step(model, start(model)) for model in (live, fd.wrap(expected))]
    with torch.autocast(DEVICE.type, torch.float16):
        ours = logits_of(live, outside[0])  # its pool is of float32
    torch.testing.assert_close(ours, logits_of(fd.wrap(expected), outside[1]), atol=0.05, rtol=0)
    for _ in range(2):
        with torch.autocast(DEVICE.type, torch.float16), cuda.counting() as counts:
            torch.testing.assert_close(logits_of(live), logits_of(fd.wrap(expected)), atol=0.05, rtol=0)
        update(expected, module)
    assert (counts["replay"], counts["capture"]) == (1, 0)


class Reading(torch.nn.Module):
    def forward(self, inputs):
        return inputs * float(inputs.max() != 7)


class Masking(torch.nn.Module):
    def forward(self, inputs):
        inputs[inputs > 0.5] = 0
        return inputs


def test_filling_by_a_mask_is_captured():
    expected, module = pair()
    for each in (expected, module):
        each.model.norm = torch.nn.Sequential(each.model.norm, Masking())
    torch.testing.assert_close(logits_of(fast := fd.optimize(fd.wrap(module))), logits_of(fd.wrap(expected)))
    assert fd.explain(fast).fast


class Counting(torch.nn.Module):
    """It takes more from the number of tokens than a graph's padding allows."""

    def forward(self, inputs):
        return inputs * (1.1 if inputs.shape[1] == 6 else 1)


@pytest.mark.parametrize(
    ("layer", "reason"), [(Reading, "moves values between the GPU and the host"), (Counting, "gave other logits")]
)
def test_a_model_that_a_graph_cannot_hold_runs_its_own_code_and_says_why(layer, reason):
    expected, module = pair()
    module.model.norm = torch.nn.Sequential(module.model.norm, layer())
    with cuda.counting() as counts:
        fast = fd.optimize(fd.wrap(module))
    for _ in range(3):  # a graph gets three batches to agree on
        torch.testing.assert_close(logits_of(fast), logits_of(fd.wrap(expected)))
    assert counts["capture"] == (layer is Counting) and not fd.explain(fast).fast
    assert reason in fd.explain(fast).reasons[0]


def test_hooks_and_records_take_the_models_own_code(models):
    recording = start(models[1], record="hidden_states")
    assert "hidden states" in fd.explain(models[1], recording).reasons[0]
    _, module = pair()
    live, seen = fd.optimize(fd.wrap(module, tokenwise_hooks=True), live=True), []
    with module.model.norm.register_forward_hook(lambda *_: seen.append(1)), cuda.counting() as counts:
        logits_of(live), logits_of(models[1], recording)
        assert seen == [1] and "hooks" in fd.explain(live).reasons[0]
    assert not counts["replay"] and fd.explain(live).fast


def test_fusing_that_fails_leaves_the_graphs(monkeypatch):
    from fdecode.hf.tuning import graphs

    monkeypatch.setattr(graphs, "_compiled", lambda: lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="not fused: capturing it raised ZeroDivisionError"):
        fast = fd.optimize(fd.wrap(pair()[1]), compile=True)
    assert fd.explain(fast).fast and fd.explain(fast).runner == "CUDA graphs"


def test_a_kernel_that_is_wrong_or_missing_steps_aside(monkeypatch):
    from fdecode.core.kernels.triton import attention

    expected, module = pair(head_dim=4)
    monkeypatch.setattr(attention, "attend", lambda queries, *_: queries)
    fast = fd.optimize(fd.wrap(module))
    assert fd.explain(fast).attention.startswith("torch; not Triton, since its trial failed")
    assert "need our Triton attention" in fd.explain(fast).reasons[0]
    assert_same(decoded(fast), decoded(fd.wrap(expected)))
    monkeypatch.setattr(trial.importlib.util, "find_spec", lambda name: None)
    assert fd.explain(fd.wrap(pair(head_dim=2)[1])).attention == "torch; not Triton, since Triton is not installed"


def test_running_out_of_memory_in_a_capture_is_a_clear_error_and_loses_nothing(monkeypatch):
    expected, module = pair()
    fast = fd.optimize(fd.wrap(module))
    state = fd.greedy_step(fast, start(fast, record="logprobs"))

    def no_room(*_):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB.")

    with monkeypatch.context() as patch, pytest.raises(fd.DecodeError, match=r"still good.*2 GiB") as caught:
        patch.setattr(cuda.CUDAGraph, "record", no_room)
        fd.forward(fast, state)
    assert isinstance(caught.value, torch.OutOfMemoryError) and fd.explain(fast).fast
    assert_same(fd.run(partial(fd.greedy_step, fast), state), decoded(fd.wrap(expected)))


def test_a_pass_that_a_graph_hands_on_is_counted_once():
    fast = fd.optimize(fd.wrap(pair()[1]))
    state = fd.without_cache(decoded(fast))
    with fd.extend.count_calls() as counts:
        fd.token_logprobs(fast, state)
    assert counts.calls == 1


PROCESSORS = {
    "none": None,
    "a temperature": fd.temperature([0.3, 2.0, 1.0]),
    "a temperature of 0": fd.temperature([0.0, 2.0, 1.0]),
    "top-k and top-p": fd.chain(fd.top_k([0, 3, 9000]), fd.top_p([0.9, 1.0, 0.0]), fd.temperature(0.7)),
    "typical": fd.typical_p(0.5),
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_sampling_by_kernels_keeps_a_seeds_tokens_and_sorts_nothing(kind, monkeypatch):
    def tokens(device):
        torch.manual_seed(0)
        model = fd.wrap(torch.nn.Embedding(50, 50).to(device))
        return fd.completions(fd.run(partial(fd.sample_step, model, process=PROCESSORS[kind]), start(model, [[1]] * 3)))

    expected, _ = tokens("cpu"), tokens(DEVICE)
    for name in ("sort", "topk", "log_"):
        monkeypatch.setattr(torch.Tensor, name, None)
    assert tokens(DEVICE) == expected


def test_graphs_give_a_drafter_hidden_states_and_check_its_trees():
    expected, module = pair(num_hidden_layers=2)
    fast, plain = fd.optimize(fd.wrap(module)), decoded(fd.wrap(expected), tokens=5)
    on_device = fd.append(start(fast, tokens=5), plain.new_ids.to(DEVICE))
    reader = Reader(branching(on_device, [[], []]), (1, -1))
    with cuda.counting() as counts:
        done = fd.run(partial(fd.assisted_step, fast), fd.assisted_init(start(fast, tokens=5), reader))
    assert fd.completions(done.state) == fd.completions(plain) and done.accepted.tolist() == [3, 3]
    assert counts["replay"] == 4  # each of two graphs is tried first
    reader.check(expected, done, least=2)


def test_graphs_record_experts_and_the_records_add_no_wait():
    expected, module = pair("mixtral", **EXPERTS, experts_implementation="eager")
    fast, both = fd.optimize(fd.wrap(module), live=True), ["experts", "support"]

    def sampled(model, record, tokens=3):
        return fd.run(partial(fd.sample_step, model, process=fd.top_k(5)), start(model, tokens=tokens, record=record))

    def waits_in_a_step(record):
        _, short, long = (waits.count_waits(DEVICE, partial(sampled, fast, record, n)) for n in (3, 2, 3))
        return long - short

    assert waits_in_a_step(both) == waits_in_a_step("logprobs") == 1
    with cuda.counting() as counts:
        ours, expected = sampled(fast, both), sampled(fd.wrap(expected), both)
    assert counts["replay"] == 3
    assert torch.equal(ours.record.experts[:, :4].cpu(), expected.record.experts[:, :4])
    families.assert_close(fd.token_logprobs(fast, ours).cpu(), expected.record.processed_logprobs)


@pytest.mark.slow
def test_the_laws_of_a_model_with_graphs(models):
    fd.testing.check_model(models[1])


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_with_graphs_gives_what_it_gives_on_the_cpu(models, loop):
    expected, ours = (LOOPS[loop](model, start(model, record="logprobs")) for model in models)
    assert_same(ours, expected)


def test_the_command_line_has_graphs_and_answers_as_on_the_cpu(tmp_path, capsys):
    def printed(device, *arguments):
        assert not status_of(*arguments, "--model", folder, "--device", device, "--dtype", "float32")
        return capsys.readouterr().out

    folder, ask = save_model(tmp_path), ["generate", "the sky", "--max-new-tokens", "3", "--no-compile"]
    assert re.search(r"CUDA graphs +yes", printed(DEVICE, "explain"))
    assert printed(DEVICE, *ask) == printed("cpu", *ask)
