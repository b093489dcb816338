"""Build any family at a tiny size, by shrinking the settings of its default config by their names."""

import copy
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from tests.support.families import BOS, EOS, PAD

VOCAB, LAYERS, WINDOW, SOURCE, MOST_PARAMETERS = 128, 4, 5, 32, 30_000_000
KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
CLASSES = {name: kind for kind, names in reversed(KINDS.items()) for name in names.values()}

# The first pattern that matches a setting's whole name gives its value, if it is a number.
_SIZES = {
    r"(\w+_)?vocab(_size)?(_per_layer_input)?|num_embeddings|codebook_size": VOCAB,
    r"indexer_kv_heads|(num|n)_(\w+_)?shared_experts?|n_groups?|\w+_n_?groups|topk_group|num_nextn_predict_layers": 1,
    r"(num|n)_(\w+_)?(key_value|kv)_heads|num_query_groups": 2,
    r"(n_mamba|mamba_n|mamba_num)_heads": 8,
    r"(?!\w*d_head)(num_|n_)?(\w+_)?(attention_)?heads?": 4,
    r"\w*experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts|num_kv_shared_layers": 2,
    r"\w*num_\w*experts|n_routed_experts": 4,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|\w+_layer_offset": 1,
    r"\w+_layer_period": 2,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r"(\w+_)?head_?(dim|size)|d_kv|(mamba_)?d_head|kv_channels": 16,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|local_radius": WINDOW,
    r"(mamba_)?chunk_size|\w*(state_size|d_state)": 8,
    r"\w*(_rank|per_layer_input)|\w*_channels": 32,
    r"mamba_d_ssm|attention_hidden_size": 128,
    r"max_source_positions": SOURCE,
    r"(\w+_)?image_size": 32,
    r"mm_tokens_per_image|num_query_tokens": 4,
    r"\w*(intermediate|ffn|ff|inner|mlp)(_hidden)?_(size|dim)\w*|d_ff|dff|n_inner|d_inner|feed_forward_size": 48,
    r"\w*(hidden|embed(ding)?|emb|model|projection|proj|output|codebook)_(size|dim)\w*|d_model|n_embd|dim|\w*width": 64,
}
_DEPTH = re.compile(r"(num_|n_)?((hidden|encoder|decoder|sparse_encoder|sparse_decoder)_)?layers?|depth|num_blocks")
_TOKEN = re.compile(r"\w*(token_ids?|token_index|_token|_index|_idx)")
_FIXED = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
_FIXED |= {"axial_pos_embds_dim": [16, 48], "cross_attention_layers": [1, 3], "default_language": "en_XX"}
_FIXED |= {"vocabulary_map": {"<image>": VOCAB - 1}, "per_layer_config": None, "image_grid_pinpoints": [[32, 32]]}
# Sizes depend on each other in several ways, and some defaults are missing. So these are tried in turn.
_UNSET = {
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "sliding_window": WINDOW,
}
VARIANTS = (
    {},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": 4, "head_dim": 8},
    _UNSET,
    _UNSET | {"num_key_value_heads": 4, "head_dim": 8},
    {"num_heads": 8},
    {"num_experts_per_tok": 1, "d_head": 16},
    {"attention_head_dim": 32, "kv_channels": 16, "num_key_value_heads": 4},
    {"qk_dim_factor": 1.0},
    {"depth": None},  # as deep as it comes
    {"depth": None, "num_key_value_heads": 4},
    {"mrope_section": [2, 3, 3]},
    {"mrope_section": [2, 1, 1]},
)

_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_SHARED = {"num_kv_shared_layers": 2}
_LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}
# What only one family needs.
_OWN = {
    "aria": {"projector_patch_to_query_dict": {1: 2, 4: 2}, "max_value_projector_patch_to_query_dict": 2},
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2, "num_key_value_heads": 4},
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": LAYERS},
    **{name: {"image_token_index": VOCAB - 1} for name in ("blip-2", "instructblip")},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "layer_types": None},
    # The default configs of Gemma 4 have no layers that read another's cache.
    "gemma4_text": _SHARED,
    "gemma4": {"text_config": _SHARED | {"use_bidirectional_attention": "vision"}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    **{name: {"vision_config": {"patch_size": 8}} for name in ("idefics3", "smolvlm", "granite_docling")},
    "glmasr": {"audio_config": {"intermediate_size": 256}},
    "voxtral": {"audio_config": {"intermediate_size": 256}, "audio_token_id": VOCAB - 1},
    "florence2": {"vision_config": {"embed_dim": [8] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4}},
    "llama4": {"vision_config": {"intermediate_size": 256, "projector_input_dim": 64, "projector_output_dim": 64}},
    "kolibri1_1": {
        "index_layers": [1],
        "index_num_heads": 2,
        "layer_types": ["sliding_attention", "indexed_attention"] + ["sliding_attention"] * 2,
    },
    # The default configs of LFM2 have none of the convolutions that all its checkpoints have.
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "lfm2_vl": {"text_config": _CONVOLUTIONS},
    "inkling2_loop": {"text_config": _LOOP},
    "inkling2_loop_text": _LOOP,
    "rwkv": {"attention_hidden_size": 64},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "zamba2": {"time_step_min": 1e-9},  # its own scan keeps to this bound, and its own decode step does not
}


def shrunk(settings, changes, reserved):
    """`reserved` has the small id that stands for each of the family's own special ids."""
    depths = [value for name, value in settings.items() if type(value) is int and _DEPTH.fullmatch(str(name))]
    depth = 0 if "depth" in changes or not depths else depths[0]
    kept, fixed = _kept_layers(settings, depth), _FIXED | changes

    def small(name, value):
        if _DEPTH.fullmatch(name) and type(value) is int:
            return min(value, LAYERS) if depth else value
        if name in fixed:
            return fixed[name]
        if name == "rope_parameters":
            return _rope(value, changes)
        if isinstance(value, dict):
            return shrunk(value, changes, reserved)
        if isinstance(value, list) and len(value) == depth > LAYERS:
            return [small(name, value[index]) for index in kept]
        if type(value) is not int or value <= 0:
            return value
        if _TOKEN.fullmatch(name) and (value >= VOCAB or name.startswith(("image", "audio"))):
            return reserved.setdefault(value, VOCAB - 1 - len(reserved))
        if name == "window_size" and "patch_size" in settings:  # in pixels
            return value
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
        return min(size, value) if name.endswith("_channels") else size

    small_settings = {name: small(str(name), value) for name, value in settings.items()}
    return {name: value for name, value in small_settings.items() if name != "per_layer_config"}


def _kept_layers(settings, depth):
    """Layers of every kind that the model has."""
    lists = [value for value in settings.values() if isinstance(value, list) and len(value) == depth]
    kinds = list(zip(*(map(str, each) for each in lists), strict=True))
    first = sorted({kinds.index(kind) for kind in kinds})[:LAYERS]
    return (first * LAYERS)[:LAYERS]


def _rope(rope, changes):
    if not isinstance(rope, dict):
        return rope
    rope = {name: _rope(value, changes) for name, value in rope.items()}
    if "mrope_section" in rope or ("mrope_section" in changes and "rope_type" in rope):
        rope["mrope_section"] = changes.get("mrope_section", [2, 3, 3])
    return rope


def build(name, changes):
    kind = getattr(hf, name)
    settings = shrunk(kind.config_class().to_dict(), changes, {})
    for setting, value in _OWN.get(kind.config_class.model_type, {}).items():
        settings[setting] = settings[setting] | value if setting.endswith("_config") else value
    for each in (settings, settings.get("text_config")):
        if each and "is_decoder" in each and CLASSES[name] == "causal":
            each["is_decoder"] = True
    config = kind.config_class.from_dict(settings)
    with torch.device("meta"):
        count = kind(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    return kind(config)


def missing_layers(module):
    """The classes of the layers that its family's default config has, and it lacks."""
    kind = type(module)
    try:
        with torch.device("meta"):
            whole = kind(kind.config_class())
    except Exception:  # some defaults are incomplete
        return set()
    wanted, found = ({type(layer).__name__ for layer in each.modules()} for each in (whole, module))
    return wanted - found - {"Identity"}


def media_shapes():
    """The shapes that an encoder of sounds or pictures may take, without the batch."""
    spectra = [shape for bins in (80, 128, 160, 64) for shape in ((bins, 2 * SOURCE), (2 * SOURCE, bins))]
    return [(3200,), *spectra, (3, 32, 32), (8, 66)]
