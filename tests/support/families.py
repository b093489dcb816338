"""Tiny random models of many families, in float64, each with an oracle: a plain uncached pass over one unpadded row."""

import functools
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
import transformers as hf

import fdecode as fd
from fdecode.tuning.layers import linear
from tests.support import toys

VOCAB, PAD, BOS, EOS, IMAGE, WIDTH = 48, 0, 1, 2, 47, 16
WORDS = range(3, IMAGE)  # the ids with no special meaning

TOKENS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
SMALL = {**TOKENS, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = {**SMALL, "intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 128}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
BART = {
    **TOKENS,
    **{"d_model": WIDTH, "encoder_layers": 1, "decoder_layers": 2, "decoder_start_token_id": BOS},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 4, "patch_size": 2}  # four tokens an image


def causal(name, **config):
    return lambda: hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **config))


def _t5():
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**TOKENS, **sizes, decoder_start_token_id=PAD))


def _whisper():
    sizes = {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 128}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**BART, **sizes, begin_suppress_tokens=None))


def _llava():
    text, vision = hf.LlamaConfig(**LLAMA), hf.CLIPVisionConfig(**VISION)
    return hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(text_config=text, vision_config=vision, image_token_id=IMAGE)
    )


def _paligemma():
    text, vision = hf.GemmaConfig(**LLAMA), hf.SiglipVisionConfig(**VISION, vision_use_head=False)
    sizes = {"vocab_size": VOCAB, "projection_dim": WIDTH, "hidden_size": WIDTH, "image_token_index": IMAGE}
    return hf.PaliGemmaForConditionalGeneration(hf.PaliGemmaConfig(text_config=text, vision_config=vision, **sizes))


_BUILDERS = {
    "gpt2": causal("gpt2", **SMALL, n_positions=128),
    "gptj": causal("gptj", **SMALL, rotary_dim=4, n_positions=256),
    "gpt_neox": causal("gpt_neox", **SMALL, intermediate_size=24),
    "opt": causal("opt", **SMALL, ffn_dim=24, word_embed_proj_dim=WIDTH, max_position_embeddings=128),
    "bloom": causal("bloom", **SMALL),
    "llama": causal("llama", **LLAMA),
    "qwen3": causal("qwen3", **LLAMA),
    "mistral": causal("mistral", **LLAMA, sliding_window=4),
    "gemma3": causal("gemma3_text", **LLAMA, **WINDOW),
    "mixtral": causal("mixtral", **LLAMA, **_EXPERTS, num_local_experts=3),
    "mamba": causal("mamba", **TOKENS, hidden_size=WIDTH, num_hidden_layers=2, state_size=4),
    "jamba": causal("jamba", **LLAMA, attn_layer_period=2, attn_layer_offset=1, num_experts=1, use_mamba_kernels=False),
    "lfm2": causal("lfm2", **LLAMA, layer_types=["conv", "full_attention"], block_multiple_of=8),
    "t5": _t5,
    "bart": lambda: hf.BartForConditionalGeneration(
        hf.BartConfig(**BART, max_position_embeddings=128, forced_eos_token_id=None)
    ),
    "whisper": _whisper,
    "llava": _llava,
    "paligemma": _paligemma,
    "plain": lambda: toys.Recurrent(VOCAB),
    "own_cache": lambda: toys.Transformer(VOCAB),
    "own_cache_no_axis": lambda: toys.Transformer(VOCAB),
}
_FEW_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, **_EXPERTS}
DELTA = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
MAMBA2 = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 16}
MAMBA2 |= {"layers_block_type": ["linear_attention", "mlp", "full_attention"], "time_step_min": 1e-9}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
SHARED_LAYERS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8, "sliding_window": 4}
SHARED_LAYERS |= {"layer_types": WINDOW["layer_types"] * 2}
SHARED_LAYERS |= {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4}
_LONG = LLAMA | {"max_position_embeddings": 2048}
# These have tests of their own, and are not among `ALL`.
_TODAYS = {
    "qwen3_5": causal("qwen3_5_text", **_LONG, **DELTA),
    "qwen3_5_moe": causal("qwen3_5_moe_text", **_LONG, **DELTA, **_FEW_EXPERTS),
    "qwen3_next": causal("qwen3_next", **_LONG, **DELTA, **_FEW_EXPERTS),
    "nemotron_h": causal(
        "nemotron_h", **{name: _LONG[name] for name in _LONG if name != "num_hidden_layers"}, **MAMBA2
    ),
    "deepseek_v3": causal("deepseek_v3", **SMALL, **LATENT, num_key_value_heads=2, intermediate_size=8),
    "gemma4": causal("gemma4_text", **_LONG | SHARED_LAYERS),
    "qwen2_moe": causal("qwen2_moe", **_LONG, **_FEW_EXPERTS),
}
ALL = tuple(_BUILDERS)
TODAYS = (*_TODAYS, "lfm2")
_BUILDERS |= _TODAYS
_PLAIN_TORCH = ("plain", "own_cache", "own_cache_no_axis")
TRANSFORMERS = tuple(name for name in ALL if name not in _PLAIN_TORCH)
ENCODER_DECODERS = ("t5", "bart", "whisper")
WITH_IMAGES = ("llava", "paligemma")
PACKED = ("gpt2", "gptj", "gpt_neox", "opt", "llama", "qwen3", "mistral", "gemma3", "mixtral")
# One family for each way of keeping a cache or taking inputs.
KINDS = ("gpt2", "bloom", "llama", "gemma3", "mamba", "jamba", "t5", "whisper", "llava", *_PLAIN_TORCH)
# Every law is checked on these at every commit: a transformer, a hybrid and an encoder-decoder, wrapped and optimized.
CORE = tuple(f"{how}{name}" for how in ("", "optimized ") for name in ("llama", "jamba", "t5"))
SUBJECTS = tuple(dict.fromkeys(ALL + CORE))
TEXT_DECODERS = tuple(name for name in TRANSFORMERS if name not in ENCODER_DECODERS + WITH_IMAGES)


@dataclass(frozen=True)
class Row:
    """One unpadded row: the decoder's prompt, and its other inputs without a batch axis."""

    prompt: list
    inputs: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    name: str
    module: torch.nn.Module
    model: fd.Model

    def rows(self, lengths, seed=0):
        """Rows with so many words of text, and whatever else this family needs."""
        generator = torch.Generator().manual_seed(seed)
        return [self._row(length, generator) for length in lengths]

    def _row(self, length, generator):
        def words(count):
            return torch.randint(WORDS.start, WORDS.stop, (count,), generator=generator)

        def floats(*shape):
            return torch.randn(shape, generator=generator, dtype=self.module.dtype)

        if self.name in WITH_IMAGES:
            return Row([IMAGE] * 4 + words(length).tolist(), {"pixel_values": floats(3, 4, 4)})
        if self.name in ENCODER_DECODERS:
            source = (
                {"input_features": floats(4, 12)} if self.name == "whisper" else {"input_ids": words(1 + length % 5)}
            )
            return Row([int(self.model.special_tokens.decoder_start), *words(length - 1).tolist()], source)
        return Row(words(length).tolist())

    def batch(self, rows, side="left"):
        """The rows as a processor would give them to `init` or `generate`."""
        prefix = "decoder_" if self.name in ENCODER_DECODERS else ""
        ids, mask = pad([row.prompt for row in rows], side)
        batch = {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask}
        for name in rows[0].inputs:
            if name == "input_ids":
                batch["input_ids"], batch["attention_mask"] = pad([row.inputs[name].tolist() for row in rows], side)
            else:
                batch[name] = torch.stack([row.inputs[name] for row in rows])
        return batch | ({"token_type_ids": torch.zeros_like(ids)} if self.name == "paligemma" else {})

    @torch.no_grad()
    def oracle(self, row, new=()):
        """The next token's logits after the row's prompt and `new`."""
        ids = torch.tensor([[*row.prompt, *new]])
        if self.name == "plain":
            return self.module(ids)[0, -1]
        if self.name.startswith("own_cache"):
            return self.module(ids, torch.arange(ids.shape[1])[None], torch.ones_like(ids).bool(), None)[0][0, -1]
        inputs = {name: value[None] for name, value in row.inputs.items()}
        if self.name in WITH_IMAGES:
            inputs = self._image_as_embeddings(ids, len(row.prompt), inputs["pixel_values"])
        else:
            inputs["decoder_input_ids" if self.name in ENCODER_DECODERS else "input_ids"] = ids
        return self.module(**inputs, use_cache=False).logits[0, -1].double()

    def _image_as_embeddings(self, ids, prompt_length, pixels):
        """So that a generated token that happens to be the placeholder stays a token."""
        embeds = self.module.get_input_embeddings()(ids)
        embeds[0, :4] = self.module.model.get_image_features(pixels).pooler_output[0]
        types = (torch.arange(ids.shape[1]) >= prompt_length).long()[None]
        return {"inputs_embeds": embeds} | ({"token_type_ids": types} if self.name == "paligemma" else {})

    def greedy(self, row, count):
        """The oracle's `count` greedy tokens, with no eos."""
        new = []
        for _ in range(count):
            new.append(int(self.oracle(row, new).argmax()))
        return new


def pad(rows, side="left"):
    width = max(map(len, rows))

    def padded(row, filler):
        return [filler] * (width - len(row)) + row if side == "left" else row + [filler] * (width - len(row))

    return torch.tensor([padded(row, PAD) for row in rows]), torch.tensor([padded([1] * len(row), 0) for row in rows])


def sensitive(module, seed=0):
    """Default weights are so small that the output hardly depends on context or position, which hides faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim > 1 and "A_log" not in name:
                parameter.copy_(0.35 * torch.randn(parameter.shape, generator=generator))
    return module.double().eval()


def build(name, seed=0, builder=None):
    """A family of the test's own, which it may change. "optimized llama" has a snapshot of a Llama in float32."""
    if name.startswith("optimized "):
        tiny = build(name.removeprefix("optimized "), seed, builder)
        with mock.patch.object(linear, "SMALLEST", 0):  # or such small layers would be left as they are
            return replace(tiny, model=fd.optimize(fd.wrap(tiny.module.float())))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        module = sensitive((builder or _BUILDERS[name])(), seed)
    if name.startswith("own_cache"):
        axis, tokens = 1 if name == "own_cache" else None, fd.SpecialTokens(bos=BOS, eos=EOS, pad=PAD)
        model = fd.Model(module, vocab_size=VOCAB, special_tokens=tokens, max_positions=128, cache_length_axis=axis)
        return Family(name, module, model)
    return Family(name, module, fd.wrap(module))


family = functools.cache(build)


def assert_close(actual, expected):
    # Not float64's own precision: norms, rotations and softmaxes inside the models run in float32.
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-4, rtol=1e-4)
