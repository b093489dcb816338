"""`fdecode generate`: stream the answer to one prompt."""

import argparse
import sys
import time

import fdecode as fd
from fdecode.cli.answers import Answerer
from fdecode.cli.loading import load_model
from fdecode.cli.options import add_decoding_options
from fdecode.cli.terminal import write


def add_command(commands: argparse._SubParsersAction) -> None:
    summary = "Stream the answer to a prompt to stdout, and report the speed on stderr."
    parser = commands.add_parser("generate", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("prompt", help="goes through the model's chat template, if it has one")
    add_decoding_options(parser)
    parser.set_defaults(run=_generate)


def _generate(arguments: argparse.Namespace) -> int:
    answerer, request = Answerer(load_model(arguments.model, arguments), arguments), {"prompt": arguments.prompt}
    started = time.perf_counter()
    state = answerer.start(request, arguments.seed)
    for state, text in answerer.stream(state, answerer.rules(request)):  # noqa: B007, B020
        write(text)
    write("\n")
    report(state, time.perf_counter() - started)
    return 0


def report(state: fd.State, seconds: float) -> None:
    tokens = int(state.new_length)
    cut = "; stopped at --max-new-tokens" if state.finish_reason == fd.Finish.LENGTH else ""
    print(f"{tokens} tokens in {seconds:.2f} s ({tokens / seconds:.1f} tokens/s){cut}", file=sys.stderr)
