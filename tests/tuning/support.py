import warnings

import fdecode as fd
from tests.support.families import LATENT, LLAMA, MAMBA2, SHARED_LAYERS, SMALL, WINDOW, build, causal
from tests.support.loops import LOOPS, serves

_CHOICE = {"moe_intermediate_size": 8, "experts_implementation": "eager"}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, **_CHOICE}
_BLOCKS = {"layers_block_type": ["linear_attention", "moe", "full_attention"], "moe_shared_expert_intermediate_size": 8}
# One for each way of routing and of storing experts.
MIXTURES = {
    "qwen3_moe": causal("qwen3_moe", **LLAMA, **_CHOICE, num_experts=5, num_experts_per_tok=2),
    "gpt_oss": causal(
        "gpt_oss", **LLAMA, **WINDOW, num_local_experts=5, num_experts_per_tok=2, experts_implementation="eager"
    ),
    "deepseek_v3 with experts": causal(
        "deepseek_v3",
        **SMALL,
        **LATENT,
        **_GROUPED,
        num_key_value_heads=2,
        intermediate_size=8,
        first_k_dense_replace=1,
    ),
    "nemotron_h with experts": causal(
        "nemotron_h",
        **{name: LLAMA[name] for name in LLAMA if name != "num_hidden_layers"},
        **MAMBA2 | _BLOCKS,
        **_GROUPED,
    ),
    "gemma4 with experts": causal(
        "gemma4_text", **LLAMA | SHARED_LAYERS, **_CHOICE, enable_moe_block=True, num_experts=5, top_k_experts=2
    ),
}


def assert_loops_agree(tiny, model, lengths=(2, 6, 4)):
    """Every loop gives a padded batch the tokens that the untuned model gives it, and so obeys the same laws."""
    inputs = tiny.batch(tiny.rows(lengths))
    for name in (name for name in LOOPS if serves(name, tiny)):
        ours, expected = (
            fd.completions(LOOPS[name](each, fd.init(each, **inputs, max_new_tokens=5, seed=0)))
            for each in (model, tiny.model)
        )
        assert ours == expected, name


def in_float32(name, builder=None):
    tiny = build(name, builder=builder)
    tiny.module.float()
    return tiny


def with_fast_step(model):
    """Its snapshot. It is an error if that has no fast step."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model (has no fast step|is optimized but)")
        return fd.optimize(model, compile=True)
