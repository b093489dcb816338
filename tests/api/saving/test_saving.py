"""Saving a state, and going on from it."""

import dataclasses
import json
import math
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import mpmath
import pytest
import safetensors.torch
import torch

import fdecode as fd
from tests.support import families, media, toys

SAMPLE = Path(__file__).parents[2] / "data" / "formats" / "state-1.safetensors"


def table():
    """A model whose weights are the same on every machine."""
    return fd.wrap(torch.nn.Embedding.from_pretrained((torch.arange(64.0).reshape(8, 8) * 5 % 7) / 4))


def under_way(model, steps=3):
    state = fd.init(model, [[1, 2], [3]], max_new_tokens=[8, 6], seed=6, eos_token_id=7, record="logprobs")
    state = fd.with_extras(state, reward=[0.5, 2.0])
    for _ in range(steps):
        state = fd.sample_step(model, state)
    return state


def finish(model, state):
    return fd.run(partial(fd.sample_step, model), state)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize("name", ["gpt2", "mamba", "t5", "whisper", "paligemma", "plain", "own_cache"])
def test_a_loaded_state_goes_on_exactly(name, path):
    family, stop = families.family(name), fd.stop_sequences([[9]])
    inputs = family.batch(family.rows([4, 1, 3]))
    state = fd.init(family.model, **inputs, max_new_tokens=[6, 1, 5], seed=1, record="logprobs", stop=stop)
    state = fd.with_extras(fd.sample_step(family.model, fd.sample_step(family.model, state)), tag=[True, False, True])
    fd.save_state(family.model, state, path)
    twin = families.build(name).model
    ours, expected = finish(twin, fd.load_state(twin, path, stop=stop)), finish(family.model, state)
    assert fd.completions(ours) == fd.completions(expected)
    assert torch.equal(ours.finish_reason, expected.finish_reason)
    assert ours.extras["tag"].tolist() == [True, False, True]
    families.assert_close(ours.record.raw_logprobs, expected.record.raw_logprobs)
    with pytest.raises(fd.DecodeError, match="`stop=`"):
        fd.load_state(twin, path)
    with pytest.raises(fd.DecodeError, match="another model"):
        fd.load_state(families.build(name, seed=1).model, path, stop=stop)


@pytest.mark.parametrize(("name", "given"), [("llama", "inputs_embeds"), ("t5", "encoder_outputs")])
def test_inputs_that_are_not_tokens_are_kept(name, given, path):
    model = families.family(name).model
    state = fd.init(model, **{given: torch.randn(2, 3, families.WIDTH).double()}, max_new_tokens=4, seed=0)
    fd.save_state(model, state, path)
    assert fd.completions(finish(model, fd.load_state(model, path))) == fd.completions(finish(model, state))


@pytest.mark.slow
def test_another_process_goes_on(path):
    model = toys.counter()
    fd.save_state(model, state := under_way(model), path)
    program = (
        "import sys, functools, fdecode as fd; from tests.support.toys import counter; model = counter();"
        "print(fd.completions(fd.run(functools.partial(fd.sample_step, model), fd.load_state(model, sys.argv[1]))))"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, check=True, cwd=SAMPLE.parents[3])
    assert json.loads(done.stdout) == fd.completions(finish(model, state))


def test_the_first_format_still_opens():
    model = table()
    loaded = fd.load_state(model, SAMPLE)
    assert (loaded.extras["reward"].tolist(), loaded.finished.all()) == ([0.5, 2.0], False)
    assert fd.completions(finish(model, loaded)) == fd.completions(finish(model, under_way(model)))


TRACK = {"entropy": fd.entropy, "top/2": fd.top_logprobs(2)}


def takes_embeddings():
    """A model whose logits follow from the sum of all that it has been fed."""
    weight = (torch.arange(64.0).reshape(8, 8) * 5 % 7) / 4

    def fn(ids, positions, mask, cache, inputs_embeds=None):
        sums = ((weight[ids] if inputs_embeds is None else inputs_embeds) * mask[..., None]).cumsum(1)
        return sums.sin(), None

    return fd.Model(fn, vocab_size=8, embed=weight.__getitem__)


def researched(model):
    """Rows with soft tokens in an earlier turn and in this one, insertions and tracks."""
    state = fd.init(model, [[1, 2], [3]], max_new_tokens=2, seed=6, record="logprobs", track=TRACK)
    state = fd.next_turn(fd.append(state, [4, 5], embeds=patterned(2, 8), mask=[1, 0]), [[6], []], max_new_tokens=6)
    state = fd.insert(fd.sample_step(model, state), [[], [7, 7]])
    return fd.append(fd.forward(model, state), [2, 3], embeds=-patterned(2, 8))


def assert_same_future(model, loaded, state):
    ours, expected = (finish(model, fd.rewind(each, [0, 2])) for each in (loaded, state))
    for first, second in ((loaded, state), (ours, expected)):
        completions = [fd.extend.completion_of(each) for each in (first, second)]
        torch.testing.assert_close(*completions, atol=1e-5, rtol=0, equal_nan=True)
        assert first.max_new_tokens.equal(second.max_new_tokens)
    assert type(ours.tracks["top/2"]) is type(expected.tracks["top/2"])


def test_the_second_format_still_opens():
    model = takes_embeddings()
    assert_same_future(
        model, fd.load_state(model, SAMPLE.with_name("state-2.safetensors"), track=TRACK), researched(model)
    )


def test_tracks_insertions_and_embedded_tokens_are_kept(path):
    model = takes_embeddings()
    fd.save_state(model, state := researched(model), path)
    assert_same_future(model, fd.load_state(model, path, track=TRACK), state)
    for track in (None, {"entropy": fd.entropy}, TRACK | {"more": fd.entropy}):
        with pytest.raises(fd.DecodeError, match=r"`track=`.*\['entropy', 'top/2'\]"):
            fd.load_state(model, path, track=track)
    for other in (fd.top_logprobs(3), fd.entropy):
        with pytest.raises(fd.DecodeError, match="'top/2' was saved with other"):
            fd.load_state(model, path, track=TRACK | {"top/2": other})


def test_only_a_state_that_needs_it_is_written_as_version_2(path):
    def version(state):
        fd.save_state(model, state, path)
        return safetensors.safe_open(path, "pt").metadata()["version"]

    model = takes_embeddings()
    start = partial(fd.init, model, max_new_tokens=4)
    inserted, soft = fd.insert(start([[1]]), [[2]]), fd.append(start([[1]]), [2], embeds=torch.ones(1, 8))
    turn = partial(fd.next_turn, tokens=[[3]], max_new_tokens=1)
    assert {version(each) for each in (inserted, soft, turn(soft), start([[1]], track=TRACK))} == {"2"}
    embedded = fd.concat_rows([start(inputs_embeds=torch.ones(1, 3, 8)), start([[1]])])
    plain = fd.rewind(inserted, 1), fd.rewind(soft, 1), turn(inserted), turn(fd.rewind(soft, 1)), embedded
    assert {version(each) for each in plain} == {"1"}


def patterned(*shape):
    return ((torch.arange(math.prod(shape)) * 7 % 11 - 5) / 8).double().view(shape)


@cache
def sines():
    """The sines of the squares, bit for bit as the samples' models had them. torch's differ between processors."""
    with mpmath.workprec(120):
        values = [float(mpmath.sin(number**2)) for number in range(2304)]
    values[311] = float.fromhex("-0x1.6a9bd47d32911p-1")  # the one that was not correctly rounded
    return torch.tensor(values, dtype=torch.float64)


def with_both_records():
    """A mixture of experts, and rows of it that are the same on every machine."""
    module = families.build("mixtral").module
    for parameter in module.parameters():
        parameter.data = sines()[: parameter.numel()].view_as(parameter) / 2
    state = fd.init(model := fd.wrap(module), [[3, 4, 5], [6]], max_new_tokens=5, seed=0, record=["support", "experts"])
    for count in (1, 3, 47):
        state = fd.sample_step(model, state, process=fd.top_k(count))
    return model, state


def test_the_third_format_still_opens_and_is_written_for_the_records_of_a_training_pass(path):
    model, state = with_both_records()
    fd.save_state(model, state, path)
    assert safetensors.safe_open(path, "pt").metadata()["version"] == "3"
    for file in (path, SAMPLE.with_name("state-3.safetensors")):
        ours, expected = (finish(model, each) for each in (fd.load_state(model, file), state))
        assert torch.equal(ours.record.experts, expected.record.experts)
        assert torch.equal(fd.load_state(model, file).record.experts, state.record.experts)
        families.assert_close(fd.token_logprobs(model, ours), expected.record.processed_logprobs)


def with_a_later_image():
    """A model with several axes of positions, and two rows, of which one is given an image after a token."""
    family = dataclasses.replace(media.MEDIA["qwen2_vl"])
    for parameter in family.module.parameters():
        parameter.data = sines()[: parameter.numel()].view_as(parameter) / 2
    state = fd.append(fd.init(family.model, [[3, 4], [5]], max_new_tokens=4, seed=0, eos_token_id=[]), [6, 7])
    image = {"pixel_values": patterned(12, 24), "image_grid_thw": torch.tensor([[1, 2, 6]])}
    tokens, types = [[8, *[families.IMAGE] * 3, 9], []], [[0, 1, 1, 1, 0], []]
    return family.model, fd.insert(state, tokens, mm_token_type_ids=types, **image)


def test_the_fourth_format_still_opens_and_is_written_for_media_in_later_turns(path):
    model, state = with_a_later_image()
    fd.save_state(model, state := fd.forward(model, state), path)
    assert safetensors.safe_open(path, "pt").metadata()["version"] == "4"
    for file in (path, SAMPLE.with_name("state-4.safetensors")):
        families.assert_close(fd.forward(model, fd.load_state(model, file)).logits, state.logits)


def with_images(name):
    """A model and the rows of a sample, all the same on every machine."""
    family = dataclasses.replace(media.MEDIA[name])
    for parameter in family.module.parameters():
        parameter.data = patterned(*parameter.shape)
    rows = [family.row(*sizes) for sizes in [(1, 2), (3,), ()]]
    for index, row in enumerate(rows):
        row.prompt[:] = [token if token == families.IMAGE else 3 + index for token in row.prompt]
        if row.inputs:
            row.inputs["pixel_values"] = patterned(*row.inputs["pixel_values"].shape) * (index + 1)
    return family, rows


@pytest.mark.parametrize(("name", "file"), [("idefics3", "state-1-media"), ("pixtral", "state-1.1")])
def test_stored_images_still_open_with_their_rows(name, file):
    family, rows = with_images(name)
    loaded = fd.select_rows(fd.load_state(family.model, SAMPLE.with_name(f"{file}.safetensors")), [1, 2, 0])
    expected = torch.stack([family.oracle(rows[index]) for index in (1, 2, 0)])
    families.assert_close(fd.forward(family.model, loaded).logits, expected)


@pytest.mark.parametrize("change", [lambda weight: weight[3, 5].add_(1e-6), torch.Tensor.neg_])
def test_a_snapshot_is_the_same_model_and_changed_weights_are_not(path, change):
    module = torch.nn.Sequential(torch.nn.Embedding(256, 256), torch.nn.Linear(256, 256))
    tuned = fd.optimize(fd.wrap(module))
    fd.save_state(tuned, state := under_way(tuned), path)
    assert torch.equal(fd.load_state(fd.wrap(module), path).ids, state.ids)
    change(module[1].weight.data)
    with pytest.raises(fd.DecodeError, match="another model"):
        fd.load_state(fd.wrap(module), path)
    assert torch.equal(fd.load_state(tuned, path).ids, state.ids)


def test_a_bare_function_is_known_by_its_logits(path):
    model = toys.counter()
    fd.save_state(model, under_way(model), path)
    with pytest.raises(fd.DecodeError, match="another model"):
        fd.load_state(toys.flat(10), path)
    with pytest.raises(fd.DecodeError, match="other weights"):
        fd.save_state(toys.flat(10), under_way(model), path)


def test_any_damage_is_refused(path):
    model, whole = table(), SAMPLE.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for damaged in (b"", whole[:-1], whole[:100], whole + b"x", *flipped):
        path.write_bytes(damaged)
        with pytest.raises(fd.DecodeError, match=r"damaged|not one that `fd.save_state` wrote|format version"):
            fd.load_state(model, path)


@pytest.mark.parametrize(
    ("metadata", "named"), [(None, "save_state"), ({"format": "fdecode.state", "version": "5"}, "version '5'")]
)
def test_other_safetensors_files_are_refused(path, metadata, named):
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path, metadata)
    with pytest.raises(fd.DecodeError, match=named):
        fd.load_state(table(), path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    model = table()
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(fd.DecodeError, match="No space"):
        fd.save_state(model, under_way(model), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    with pytest.raises(fd.DecodeError, match="missing"):
        fd.load_state(model, path.with_name("absent"))
