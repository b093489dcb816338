"""Decode tokens from PyTorch models with pure functions."""

from fdecode.core import checking as _checking  # noqa: F401 (first, to see the other modules load)

# isort: split
from fdecode.api.generate import generate
from fdecode.api.wrap import optimize, wrap
from fdecode.core.choose import greedy, sample
from fdecode.core.edit import append, rewind
from fdecode.core.errors import DecodeError
from fdecode.core.forward import forward, forward_each
from fdecode.core.model import Model
from fdecode.core.noise import noise, reseed
from fdecode.core.read import completions, last_tokens
from fdecode.core.rows import select_rows, with_extras
from fdecode.core.shapes import resize_mask, resize_token_type_ids
from fdecode.core.signature import Signature
from fdecode.core.special_tokens import SpecialTokens
from fdecode.core.start import init
from fdecode.core.state import Finish, State
from fdecode.core.turns import next_turn
from fdecode.loops.run import iterate, run
from fdecode.loops.stream import stream
from fdecode.processors.bans import suppress_tokens
from fdecode.processors.compose import Processor, chain
from fdecode.processors.lengths import min_new_tokens
from fdecode.processors.truncation import temperature, top_k, top_p
from fdecode.steps.simple import greedy_step, sample_step

__all__ = [
    "DecodeError",
    "Finish",
    "Model",
    "Processor",
    "Signature",
    "SpecialTokens",
    "State",
    "append",
    "chain",
    "completions",
    "forward",
    "forward_each",
    "generate",
    "greedy",
    "greedy_step",
    "init",
    "iterate",
    "last_tokens",
    "min_new_tokens",
    "next_turn",
    "noise",
    "optimize",
    "reseed",
    "resize_mask",
    "resize_token_type_ids",
    "rewind",
    "run",
    "sample",
    "sample_step",
    "select_rows",
    "stream",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
    "with_extras",
    "wrap",
]
