"""The options that say what to decode with, and how."""

import argparse
import importlib.util
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fdecode as fd
from fdecode.loops.run import Decoding
from fdecode.text.tokenizer import FastTokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# In the order in which they apply.
_SAMPLING: dict[str, tuple[Callable[[float], fd.Processor], type, str]] = {
    "temperature": (fd.temperature, float, "divide the logits by this; 0 is greedy"),
    "top_k": (fd.top_k, int, "keep this many of the best tokens"),
    "top_p": (fd.top_p, float, "keep the best tokens up to this total probability"),
    "min_p": (fd.min_p, float, "keep the tokens at least this share as likely as the best"),
}
# The options from which processors and stops are built.
SETTINGS = (*_SAMPLING, "stop", "json_schema", "regex")


def add_decoding_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--max-new-tokens", type=positive, default=256, metavar="N", help="default: %(default)s")
    about = "say why, if the model cannot take the fast step; with --no-compile, never call a compiler"
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help=about)
    search = parser.add_mutually_exclusive_group()
    search.add_argument("--draft", metavar="MODEL", help="go faster with a smaller model's guesses; same output")
    search.add_argument("--lookup", action="store_true", help="go faster by guessing from the prompt; same output")
    search.add_argument("--num-beams", type=positive, default=1, metavar="N", help="search with this many beams")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--json-schema", type=_json_file, metavar="FILE", help="write JSON that fits this schema")
    shape.add_argument("--regex", metavar="PATTERN", help="write text that matches this pattern")
    sampling = parser.add_argument_group("sampling", "Decoding is greedy unless an option other than --seed is given.")
    sampling.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    for name, (_, kind, text) in _SAMPLING.items():
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X", help=text)


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**62:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _json_file(path: str) -> object:
    try:
        return json.loads(Path(path).read_bytes())  # given bytes, `json` detects UTF-16 and byte-order marks
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as JSON: {error}") from None


def grammar(arguments: argparse.Namespace, tokenizer: FastTokenizer) -> fd.Processor | None:
    if arguments.json_schema is not None:
        return fd.json_schema(arguments.json_schema, tokenizer)
    return None if arguments.regex is None else fd.regex(arguments.regex, tokenizer)


def stop(arguments: argparse.Namespace, tokenizer: FastTokenizer) -> fd.Stop | None:
    return fd.stop_strings(arguments.stop, tokenizer) if arguments.stop else None


def sampler(arguments: argparse.Namespace) -> fd.Processor | None:
    """The sampling options as a processor, or None if there are none."""
    values = vars(arguments)
    processors = [build(values[name]) for name, (build, _, _) in _SAMPLING.items() if values[name] is not None]
    return fd.chain(*processors) if processors else None


def drafter(arguments: argparse.Namespace, tokenizer: FastTokenizer) -> fd.Drafter | None:
    if arguments.draft is None:
        return fd.prompt_lookup() if arguments.lookup else None
    draft, draft_tokenizer = load_model(arguments.draft, arguments.compile)
    return fd.draft_model(draft, tokenizer=tokenizer, draft_tokenizer=draft_tokenizer)


def begin_search(
    state: fd.State, beams: int, drafts: fd.Drafter | None, *, sampled: bool
) -> tuple[Callable[..., Decoding], Decoding]:
    if beams > 1:
        return fd.beam_step, (fd.beam_sample_init if sampled else fd.beam_init)(state, beams)
    if drafts is not None:
        return partial(fd.assisted_step, do_sample=sampled), fd.assisted_init(state, drafts)
    return fd.sample_step if sampled else fd.greedy_step, state


def load_model(name: str, compile: bool | None) -> tuple[fd.Model, FastTokenizer]:
    """The optimized model, and its tokenizer."""
    if importlib.util.find_spec("transformers") is None:
        raise fd.DecodeError("The command line needs transformers. Install fdecode with its `hf` extra.")
    from fdecode.hf.load import load

    module, tokenizer = load(name)
    return fd.optimize(fd.wrap(module), compile=compile), tokenizer


def encode_prompt(tokenizer: FastTokenizer, prompt: str | list[dict[str, object]]) -> list[int]:
    """Messages, or a user's one turn, through the chat template. Where there is none, a text goes in as it is."""
    try:
        json.dumps(prompt, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise fd.DecodeError("The prompt is not valid text in this terminal's encoding.") from None
    if not tokenizer.chat_template:
        if not isinstance(prompt, str):
            raise fd.DecodeError("This model has no chat template, so it cannot take `messages`. Give a `prompt`.")
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    except Exception as error:  # a template is a program, and may raise anything
        raise fd.DecodeError(f"The model's chat template refuses this prompt: {error}") from error
