"""Save a state to one safetensors file, and load it in any process."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.api.saving.files import write_atomically
from fdecode.api.saving.state_format import VERSIONS, Header, from_format, to_format, version_of, with_saved_tracks
from fdecode.core.base.pytrees import Tensors
from fdecode.core.forward.dispatch import in_grad_mode
from fdecode.core.forward.encoder import encode
from fdecode.core.model.fingerprint import Fingerprint
from fdecode.core.model.model import fingerprint
from fdecode.core.public import DecodeError, Model, State, Stop, forward, init
from fdecode.core.state.state import check_runnable, logits_of
from fdecode.core.state.tracks import TrackFn, check_tracks
from fdecode.extend import check_model

_FORMAT = "fdecode.state"


def save_state(model: Model, state: State, path: str | os.PathLike[str]) -> None:
    """Write the state to a safetensors file, atomically. It holds no pickle, and no cache: `forward` recomputes that.

    >>> import os, tempfile
    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=3), [1])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fd.save_state(counter, state, f"{folder}/state.safetensors")
    ...     os.listdir(folder)
    ['state.safetensors']

    Args:
        model: The model that the state belongs to. The file remembers a fingerprint of its weights.
        state: A `State`. Its stop and its `track` functions are not saved, but what those have tracked is.
        path: The file, which is replaced if it exists.
    """
    check_model(model)
    check_runnable(state)
    version = model.weights.version()
    stale = state.cache is not None and not state.cache.version.matches(version)
    if stale or state.vocab_size != model.vocab_size:
        raise DecodeError("`state` was computed with other weights than `model` has now. Give the model that made it.")
    tensors, header = to_format(model, state)
    header["model"], header["weights"], header["settings"] = fingerprint(model) or (None, {}, {})
    header["adapters"] = version.adapters
    if header["model"] is None and model.parts.encoder is None:
        tensors["probe"] = _probe(model)
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    text = json.dumps(header)
    metadata = {"format": _FORMAT, "version": version_of(tensors), "header": text, "sha256": _checksum(tensors, text)}
    try:
        write_atomically(Path(path), [safetensors.torch.save(tensors, metadata)])
    except OSError as error:
        raise DecodeError(f"Cannot write the state to {path}: {error.strerror}.") from error


def load_state(
    model: Model, path: str | os.PathLike[str], *, stop: Stop | None = None, track: Mapping[str, TrackFn] | None = None
) -> State:
    """The state that `save_state` wrote, ready to go on with the same tokens. It has no `logits` until `forward`.

    A damaged file, or one that was saved with other weights, is refused.

    >>> import tempfile
    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=3), [1])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fd.save_state(counter, state, f"{folder}/state.safetensors")
    ...     loaded = fd.load_state(counter, f"{folder}/state.safetensors")
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter), loaded))
    [[1, 2, 3]]

    Args:
        model: The same model. A module and its `optimize` snapshot count as the same.
        path: The file.
        stop: The state's stop, if it had one.
        track: The state's `track` functions, if it had any, under the same names.
    """
    check_model(model)
    check_tracks(track)
    tensors, header = _read(path)
    tensors = {name: tensor.to(model.device) for name, tensor in tensors.items()}
    if not _is_same_model(model, own := fingerprint(model), tensors, header):
        raise DecodeError(f"{path} was saved with another model. Load it with the same weights, in the same dtype.")
    _check_adapters(path, header, model, own)
    if own and (name := own.other_setting(own._replace(settings=header.get("settings", {})))):
        raise DecodeError(
            f"{path} was saved with another model: its `{name}` was {header['settings'][name]!r:.40}, and is now "
            f"{own.settings[name]!r:.40}. Load it with the same config."
        )
    if not callable(stop) and (header["has_stop"] or stop is not None):
        raise DecodeError(f"A file cannot hold a state's stop. Give it as `stop=`, a function, to load {path}.")
    state = with_saved_tracks(from_format(model, tensors, header, stop), tensors, track or {})
    if state.prompt.encoder is None or state.prompt.encoder.outputs is not None:
        return state
    return in_grad_mode(model, lambda: encode(model, state))


def _read(path: str | os.PathLike[str]) -> tuple[Tensors, Header]:
    try:
        with safetensors.safe_open(Path(path), "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise DecodeError(f"Cannot read {path}: it is missing, damaged or not a saved state ({error}).") from error
    if metadata.get("sha256") != _checksum(tensors, metadata.get("header", "")):
        raise DecodeError(f"{path} is damaged: its contents do not match its checksum.")
    return tensors, json.loads(metadata["header"])


def _check_format(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if metadata.get("format") != _FORMAT:
        raise DecodeError(f"{path} is a safetensors file, but not one that `fd.save_state` wrote.")
    if metadata.get("version") not in VERSIONS:
        raise DecodeError(
            f"{path} has format version {metadata.get('version')!r:.20}, and this release reads up to {VERSIONS[-1]}. "
            "Upgrade fdecode."
        )


def _checksum(tensors: Tensors, header: str) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_adapters(path: str | os.PathLike[str], header: Header, model: Model, own: Fingerprint | None) -> None:
    """Adapters may be loaded under other names, so these are compared only if the weights have kept theirs."""
    saved, is_named_alike = header.get("adapters"), own and own.by_name.keys() == header.get("weights", {}).keys()
    if is_named_alike and saved != list(model.weights.version().adapters):
        raise DecodeError(
            f"{path} was saved with other adapters switched on: {saved!r:.80}. Switch to those to load it."
        )


def _is_same_model(model: Model, own: Fingerprint | None, tensors: Tensors, header: Header) -> bool:
    has_encoder = header["encoder_options"] is not None
    if header["vocab_size"] != model.vocab_size or has_encoder != (model.parts.encoder is not None):
        return False
    if "probe" in tensors:
        return torch.allclose(_probe(model), tensors["probe"], rtol=1e-3, atol=1e-3, equal_nan=True)
    return header["model"] is None or bool(own and own.matches(Fingerprint(header["model"], header.get("weights", {}))))


def _probe(model: Model) -> Float[Tensor, "1 vocab"]:
    """The logits after a fixed prompt, which identify a model whose weights cannot be read."""
    ids = [token % model.vocab_size for token in (0, 1, 2)]
    state = forward(model, init(model, [ids], [[1] * len(ids)], max_new_tokens=1, seed=0))
    return logits_of(state).detach().float()
