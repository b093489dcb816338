"""Families that have no code of their own, here or in the library, take the same random walk."""

import sys

import peft
import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support import families
from tests.support.families import BART, LLAMA, SMALL, TOKENS, WIDTH, Family, assert_close, causal, sensitive
from tests.support.loops import greedy
from tests.support.walk import Walk

_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_n_groups": 1, "mamba_chunk_size": 4}
OTHERS = {
    "gpt_neo": causal(
        "gpt_neo", **TOKENS, hidden_size=WIDTH, num_layers=2, num_heads=2, attention_types=[[["global", "local"], 1]]
    ),
    "openai-gpt": causal("openai-gpt", **SMALL),
    "falcon": causal("falcon", **SMALL),
    "mpt": causal("mpt", **SMALL),
    "phi3": causal("phi3", **LLAMA),
    "gpt_oss": causal("gpt_oss", **LLAMA, sliding_window=4, num_local_experts=4, experts_implementation="eager"),
    "llama4": causal("llama4_text", **LLAMA, attention_chunk_size=4, moe_layers=[], intermediate_size_mlp=8),
    "xglm": causal("xglm", **SMALL, ffn_dim=8),
    "bart_decoder": causal("bart", **BART),
    "rwkv": causal("rwkv", **TOKENS, hidden_size=WIDTH, num_hidden_layers=2),
    "mamba2": causal(
        "mamba2", **TOKENS, hidden_size=WIDTH, num_hidden_layers=2, num_heads=4, head_dim=8, n_groups=1, chunk_size=4
    ),
    "recurrent_gemma": causal("recurrent_gemma", **LLAMA | {"num_hidden_layers": 3}),
    "falcon_h1": causal("falcon_h1", **LLAMA, **_MAMBA2, mamba_d_ssm=32),
}


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(families.build("llama").module, config)


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(families.build("gpt2").module, config)


OTHERS |= {"lora": lora, "prompt_tuning": prompt_tuned}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.rotates(len(OTHERS) // 2)
def test_the_cache_is_invisible(name):
    module = sensitive(OTHERS[name]())
    module = module.float() if name == "xglm" else module  # its attention overflows in float64
    for seed in range(3):
        Walk(Family(name, module, fd.wrap(module)), seed).go(10)


def test_positions_that_start_after_the_padding_entry():
    module = sensitive(causal("roberta", **SMALL, intermediate_size=8, is_decoder=True)())
    tiny = Family("roberta", module, fd.wrap(module))
    rows = tiny.rows([2, 5])
    state = fd.forward(tiny.model, fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=5))
    logits = fd.forward(tiny.model, fd.append(state, [7, 7])).logits
    assert_close(logits, torch.stack([tiny.oracle(row, [7]) for row in rows]))


def test_a_decoder_reads_another_models_encoder_output():
    whole = families.family("whisper")
    decoder = sensitive(hf.WhisperForCausalLM(hf.WhisperConfig(**whole.module.config.to_dict())))
    decoder.load_state_dict(whole.module.state_dict(), strict=False)
    rows = whole.rows([1, 3])
    inputs, model = whole.batch(rows), fd.wrap(decoder)
    encoded = whole.module.get_encoder()(inputs["input_features"])
    prompts = [row.prompt for row in rows]
    state = fd.init(model, prompts, encoder_outputs=encoded, max_new_tokens=5, eos_token_id=[])
    assert fd.completions(greedy(model, state)) == [whole.greedy(row, 5) for row in rows]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: hf.GPT2Model(hf.GPT2Config(**SMALL)), "no language-model head"),
        (causal("bert", **SMALL, intermediate_size=8), "both directions"),
    ],
)
def test_a_model_that_does_not_predict_the_next_token_is_refused(build, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        fd.wrap(build())


def test_on_older_versions_a_decoder_that_sees_later_tokens_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.16.1")
    bloom = type(families.build("bloom").module)
    monkeypatch.setattr(f"{bloom.__module__}.create_causal_mask", lambda **_: torch.zeros(()))
    with pytest.raises(fd.DecodeError, match=r"attend to later ones.*Upgrade"):
        families.build("bloom")
