"""`fdecode explain`: say how a model would run."""

import argparse

import fdecode as fd
from fdecode.cli.loading import load_model
from fdecode.cli.options import add_model_options
from fdecode.cli.terminal import write


def add_command(commands: argparse._SubParsersAction) -> None:
    summary = "Say how the other commands would run a model, and why if that is not the fastest way."
    parser = commands.add_parser("explain", help=summary, description=summary, allow_abbrev=False)
    add_model_options(parser)
    parser.set_defaults(run=_explain, ignore_stored_settings=True)


def _explain(arguments: argparse.Namespace) -> int:
    write(f"{fd.explain(load_model(arguments.model, arguments).model)}\n")
    return 0
