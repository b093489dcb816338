"""Run benchmark suites, print their tables, and with `--write` renew those that docs/performance.md has."""

import argparse
import importlib
import json
import re
from pathlib import Path

from bench.harness import machine, table

SUITES = (
    "llama",
    "llama_todays",
    "architectures",
    "snapshots",
    "live",
    "versus",
    "sharing",
    "hybrid",
    "pool",
    "research",
    "training",
    "chat",
    "memory",
    "overhead",
    "guards",
    "shortcuts",
    "control",
    "assisted",
    "transforms",
    "batching",
    "engine",
    "loops",
    "soak",
    "release",
)
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def write(suite: str, text: str) -> None:
    between = re.compile(f"(<!-- {suite} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(between.sub(lambda match: f"{match[1]}\n{text}\n\n{match[2]}", PAGE.read_text()))


def run(name: str, arguments: argparse.Namespace) -> None:
    """A suite yields its `rows`. One whose rows are raw numbers also has `render` for text and `draw` for a chart."""
    suite = importlib.import_module(f"bench.{name}")
    rows = list(suite.rows(arguments.repeats))
    rounds = f" {arguments.repeats} round{'s' * (arguments.repeats > 1)}," if getattr(suite, "TIMED", True) else ""
    method = f"`python -m bench {name}`,{rounds} on {machine(*getattr(suite, 'LIBRARIES', ()))}."
    arguments.json.mkdir(parents=True, exist_ok=True)
    (arguments.json / f"{name}.json").write_text(json.dumps({"method": method, "rows": rows}, indent=1) + "\n")
    text = f"{getattr(suite, 'render', table)(rows)}\n\n{method}"
    print(text, end="\n\n", flush=True)
    if arguments.write:
        write(name, text)
        if hasattr(suite, "draw"):
            suite.draw(rows, PAGE.with_name(f"{name}.svg"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds (default: %(default)s)")
    parser.add_argument("--write", action="store_true", help="rewrite the manual's tables and chart")
    about = "where each suite's figures go as JSON (default: %(default)s)"
    parser.add_argument("--json", type=Path, default=Path("build/bench"), metavar="FOLDER", help=about)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {sorted(unknown)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    for name in arguments.suites or SUITES:
        run(name, arguments)


if __name__ == "__main__":
    main()
