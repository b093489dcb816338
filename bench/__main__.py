"""Run benchmark suites, print their tables, and with `--write` put them into docs/performance.md."""

import argparse
import importlib
import re
from pathlib import Path

from bench.harness import Row, machine

SUITES = ("decoding", "overhead", "control", "search", "assisted", "transforms", "batching")
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def table(rows: list[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def write(suite: str, text: str) -> None:
    between = re.compile(f"(<!-- {suite} -->\n).*?(<!-- end -->)", re.DOTALL)
    page, found = between.subn(lambda match: f"{match[1]}\n{text}\n\n{match[2]}", PAGE.read_text())
    if not found:
        raise SystemExit(f"{PAGE.name} has no place marked <!-- {suite} -->")
    PAGE.write_text(page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds (default: %(default)s)")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {sorted(unknown)}")
    for suite in arguments.suites or SUITES:
        rows = []
        for row in importlib.import_module(f"bench.{suite}").rows(arguments.repeats):
            rows.append(row)
            print(table(rows) if len(rows) == 1 else table(rows).splitlines()[-1], flush=True)
        method = f"`python -m bench {suite}`, {arguments.repeats} rounds, on {machine()}."
        print(method, end="\n\n")
        if arguments.write:
            write(suite, f"{table(rows)}\n\n{method}")


if __name__ == "__main__":
    main()
