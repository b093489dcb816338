"""A checkpoint's safetensors files as a state dict whose matrices are read only when they are used."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Shaped
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, cached_files

from fdecode.core.model.deferred import Deferred
from fdecode.core.public import DecodeError

_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def file_of(name: str, file: str) -> str | None:
    """Where a model at a hub name or in a folder has that file, if it has it."""
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, file, **quietly)


def deferred_weights(name: str) -> dict[str, Shaped[Tensor, "..."]] | None:
    """None if the model has no such files."""
    if (single := file_of(name, SAFE_WEIGHTS_NAME)) is not None:
        return _weights_in(single)
    if (index := file_of(name, SAFE_WEIGHTS_INDEX_NAME)) is None:
        return None
    if not (files := json.loads(Path(index).read_bytes()).get("weight_map")):
        raise DecodeError(f"Its {SAFE_WEIGHTS_INDEX_NAME} names no files.")
    paths = cached_files(name, sorted(set(files.values()))) or ()
    return {key: weight for path in paths for key, weight in _weights_in(path).items()}


def _weights_in(path: str) -> dict[str, Shaped[Tensor, "..."]]:
    """safetensors checks the file. But it reads a tensor only whole, or maps a file whole, which may not fit."""
    try:
        checked = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise DecodeError(f"{Path(path).name} is damaged: {error}") from error
    with checked, open(path, "rb") as file:
        entries, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()

        def weight(key: str) -> Shaped[Tensor, "..."]:
            shape, dtype, (offset, _) = entries[key]["shape"], entries[key]["dtype"], entries[key]["data_offsets"]
            if dtype not in _TYPES or len(shape) < 2 or not all(shape):
                return checked.get_tensor(key)
            return Deferred(shape, _TYPES[dtype], partial(_read, path, start + offset, shape[1:], _TYPES[dtype]))

        return {key: weight(key) for key in checked.offset_keys()}


def _read(path: str, offset: int, row: list[int], dtype: torch.dtype, first: int, end: int) -> Float[Tensor, "_ ..."]:
    size = math.prod(row) * dtype.itemsize
    values = np.fromfile(path, np.uint8, (end - first) * size, offset=offset + first * size)
    return torch.from_numpy(values).view(dtype).view(end - first, *row)
