"""The options that the commands have in common: what to decode with, and how."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch

import fdecode as fd
from fdecode.processors.grammars.builders import MAX_DIGITS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BUDGET = 256

SAMPLING: dict[str, tuple[Callable[[float], fd.Processor], type, str]] = {
    "temperature": (fd.temperature, float, "divide the logits by this; 0 is greedy"),
    "top_k": (fd.top_k, int, "keep this many of the best tokens; 0 keeps all"),
    "top_p": (fd.top_p, float, "keep the best tokens up to this total probability"),
    "min_p": (fd.min_p, float, "keep the tokens at least this share as likely as the best"),
}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--model", default=DEFAULT_MODEL, help="a model or LoRA adapter: a hub name or a folder (default: %(default)s)")
    add("--device", type=_device, help="such as cpu, cuda:1 or mps (default: cuda if there is one)")
    about = "default: float32 on a CPU, and elsewhere auto, which is the checkpoint's"
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), help=about)
    add("--quantize", type=int, choices=(8, 4), metavar="BITS", help="round the weights to 8 or 4 bits")
    about = "say why, if the model is not fast, and fuse a GPU's operators; with --no-compile, never call a compiler"
    add("--compile", action=argparse.BooleanOptionalAction, help=about)


def add_decoding_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add = (text := parser.add_argument_group("the text")).add_argument
    add("--system", metavar="TEXT", help="the system message, for chats that have none")
    about = "a variable for the chat template, such as enable_thinking=false; may be repeated"
    add("--template-option", type=_variable, action="append", metavar="NAME=VALUE", help=about)
    add("--max-new-tokens", type=positive, metavar="N", help=f"default: the model's, or {DEFAULT_BUDGET}")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--keep-special-tokens", action="store_true", help="show markers such as <think>, and the eos")
    shape = text.add_mutually_exclusive_group()
    shape.add_argument("--json-schema", type=_schema_file, metavar="FILE", help="write JSON that fits this schema")
    shape.add_argument("--regex", metavar="PATTERN", help="write text that matches this pattern")
    add("--lenient", action="store_true", help="take schema keywords that can be checked only at the end")
    about = f"the most digits in a row in a JSON number (default: {MAX_DIGITS})"
    add("--max-digits", type=positive, metavar="N", help=about)

    about = "The model's stored settings apply unless these override them. Any of the first four turns sampling on."
    add = (choosing := parser.add_argument_group("choosing tokens", about)).add_argument
    for name, (_, kind, about) in SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X", help=about)
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, tokens that have appeared are less likely")
    add("--ignore-stored", action="append", metavar="NAME", help="leave out this stored setting; may be repeated")
    add("--ignore-stored-settings", action="store_true", help="take nothing but the eos from its generation config")
    search = choosing.add_mutually_exclusive_group()
    search.add_argument(
        "--draft", metavar="MODEL", help="go faster with the guesses of a smaller model or a head; same output"
    )
    search.add_argument("--lookup", action="store_true", help="go faster by guessing from the prompt; same output")
    search.add_argument("--num-beams", type=positive, metavar="N", help="search with this many beams")


def check_values(arguments: argparse.Namespace) -> None:
    """Refuse a number that is out of range before the model loads."""
    builders = {name: build for name, (build, _, _) in SAMPLING.items()} | {"repetition_penalty": fd.repetition_penalty}
    for name, build in builders.items():
        if (value := getattr(arguments, name, None)) is not None:
            build(value)


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**62:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"must be a device such as cpu, cuda or cuda:1, got {text!r}") from None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator is not None and accelerator.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise argparse.ArgumentTypeError(f"torch finds {count} {device.type} devices here, so there is no {text}")
    return torch.device("cpu") if device.type == "cpu" else device


def _variable(text: str) -> tuple[str, object]:
    """The value is JSON if it can be, and else text. Python's `False` must not become a text, which is true."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, such as enable_thinking=false; got {text!r}")
    try:
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return name, value


def _schema_file(path: str) -> object:
    try:
        schema = json.loads(Path(path).read_bytes())  # given bytes, `json` detects UTF-16 and byte-order marks
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as JSON: {error}") from None
    if schema is not True and not isinstance(schema, dict):
        raise argparse.ArgumentTypeError(f"a schema is a JSON object, but {path} holds {json.dumps(schema):.40}")
    return schema
