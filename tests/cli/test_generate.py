"""`fdecode generate`, and the options that all commands share."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from torch.multiprocessing.reductions import StorageWeakRef

import fdecode as fd
from fdecode.api.snapshots import Method, into_snapshot
from fdecode.cli.terminal import write
from tests.cli.support import IDS, TOKENIZER, by_the_library, save_model, status_of, tiny_llama
from tests.support import real


@pytest.mark.real
@pytest.mark.slow
def test_the_default_model_answers_through_its_chat_template():
    arguments = [sys.executable, "-m", "fdecode", "generate", "What is the capital of France?", "--max-new-tokens=12"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("The capital of France is Paris.")
    assert re.fullmatch(r"\d+ tokens in .* tokens/s\).*", done.stderr.splitlines()[-1])


@pytest.mark.usefixtures("no_compiler")
def test_compiling_without_a_compiler_warns_and_answers(generate):
    with pytest.warns(UserWarning, match="no C\\+\\+ compiler"):
        assert generate("hi", "--compile") == by_the_library(tiny_llama())


def test_a_seed_repeats_a_sample(generate):
    first, again, other = (generate("hi", "--temperature", 9, "--seed", seed) for seed in "112")
    assert first == again == by_the_library(tiny_llama(), do_sample=True, temperature=9, top_k=0, seed=1) != other


@pytest.mark.real
@pytest.mark.parametrize("search", [[], ["--num-beams", "3"], ["--lookup"], ["--draft", real.T5]])
@pytest.mark.rotates(1)
def test_an_encoder_decoder_is_served(capsys, search):
    assert status_of("generate", "translate English to German: Thank you.", "--model", real.T5, *search) == 0
    assert capsys.readouterr().out == "Vielen Dank.\n"


@pytest.mark.parametrize(
    ("stored", "flags", "overriding"),
    [
        ({"do_sample": True, "temperature": 20.0}, [], {}),
        ({"do_sample": True, "temperature": 20.0, "top_p": 0.9}, ["--top-k", 9], {"top_k": 9}),
        ({"do_sample": True, "temperature": 20.0}, ["--temperature", 0], {"do_sample": False}),
        ({"repetition_penalty": 0.1}, [], {}),
        ({"repetition_penalty": 0.1}, ["--ignore-stored-settings"], {"repetition_penalty": None}),
        ({"num_beams": 3, "forced_bos_token_id": 300, "forced_eos_token_id": 301}, [], {}),
    ],
)
def test_stored_settings_apply_unless_a_flag_overrides_them(generate, tmp_path, stored, flags, overriding):
    text = generate("hi", "--model", save_model(tmp_path, **stored), "--seed", 1, *flags)
    assert text == by_the_library(tiny_llama(), **stored | overriding, seed=1)
    assert (text == by_the_library(tiny_llama())) == (overriding != {} and "top_k" not in overriding)


@pytest.mark.parametrize(
    ("stored", "count"), [({"max_new_tokens": 3}, 3), ({"max_length": len(IDS[0]) + 2}, 2), ({}, 20 - len(IDS[0]))]
)
def test_the_default_budget_is_the_stored_one_or_what_fits(tmp_path, capsys, stored, count):
    save_model(tmp_path, **stored)
    if not stored:
        config = hf.GPT2Config(vocab_size=len(TOKENIZER), n_positions=20, n_embd=8, n_layer=1, n_head=1, eos_token_id=1)
        hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    assert status_of("generate", "hi", "--model", tmp_path, "--no-compile") == 0
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"{count} tokens")


def test_a_flag_wakes_no_stored_leftovers_and_a_bad_stored_value_is_named(generate, options, tmp_path, capsys):
    flags = ["--temperature", 9, "--seed", 1]
    assert generate("hi", "--model", save_model(tmp_path, top_k=1), *flags) == generate("hi", *flags)
    assert status_of("generate", "hi", *options, "--model", save_model(tmp_path, do_sample=True, top_k=-1)) == 1
    assert "The model stores it" in capsys.readouterr().err


def test_a_prompt_past_the_trained_positions_gets_a_warning(generate, tmp_path):
    with pytest.warns(UserWarning, match="longer than the 200 positions"):
        assert generate("a" * 200, "--model", save_model(tmp_path, tokenizer={"model_max_length": 999}))


def test_stored_bans_give_way_to_a_grammar_and_an_unknown_setting_must_be_left_out_by_name(generate, batch, tmp_path):
    model = save_model(tmp_path / "model", no_repeat_ngram_size=1, min_new_tokens=5, guidance_scale=3)
    status, said = batch([{"prompt": "hi"}], "--model", model)
    assert status == 1 and "`--ignore-stored guidance_scale`" in said
    assert generate("hi", "--model", model, "--regex", "zz", "--ignore-stored", "guidance_scale") == "zz"


def test_it_stops_at_the_tokenizers_eos_too_and_shows_it_on_request(generate, tmp_path):
    second = int(fd.generate(tiny_llama(), IDS, max_new_tokens=2)[0, -1])
    model = save_model(tmp_path, eos_token_id=2, suppress_tokens=[0], sequence_bias=[[[second, 1], 999.0]])
    assert generate("hi", "--model", model) == (two := by_the_library(tiny_llama(), max_new_tokens=2))
    assert generate("hi", "--model", model, "--keep-special-tokens") == two + "</s>"


def test_the_template_gets_its_options_and_a_system_message(generate, prompted):
    generate("hi", "--template-option", "enable_thinking=False", "--system", "Be")
    assert prompted == ["[[<|user|>]]Be[[</s>]][[<|user|>]]hi[[</s>]][[<|assistant|>]][[<think>]][[</think>]]"]


@pytest.mark.slow
def test_a_dtype_and_quantized_weights(generate):
    sampling, flags = {"do_sample": True, "top_k": 0, "seed": 0, "max_new_tokens": 30}, ["--top-k", 0, "--seed", 0]
    models = {
        ("--device", "cpu"): tiny_llama(),
        ("--dtype", "bfloat16"): fd.optimize(fd.wrap(tiny_llama().bfloat16()), compile=False),
        ("--quantize", "4"): fd.quantize(fd.optimize(fd.wrap(tiny_llama()), compile=False), 4),
    }
    texts = [generate("hi", *flags, "--max-new-tokens", 30, *more) for more in models]
    assert texts == [by_the_library(model, **sampling) for model in models.values()] and texts[2] != texts[0]


def test_a_snapshot_for_a_command_frees_each_layer_before_it_is_done(monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    module = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes)).eval()
    expected, alive, deepcopy = fd.generate(module, [[3, 4]], max_new_tokens=4), [], copy.deepcopy
    matrices = [StorageWeakRef(each.untyped_storage()) for each in module.parameters() if each.ndim == 2]

    def counting(value, *memo):
        alive.extend([sum(not each.expired() for each in matrices)] if value is module else [])
        return deepcopy(value, *memo)

    monkeypatch.setattr(copy, "deepcopy", counting)
    snapshot = into_snapshot(module, Method(None))
    assert alive == [0]
    assert torch.equal(fd.generate(snapshot, [[3, 4]], max_new_tokens=4), expected)


def test_a_lora_adapters_folder_is_a_model(generate, batch, folder, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False, lora_alpha=64)
    (base := tiny_llama()).resize_token_embeddings(len(TOKENIZER) + 5, mean_resizing=False)
    adapted = peft.get_peft_model(base, config).eval()
    config.base_model_name_or_path = str(folder)
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    assert generate("hi", "--model", tmp_path) == by_the_library(adapted) != generate("hi")
    assert batch([{"prompt": "hi"}], "--model", tmp_path)[0] == 0
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 8}))
    assert "another model" in batch([{"prompt": "hi"}], "--model", tmp_path)[1]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--top-p", "1.5"], "top_p"),
        (["--temperature", "warm"], "--temperature"),
        (["--max-new-tokens", "0"], "--max-new-tokens"),
        (["--tempreture\x1b", "1"], "--tempreture\\x1b"),
        (["--lookup", "--num-beams", "2"], "--lookup"),
        (["--json-schema", "no-such.json"], "no-such.json"),
        (["--json-schema", __file__], "as JSON"),
        (["--json-schema", "null.json"], "holds null"),
        (["--model", "./no/such/folder"], "no/such/folder"),
        (["--model", "short"], "but the model takes 3"),
        (["--device", "cuda:99"], "no cuda:99"),
        (["--device", "gpu"], "--device"),
        (["--template-option", "thinking=false"], "`thinking` is not an option"),
        (["--template-option", "add_generation_prompt=false"], "is not an option"),
    ],
)
def test_a_mistake_gets_one_line(options, capsys, monkeypatch, tmp_path, arguments, named):
    monkeypatch.chdir(tmp_path)
    Path("null.json").write_text("null")
    if "short" in arguments:
        save_model(Path("short"), tokenizer={"model_max_length": 3})
    capsys.readouterr()
    assert status_of("generate", "Hi", *options, *arguments) != 0
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and named in err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full disk")
def test_a_full_disk_gets_one_line(options, capsys, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", full)
        assert status_of("generate", "Hi", *options) == 1
    assert re.fullmatch("fdecode: error: Cannot write to stdout: .*No space.*\n", capsys.readouterr().err)


def test_stop_regex_and_schema_shape_the_output(generate, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "array", "const": ["é"]}\r\n', encoding="utf-16")
    whole = generate("hi")
    assert generate("hi", f"--stop={whole[2:4]}", "--stop", "zzz") == whole[: whole.index(whole[2:4])]
    assert re.fullmatch("[0-9]{3}", generate("hi", "--regex", "[0-9]{3}"))
    assert generate("hi", "--json-schema", schema, "--max-new-tokens", 12) == '["é"]'


def test_markup_stays_text_and_control_codes_are_spelled_out(capsys):
    write("[bold]é[/bold]\t\x1b[2J\x07\r\x9b\n")
    assert capsys.readouterr().out == "[bold]é[/bold]\t\\x1b[2J\\x07\\r\\x9b\n"


def test_a_head_drafts_and_a_grammars_forced_tokens_save_calls(generate, batch, output, tmp_path):
    config = hf.LlamaConfig(**tiny_llama().config.to_dict() | {"eagle_aux_hidden_state_layer_ids": [-1]})
    fd.hf.Eagle3(config).save_pretrained(tmp_path / "head")
    with fd.extend.count_calls() as plain:
        expected = generate("hi")
    with fd.extend.count_calls() as drafted:
        assert generate("hi", "--draft", tmp_path / "head") == expected
    assert drafted.tokens > plain.tokens
    forced = ["--regex", "[ab]xqzjxqzjxqzj[ab]", "--max-new-tokens", 30]
    for more in ([], ["--draft", tmp_path / "head"]):
        with fd.extend.count_calls() as counts:
            text = generate("hi", *forced, *more)
            output.unlink(missing_ok=True)
            assert batch([{"prompt": "hi"}], *forced, *more)[0] == 0
        assert len(text) == 14 and json.loads(output.read_text().splitlines()[-1])["text"] == text and counts.calls <= 8
