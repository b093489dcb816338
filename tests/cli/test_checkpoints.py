"""The model that answers is the one that was asked for."""

import json

import peft
import pytest
import safetensors.torch as safetensors
import torch
import transformers as hf

from tests.cli.support import TOKENIZER, by_the_library, save_model, status_of, tiny_llama
from tests.support.families import sensitive


def rewrite(path, change):
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        safetensors.save_file(change(safetensors.load_file(path)), path, {"format": "pt"})


def prefixed(prefix):
    return lambda weights: {prefix + name: each for name, each in weights.items()}


@pytest.fixture
def refusal(options, capsys):
    def of(folder):
        capsys.readouterr()
        assert status_of("generate", "hi", *options, "--model", folder) == 1
        out, err = capsys.readouterr()
        assert not out
        return err

    return of


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model.safetensors", prefixed("_orig_mod."), "not the compiled module"),
        ("model.safetensors", lambda weights: dict(list(weights.items())[1:]), "lacks `lm_head.weight`"),
        ("model.safetensors", lambda own: own | {"model.layers.0.mlp.up_proj.bias": torch.ones(32)}, "no place for"),
        ("model.safetensors", lambda own: own | {"model.layers.1.mlp.up_proj.weight": torch.ones(1)}, "no place for"),
        ("model.safetensors", lambda own: own | {"model.layers.0.self_attn.q_norm.weight": torch.ones(1)}, "q_norm"),
        ("model.safetensors", lambda own: own | {"lm_head.weight_scale": torch.ones(1)}, "weight_scale"),
        ("model.safetensors", lambda own: own | {"layers.1.mlp.up_proj.weight": torch.ones(1)}, "no place for"),
        ("config.json", {"intermediate_size": 16}, "another shape"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(refusal, tmp_path, file, change, cause):
    rewrite(save_model(tmp_path) / file, change)
    assert cause in refusal(tmp_path)


def test_a_value_head_or_a_stored_mask_in_a_checkpoint_is_no_fault(generate, tmp_path):
    unused = {name: torch.ones(1) for name in ("v_head.summary.weight", "model.layers.0.self_attn.masked_bias")}
    rewrite(save_model(tmp_path) / "model.safetensors", lambda own: own | unused)
    assert generate("hi", "--model", tmp_path) == generate("hi")


def save_adapter(base, base_folder, folder, **options):
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, lora_alpha=64, **options)
    adapted = peft.get_peft_model(base, config).eval()
    config.base_model_name_or_path = str(base_folder)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def test_an_adapter_whose_layers_its_base_lacks_is_refused(refusal, folder, tmp_path):
    save_adapter(tiny_llama(), folder, tmp_path)
    rewrite(tmp_path / "adapter_model.safetensors", prefixed("module."))
    assert "would not apply as trained" in refusal(tmp_path)


def test_an_adapters_base_is_loaded_at_its_revision(generate, folder, tmp_path, monkeypatch):
    save_adapter(tiny_llama(), folder, tmp_path, revision="trained-on")
    revisions, load = [], hf.AutoModelForCausalLM.from_pretrained

    def noting(name, **options):
        revisions.append(options.get("revision"))
        return load(name, **options)

    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", noting)
    generate("hi", "--model", tmp_path)
    assert revisions == ["trained-on"]


def test_an_adapter_that_was_trained_beside_an_image_tower_applies(generate, tmp_path):
    text = {"vocab_size": len(TOKENIZER), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "eos_token_id": 1}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 4}
    text |= {"linear_value_head_dim": 4, "layer_types": ["linear_attention", "full_attention"]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
    base = sensitive(hf.Qwen3_5ForConditionalGeneration(hf.Qwen3_5Config(text_config=text, vision_config=vision)))
    base.lm_head.weight.data[: TOKENIZER.convert_tokens_to_ids("▁")] = 0  # it says only letters
    base.float().save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    adapted = save_adapter(base, tmp_path / "base", tmp_path / "adapter")
    ours, plain = (generate("hi", "--model", tmp_path / name).replace("▁", " ") for name in ("adapter", "base"))
    assert ours == by_the_library(adapted) != plain


def test_results_are_not_continued_under_another_config(batch, output, tmp_path):
    model, prompts = save_model(tmp_path / "model"), [{"prompt": "hi"}, {"prompt": "ho"}]
    batch(prompts[:1], "--model", model)
    begun = output.read_bytes()
    rewrite(model / "config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}})
    status, said = batch(prompts, "--model", model)
    assert (status, output.read_bytes()) == (1, begun) and "another model or config" in said
    stored = json.loads((path := save_model(model) / "config.json").read_text())
    path.write_text(json.dumps({name: value for name, value in stored.items() if name != "mlp_bias"}))  # the default
    assert batch(prompts, "--model", model)[0] == 0
