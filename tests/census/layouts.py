"""Find by trial how a family takes images or sounds. Its own uncached pass is the judge."""

import inspect
import itertools
import re

import torch

from tests.census.tiny import SOURCE
from tests.support.media import MediaFamily

_SIDE, _MOST_PLACEHOLDERS = 32, 200
_WRONG_COUNT = re.compile(
    "tokens.*(match|features)|(match|features).*tokens|placeholder|ones in mask|masked_scatter|broadcast", re.I
)


def families(module):
    """Each layout in which the module runs a row."""
    takes = set(inspect.signature(module.forward).parameters)
    for kind, make, by_row in (*_images(module.config, takes), *_sounds(takes)):
        token = _setting(module.config, f"{kind}_token_id") or _setting(module.config, f"{kind}_token_index") or 100
        family = _counted(module, takes, token, make, by_row)
        if family is not None:
            yield family


def _counted(module, takes, token, make, by_row):
    """The family, once the number of placeholders for each size of item is found."""
    counts = {}

    def item(size):
        return [token] * counts[size], make(size)

    def by_token(ids, items):
        marks = (ids == token).long()
        types = {"token_type_ids": 1 - marks if module.config.model_type == "paligemma" else marks}
        known = types | dict.fromkeys(("mm_token_type_ids", "image_embeds_position_mask"), marks)
        return {name: each for name, each in known.items() if name in takes}

    family = MediaFamily(lambda: module, item, by_row, by_token)

    def runs(size, count):
        counts[size] = count
        try:
            family.oracle(family.row(size))
        except Exception as error:
            if not _WRONG_COUNT.search(str(error)):
                raise
            return False
        return True

    for size in (1, 2):
        try:
            if runs(size, _MOST_PLACEHOLDERS):  # it has no use for them
                counts[size] = 1
                continue
            # Some models take too few placeholders without a word, and old code makes many of one, which we refuse.
            fitting = (count for count in (*range(2, _MOST_PLACEHOLDERS), 1) if runs(size, count))
            counts[size] = next(count for count in fitting if count == 1 or not runs(size, count + 1))
        except Exception:
            return None
    return family


def _images(config, takes):
    patch = _setting(config, "patch_size") or _setting(config, "spatial_patch_size") or 16
    patch = patch if isinstance(patch, int) else patch[-1]

    def whole(*tiles):
        question = {"qformer_input_ids": torch.tensor([[5, 6]])} if "qformer_input_ids" in takes else {}
        return lambda _: {"pixel_values": torch.randn(1, *tiles, 3, _SIDE, _SIDE)} | question

    def sized(size):
        shape = (2 * patch, 2 * patch * (1 + size))
        return {"pixel_values": torch.randn(1, 3, *shape), "image_sizes": torch.tensor([shape])}

    def tiled(count):
        return lambda size: whole(count)(size) | {"image_sizes": torch.tensor([[_SIDE, _SIDE]])}

    def in_patches(*shape):
        def make(size):
            grid = {"image_grid_thw": torch.tensor([[1, 4, 4 * size]]), "image_merge_sizes": torch.tensor([2])}
            return {"pixel_values": torch.randn(16 * size, *shape)} | {k: v for k, v in grid.items() if k in takes}

        return make

    if "image_grid_thw" in takes:
        shapes = [(6 * patch**2,), (3 * patch**2,), (3, patch, patch)]
        yield from (("image", in_patches(*shape), False) for shape in shapes)
    elif "pixel_values" in takes:
        flat = [whole(), *([sized, tiled(2), tiled(3)] if "image_sizes" in takes else [])]
        yield from (*(("image", make, False) for make in flat), ("image", whole(), True))


def _sounds(takes):
    def spectrum(bins, is_time_last, mask):
        def make(size):
            features, heard = torch.randn(1, bins, 2 * SOURCE), torch.arange(2 * SOURCE)[None] < size * SOURCE
            return {"input_features": features if is_time_last else features.mT} | (
                {mask: heard.long()} if mask else {}
            )

        return make

    if "input_features" in takes:
        masks = [*sorted(takes & {"input_features_mask", "feature_attention_mask"}), None]
        yield from (
            ("audio", spectrum(*each), False) for each in itertools.product((80, 128, 160), (True, False), masks)
        )
    if "input_values" in takes:
        yield "audio", lambda _: {"input_values": torch.randn(1, 3200)}, False


def _setting(config, name):
    """The first value of that name in the config, or in a part of it."""
    parts = [getattr(config, part, None) for part in config.sub_configs]
    found = (getattr(config, name, None), *(_setting(part, name) for part in parts if hasattr(part, "sub_configs")))
    return next((value for value in found if value is not None), None)
