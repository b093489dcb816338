"""The `fdecode` command: parse its arguments, and turn errors into one line."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fdecode.cli import batch, generate
from fdecode.cli.terminal import error_line
from fdecode.core.base.errors import DecodeError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, error_line(f"{message} (see `{self.prog} --help`)"))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fdecode", description="Decode text from a language model.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate.add_command(commands)
    batch.add_command(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except DecodeError as error:
        sys.stderr.write(error_line(str(error)))
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough; keep Python from complaining as it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
