"""Tiny random heads with their targets, and what transformers guesses with them at batch 1."""

import functools
from dataclasses import dataclass
from unittest import mock

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.generation import candidate_generator as generators
from transformers.modeling_layers import MtpModel

import fdecode as fd
from tests.support.families import LATENT, LLAMA, SMALL, VOCAB, WIDTH, WINDOW, build, causal, sensitive

_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 8}
_EXPERTS |= {"first_k_dense_replace": 1, "experts_implementation": "eager"}
_TARGETS = {
    "multi-token": causal("glm4_moe", **LLAMA, **_EXPERTS, num_mtp_layers=1),
    "three multi-token layers": causal(
        "deepseek_v3", **SMALL, **LATENT, **_EXPERTS, num_key_value_heads=2, intermediate_size=8, num_mtp_layers=3
    ),
    "dflash": causal("llama", **LLAMA | {"num_hidden_layers": 3}),
    "eagle": causal("llama", **LLAMA | {"num_hidden_layers": 8}),
}
KINDS = (*_TARGETS, "gemma")


@dataclass(frozen=True)
class Pair:
    kind: str
    module: torch.nn.Module
    model: fd.Model
    head: torch.nn.Module

    @torch.no_grad()
    def reference(self, ids):
        """The logits of up to three guesses after `ids`, from no cache."""
        ids = torch.tensor([ids])
        flags = {"return_shared_kv_states": True} if self.kind == "gemma" else {}
        outputs = self.module(ids[:, :-1], output_hidden_states=True, **flags)
        if self.kind == "eagle":
            return _eagle(self.head, self.module.get_input_embeddings(), ids[0], outputs.hidden_states)
        given = {"position_ids": torch.arange(ids.shape[1])[None], "attention_mask": torch.ones_like(ids)}
        at = ids.shape[1] - 2 if self.kind == "gemma" else 0  # older versions read the hidden state there
        return self._generator(ids).get_candidates(ids, given, outputs, False, at)[1][0, :3]

    def _generator(self, ids):
        config, embeddings = hf.GenerationConfig(max_length=999), self.module.get_input_embeddings()
        if self.kind == "gemma":
            self.head.generation_config.num_assistant_tokens = 3
            given = {"assistant_model": self.head, "target_model_input_embeddings": embeddings}
            given |= {"generation_config": config, "input_ids": ids, "model_kwargs": {}}
            return generators.SinglePositionMultiTokenCandidateGenerator(**given)
        if self.kind == "dflash":
            return generators.DFlashTokenCandidateGenerator(self.head, embeddings, self.module.lm_head, config)
        with torch.random.fork_rng(), mock.patch.object(MtpModel, "from_pretrained", lambda *_, **__: self.head):
            return generators.MTPCandidateGenerator(self.module, config, {})

    def save(self, folder):
        """Its target and its head, as they are published. Returns where the head is."""
        self.module.save_pretrained(folder / "target")
        if not isinstance(self.head, MtpModel):
            self.head.save_pretrained(folder / "head")
            return folder / "head"
        config = self.module.config.get_mtp_config()
        stack = hf.AutoModelForCausalLM.from_config(config)  # which saves experts one by one, as checkpoints have them
        stack.model.layers = torch.nn.ModuleList(layer.mtp_block for layer in self.head.layers)
        stack.save_pretrained(folder / "stack")
        own = {
            key[6:]: each for key, each in load_file(folder / "stack/model.safetensors").items() if ".layers." in key
        }
        own |= {key: each for key, each in self.head.state_dict().items() if "layers." in key and "_block" not in key}
        weights, first = load_file(file := folder / "target/model.safetensors"), self.module.config.num_hidden_layers
        for key, each in own.items():
            _, layer, rest = key.split(".", 2)
            weights[f"model.layers.{first + int(layer)}.{rest.replace('post_norm', 'shared_head.norm')}"] = each
        save_file(weights, file, {"format": "pt"})
        return folder / "target"


def _head(kind, module):
    if kind == "eagle":
        head = fd.hf.Eagle3(hf.LlamaConfig(**LLAMA, draft_vocab_size=VOCAB // 2))
        head.d2t += torch.arange(VOCAB // 2) + 1  # the odd ids
        return head
    if kind == "dflash":
        block = {"block_size": 4, "mask_token_id": 5, "target_layer_ids": [0, 2]}
        return hf.MuseGlimmerAssistantModel(hf.MuseGlimmerAssistantConfig(**LLAMA, **WINDOW, **block))
    if kind == "gemma":
        sizes = {
            "hidden_size": 8,
            "global_head_dim": 8,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
        text = hf.Gemma4TextConfig(**LLAMA | WINDOW | sizes, num_kv_shared_layers=2)
        return hf.Gemma4AssistantForCausalLM(hf.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=WIDTH))
    return MtpModel(module, module.config.num_mtp_layers)


@functools.cache
def pair(kind, *, optimized=False):
    name = "gemma4" if kind == "gemma" else kind
    tiny = build(f"optimized {name}" if optimized else name, builder=_TARGETS.get(kind))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        head = _head(kind, tiny.module)
        own = head.layers if isinstance(head, MtpModel) else head  # which shares the rest with its target
        sensitive(own, 1).to(tiny.module.dtype)
        for each in (each for each in own.parameters() if each.ndim == 1):  # or one norm could stand for another
            each.data += torch.randn_like(each) / 4
    return Pair(kind, tiny.module, fd.wrap(tiny.module) if not optimized else tiny.model, head.eval())


def _eagle(head, embeddings, ids, hidden_states):
    """The paper's equations, written out, with no cache."""
    weights, count = head.state_dict(), len(hidden_states) - 1

    def norm(name, x):
        return weights[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + head.config.rms_norm_eps).sqrt()

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def rotated(x):
        angles = torch.arange(len(x))[:, None, None] / 10000 ** (torch.arange(4, dtype=x.dtype) / 4)
        turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    hidden = linear("fc", torch.cat([hidden_states[at][0] for at in (2, count // 2, count - 3)], -1))
    tokens, logits = ids[1:], []
    for _ in range(3):
        both = torch.cat(
            [norm("midlayer.input_layernorm", embeddings(tokens)), norm("midlayer.hidden_norm", hidden)], -1
        )
        query, key, value = (linear(f"midlayer.self_attn.{each}_proj", both).unflatten(1, (-1, 8)) for each in "qkv")
        scores = rotated(query)[-1] @ rotated(key)[:, 0].T / 8**0.5
        x = hidden[-1] + linear("midlayer.self_attn.o_proj", (scores.softmax(-1) @ value[:, 0]).flatten())
        inner = norm("midlayer.post_attention_layernorm", x)
        gate, up = (linear(f"midlayer.mlp.{each}_proj", inner) for each in ("gate", "up"))
        x = x + linear("midlayer.mlp.down_proj", gate * gate.sigmoid() * up)
        logits.append(x.new_full([VOCAB], -torch.inf))
        logits[-1][1::2] = linear("lm_head", norm("norm", x))
        hidden, tokens = torch.cat([hidden, x[None]]), torch.cat([tokens, logits[-1].argmax()[None]])
    return torch.stack(logits)
