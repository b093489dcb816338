"""Load the model that the options name, with the settings that were stored beside it."""

import argparse
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

import fdecode as fd
from fdecode.api.generate.options import APPLIED_BY_TRANSFORMERS, REFUSED
from fdecode.api.generate.processing import SAMPLING_OPTIONS
from fdecode.api.snapshots import Method, into_snapshot
from fdecode.text.tokenizer import FastTokenizer

_FOLLOWED = {
    *APPLIED_BY_TRANSFORMERS,
    *("do_sample", "max_new_tokens", "max_length", "num_beams", "length_penalty", "early_stopping"),
} - {*REFUSED, "max_time"}
# Each with the values at which it changes nothing.
_NOT_FOLLOWED = REFUSED | {"num_beam_groups": (1,), "penalty_alpha": (0,), "force_words_ids": (), "max_time": ()}
_OF_DRAFTS = {"use_mtp", "speculation_type"}  # these change no token, and only `--draft` turns a head on


@dataclass(frozen=True, eq=False)
class Loaded:
    model: fd.Model
    tokenizer: FastTokenizer
    stored: Mapping[str, object]  # options of `generate`
    eos: list[int]
    adapter_scales: list[float]  # these bear on the results, but are not among the weights
    trained_positions: int | None  # a model with RoPE takes more, but not well


def load_model(name: str, arguments: argparse.Namespace) -> Loaded:
    if importlib.util.find_spec("transformers") is None:
        raise fd.DecodeError("The command line needs transformers. Install fdecode with its `hf` extra.")
    from fdecode.hf.generate.config import set_fields
    from fdecode.hf.load import load, trained_positions
    from fdecode.hf.wrappers import generation_config_of

    device = arguments.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # On a CPU, half precision rounds differently from batch to batch, and a snapshot stores 16 bits if that is exact.
    module, tokenizer = load(name, device, arguments.dtype or ("float32" if device.type == "cpu" else "auto"))
    config = None if arguments.ignore_stored_settings else generation_config_of(module)
    stored = {} if config is None else _followed(set_fields(config), arguments.ignore_stored or [])
    scalings = (vars(layer).get("scaling") for layer in module.modules())
    scales = [scale for scaling in scalings if isinstance(scaling, dict) for scale in scaling.values()]
    model = _tuned(module, device, arguments)
    own_eos = [tokenizer.eos_token_id] if tokenizer.eos_token_id in range(model.vocab_size) else []
    eos = list(dict.fromkeys(model.special_tokens.eos.tolist() + own_eos))
    return Loaded(model, tokenizer, stored, eos, scales, trained_positions(module))


def _tuned(module: nn.Module, device: torch.device, arguments: argparse.Namespace) -> fd.Model:
    """Off the CPU, a live model reads the module's own weights, where a snapshot would copy them."""
    if device.type == "cpu" or arguments.quantize:
        model = into_snapshot(module, Method(arguments.compile, bits=arguments.quantize))
        return fd.optimize(model, compile=arguments.compile)  # only to say what it lacks
    return fd.optimize(fd.wrap(module), live=True, compile=arguments.compile)


def _followed(stored: dict[str, object], ignored: list[str]) -> dict[str, object]:
    if unknown := sorted({*ignored} - _FOLLOWED - _NOT_FOLLOWED.keys() - _OF_DRAFTS):
        raise fd.DecodeError(f"--ignore-stored takes the name of a setting, such as top_k; got {unknown[0]!r:.60}.")
    stored = {name: value for name, value in stored.items() if name not in ignored}
    for name in sorted(stored.keys() & _NOT_FOLLOWED.keys()):
        if stored[name] not in _NOT_FOLLOWED[name]:
            raise fd.DecodeError(
                f"The model stores `{name}`, which the command line lacks. `--ignore-stored {name}` leaves it out."
            )
    # Without a stored `do_sample`, a stored temperature is a leftover, and a flag must not wake it.
    followed = _FOLLOWED if stored.get("do_sample") else _FOLLOWED - SAMPLING_OPTIONS.keys()
    return {name: value for name, value in stored.items() if name in followed}
