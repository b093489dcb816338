"""Tiny vision and audio families, each with its own way of laying out a batch's media, and an oracle for one row."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf

import fdecode as fd
from tests.support.families import DELTA, IMAGE, LLAMA, VISION, VOCAB, WIDTH, pad, sensitive

VIDEO, TEXT = IMAGE - 1, range(3, IMAGE - 3)
_BY_TOKEN = (
    "mm_token_type_ids",
    "token_type_ids",
    "cross_attention_mask",
    "image_attention_mask",
    "image_embeds_position_mask",
)


@dataclass(frozen=True)
class Row:
    """`inputs` are as a processor gives them for this row alone."""

    prompt: list
    inputs: dict


@dataclass(frozen=True)
class MediaFamily:
    build: Callable
    item: Callable  # from a number that varies its size or kind, to an image's or a sound's placeholders and inputs
    by_row: bool = False  # whether a row's items have an axis of their own, and not the first
    by_token: Callable = lambda ids, items: {}

    @functools.cached_property
    def module(self):
        return self.build()

    @functools.cached_property
    def model(self):
        return fd.wrap(self.module)

    def row(self, *sizes, words=1):
        """A row with an item of each size, and text before, between and after them."""
        items, prompt = [self.item(size) for size in sizes], _words(words)
        for tokens, _ in items:
            prompt += tokens + _words(1)
        inputs = joined([inputs for _, inputs in items])
        inputs = {name: each[None] for name, each in inputs.items()} if self.by_row else inputs
        return Row(prompt, inputs | self.by_token(torch.tensor([prompt]), len(sizes)))

    def rows(self, *sizes):
        """The rows of one batch. Mllama's first tokens see even the blank images, so they are part of its rows."""
        rows = [self.row(*own, words=1 + index) for index, own in enumerate(sizes)]
        if self.by_token is not _seen_by_tiles:
            return rows
        media = {name: each for name, each in self.batch(rows).items() if name not in ("input_ids", "attention_mask")}
        own = [{name: each[index : index + 1] for name, each in media.items()} for index in range(len(rows))]
        for row, inputs in zip(rows, own, strict=True):
            inputs["cross_attention_mask"] = inputs["cross_attention_mask"][:, -len(row.prompt) :]
        return [Row(row.prompt, inputs) for row, inputs in zip(rows, own, strict=True)]

    def batch(self, rows):
        """As a processor lays them out: padded on the left, and with zeros for the images that a row lacks."""
        ids, mask = pad([row.prompt for row in rows])
        some = {name: each for row in rows for name, each in row.inputs.items()}
        blank = {name: torch.zeros_like(each[:, :1]) for name, each in some.items() if self.by_row}
        inputs = [(blank | row.inputs) for row in rows]
        for own in inputs:
            for name in own.keys() & _BY_TOKEN:
                before = own[name].new_zeros(1, ids.shape[1] - own[name].shape[1], *own[name].shape[2:])
                own[name] = torch.cat([before, own[name]], dim=1)
        return {"input_ids": ids, "attention_mask": mask, **joined(inputs)}

    @torch.no_grad()
    def oracle(self, row, new=()):
        ids, inputs = torch.tensor([[*row.prompt, *new]]), dict(row.inputs)
        for name in inputs.keys() & _BY_TOKEN:
            inputs[name] = torch.cat([inputs[name], *[inputs[name][:, -1:]] * len(new)], dim=1)
        return self.module(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs, use_cache=False).logits[0, -1]


def joined(parts):
    """Along the first axis, with zeros where the later axes differ."""

    def padded(tensors):
        shape = [max(sizes) for sizes in zip(*(each.shape for each in tensors), strict=True)]
        gaps = [[n for axis in range(len(shape) - 1, 0, -1) for n in (0, shape[axis] - t.shape[axis])] for t in tensors]
        return torch.cat([torch.constant_pad_nd(each, gap) for each, gap in zip(tensors, gaps, strict=True)])

    names = dict.fromkeys(name for part in parts for name in part)
    return {name: padded([part[name] for part in parts if name in part]) for name in names}


def _words(count):
    return torch.randint(TEXT.start, TEXT.stop, (count,)).tolist()


def _floats(*shape):
    return torch.randn(shape, dtype=torch.float64)


def _of(name, auto=hf.AutoModelForImageTextToText, **config):
    def build():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            module = sensitive(auto.from_config(hf.AutoConfig.for_model(name, **config)))
        for path, parameter in module.named_parameters():
            if path.endswith(("gate", "alpha_cross_attn", "alpha_dense")):  # they start closed
                parameter.data.fill_(1.0)
        return module

    return build


def _picture(_):
    return [IMAGE] * 4, {"pixel_values": _floats(1, 3, 4, 4)}


def _tiles(size):
    """The whole picture, then its tiles with a newline after each line of patches."""
    tiles = 1 + size % 2
    inputs = {"pixel_values": _floats(1, 1 + tiles, 3, 4, 4), "image_sizes": torch.tensor([[4, 4 * tiles]])}
    return [IMAGE] * (4 + 2 * (2 * tiles + 1)), inputs


def _any_size(size):
    inputs = {"pixel_values": _floats(1, 3, 4, 2 * size), "image_sizes": torch.tensor([[4, 2 * size]])}
    return [IMAGE] * 2 * size, inputs


def _patches(size):
    """An image, or for an even size a video."""
    token, pixels, grid = (IMAGE, "pixel_values", "image") if size % 2 else (VIDEO, "pixel_values_videos", "video")
    return [token] * size, {pixels: _floats(4 * size, 24), f"{grid}_grid_thw": torch.tensor([[1, 2, 2 * size]])}


def _sound(size):
    mask = (torch.arange(16) < 4 * (size + 1)).long()[None]
    return [IMAGE] * (size + 1), {"input_features": _floats(1, 4, 16), "feature_attention_mask": mask}


def _seen_by_tiles(ids, items):
    """Each token attends to the last image before it."""
    seen = (ids == IMAGE).cumsum(1)[..., None] == torch.arange(1, items + 1)
    return {"cross_attention_mask": seen[..., None].expand(-1, -1, -1, 2).long()} if items else {}


def _two_tiles(_):
    shape = {"aspect_ratio_ids": torch.tensor([2]), "aspect_ratio_mask": torch.ones(1, 2, dtype=torch.long)}
    return [IMAGE], {"pixel_values": _floats(1, 2, 3, 4, 4), **shape}


_LLAMA, _CLIP = LLAMA | {"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}
_AUDIO = {"num_mel_bins": 4, "d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
_AUDIO |= {"max_source_positions": 8, "model_type": "qwen2_audio_encoder"}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_MLLAMA_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "attention_heads": 2}
_MLLAMA_VISION |= {"image_size": 4, "patch_size": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
_MLLAMA_VISION |= {"vision_output_dim": 16, "max_num_tiles": 2, "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]]}


def _qwen3(name, text, **vision):
    vision |= {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "out_hidden_size": WIDTH, "num_heads": 2}
    vision |= {"patch_size": 2, "num_position_embeddings": 16}
    return MediaFamily(
        _of(name, text_config=LLAMA | text, vision_config=vision, image_token_id=IMAGE, video_token_id=VIDEO),
        _patches,
        by_token=lambda ids, _: {"mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO)},
    )


MEDIA = {
    "llava": MediaFamily(_of("llava", text_config=_LLAMA, vision_config=_CLIP, image_token_index=IMAGE), _picture),
    "idefics3": MediaFamily(
        _of("idefics3", text_config=_LLAMA, vision_config=VISION, image_token_id=IMAGE, scale_factor=1, pad_token_id=0),
        _picture,
        by_row=True,
    ),
    "llava_next": MediaFamily(
        _of(
            "llava_next",
            **{"text_config": _LLAMA, "vision_config": _CLIP, "image_token_index": IMAGE},
            image_grid_pinpoints=[[4, 4], [4, 8]],
        ),
        _tiles,
    ),
    "pixtral": MediaFamily(
        _of(
            "llava",
            **{"text_config": _LLAMA, "image_token_index": IMAGE, "vision_feature_select_strategy": "full"},
            vision_config=VISION | {"model_type": "pixtral", "image_size": 8},
        ),
        _any_size,
    ),
    "qwen2_vl": MediaFamily(
        _of(
            "qwen2_vl",
            **{"text_config": LLAMA | _MROPE, "image_token_id": IMAGE, "video_token_id": VIDEO},
            vision_config={"depth": 1, "embed_dim": 8, "hidden_size": WIDTH, "num_heads": 2, "patch_size": 2},
        ),
        _patches,
        by_token=lambda ids, _: {"mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO)},
    ),
    "qwen3_vl": _qwen3("qwen3_vl", _MROPE, deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen3("qwen3_5", DELTA),
    "gemma3": MediaFamily(
        _of(
            "gemma3",
            **{"text_config": LLAMA, "image_token_index": IMAGE, "mm_tokens_per_image": 4},
            vision_config=VISION | {"vision_use_head": False},
        ),
        _picture,
        by_token=lambda ids, _: {"token_type_ids": (ids == IMAGE).long()},
    ),
    "mllama": MediaFamily(
        _of(
            "mllama",
            text_config=LLAMA | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
            **{"vision_config": _MLLAMA_VISION, "image_token_index": IMAGE},
        ),
        _two_tiles,
        by_row=True,
        by_token=_seen_by_tiles,
    ),
    "idefics": MediaFamily(
        _of(
            "idefics",
            **{"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2},
            **{"num_attention_heads": 2, "vision_config": VISION | {"embed_dim": 8}},
        ),
        lambda _: ([IMAGE], {"pixel_values": _floats(1, 3, 4, 4)}),
        by_row=True,
        by_token=lambda ids, items: (
            {"image_attention_mask": (ids == IMAGE).cumsum(1)[..., None] == torch.arange(1, max(items, 1) + 1)}
            | ({} if items else {"pixel_values": torch.zeros(1, 1, 3, 4, 4, dtype=torch.float64)})
        ),
    ),
    "qwen2_audio": MediaFamily(
        _of("qwen2_audio", hf.AutoModelForSeq2SeqLM, text_config=_LLAMA, audio_config=_AUDIO, audio_token_index=IMAGE),
        _sound,
    ),
}
