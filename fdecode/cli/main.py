"""The `fdecode` command: parse its arguments, and turn errors into one line."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from fdecode.cli import batch, chat, explain, generate
from fdecode.cli.options import check_values
from fdecode.cli.terminal import OutputError, error_line
from fdecode.core.base.errors import DecodeError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, error_line(f"{message} (see `{self.prog} --help`)"))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fdecode", description="Decode text from a language model.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate.add_command(commands)
    chat.add_command(commands)
    batch.add_command(commands)
    explain.add_command(commands)
    arguments = parser.parse_args(argv)
    usual, warnings.formatwarning = warnings.formatwarning, lambda message, *_: error_line(str(message), "warning")
    try:
        check_values(arguments)
        return arguments.run(arguments)
    except DecodeError as error:
        sys.stderr.write(error_line(str(error)))
        return 1
    except KeyboardInterrupt:
        return 130
    except OutputError as error:
        with contextlib.suppress(OSError):  # keep Python from complaining again as it flushes
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error.__cause__, BrokenPipeError):  # the reader has seen enough
            return 141
        sys.stderr.write(error_line(f"Cannot write to stdout: {error.__cause__}."))
        return 1
    finally:
        warnings.formatwarning = usual
