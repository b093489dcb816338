"""A snapshot that reads its checkpoint a piece at a time is the one that the whole module would give."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import fdecode as fd
from fdecode.api.snapshots import Method, into_snapshot
from fdecode.core.model import fingerprint as digests
from fdecode.core.model.model import fingerprint
from fdecode.hf import weight_files
from fdecode.hf.load import load
from fdecode.tuning.layers import blocked, linear
from tests.cli.support import TOKENIZER
from tests.support.families import LLAMA, build, causal
from tests.support.spies import Memory
from tests.tuning.support import MIXTURES

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _read_in_small_pieces(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST", 0)
    monkeypatch.setattr(digests, "_PIECE", 50)
    monkeypatch.setattr(blocked, "_PIECE", 50)


def saved(name, folder, builder=None, **options):
    build(name, builder=builder or MIXTURES.get(name)).module.bfloat16().save_pretrained(folder, **options)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


def logits_of(model):
    return fd.forward(model, fd.init(model, [[3, 4, 5]], max_new_tokens=1)).logits


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "gpt2", "qwen3_5", "t5", "gemma4"])
@pytest.mark.parametrize(("bits", "shard"), [(4, "4KB"), (None, "1GB")])
@pytest.mark.rotates(2, name=["qwen3_moe"], bits=[4])
def test_it_has_the_same_logits_and_identity(name, bits, shard, tmp_path):
    folder = saved(name, tmp_path, max_shard_size=shard)
    ours = into_snapshot(module := load(folder, CPU, "float32")[0], Method(None, bits=bits))
    whole = fd.wrap(type(module).from_pretrained(folder, dtype=torch.float32))
    expected = fd.optimize(whole) if bits is None else fd.quantize(whole, bits)
    assert fingerprint(ours) == fingerprint(expected)
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    assert torch.equal(logits_of(ours), logits_of(expected))


def test_no_more_than_an_expert_is_read_or_widened_at_a_time(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 128, "num_experts": 16, "num_experts_per_tok": 2}
    folder, read, reads = saved("qwen3_moe", tmp_path, causal("qwen3_moe", **LLAMA | sizes)), weight_files._read, []
    monkeypatch.setattr(weight_files, "_read", lambda *given: reads.append((rows := read(*given)).numel()) or rows)
    module = load(folder, CPU, "float32")[0]
    assert not reads
    with Memory(peaks=True) as memory:
        into_snapshot(module, Method(None, bits=4))
    assert max(reads) == 64 * 128 and memory.peak_bytes < 4 * module.num_parameters() / 2


def test_settings_that_an_older_model_keeps_in_its_config_are_followed(tmp_path):
    config = hf.AutoConfig.from_pretrained(folder := saved("llama", tmp_path))
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(config.to_json_string().replace("{", '{"num_beams": 3,', 1))
    assert load(folder, CPU, "float32")[0].generation_config.num_beams == 3


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    folder, file = saved("llama", tmp_path), tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(fd.DecodeError, match=r"model\.safetensors is damaged"):
        load(folder, CPU, "float32")


def test_an_expert_of_another_shape_is_refused(tmp_path):
    folder, file = saved("qwen3_moe", tmp_path), tmp_path / "model.safetensors"
    changed = {"model.layers.0.mlp.experts.1.up_proj.weight": torch.ones(3, 16, dtype=torch.bfloat16)}
    save_file({name: each.clone() for name, each in load_file(file).items()} | changed, file)
    with pytest.raises(fd.DecodeError, match="such as the experts'"):
        load(folder, CPU, "float32")
