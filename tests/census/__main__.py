"""`python -m tests.census [Class ...]`. With no class it takes them all, and rewrites the table in docs/census.md."""

import multiprocessing
import re
import sys
from pathlib import Path

import torch
import transformers as hf

from tests.census import check
from tests.census.tiny import CLASSES

PAGE = Path(__file__).parents[2] / "docs" / "census.md"


def table(verdicts):
    lines = ["| result | classes | which |", "| --- | --- | --- |"]
    for kind in (check.SHARED, check.RIGHT, check.REFUSED, check.UNBUILT, check.WRONG, check.CRASHED):
        names = [marked(name, verdict) for name, verdict in verdicts.items() if verdict.kind == kind]
        lines.append(f"| {kind.capitalize()} | {len(names)} | {', '.join(names)} |")
    return "\n".join([*lines, "", f"`make census`, with transformers {hf.__version__} and torch {torch.__version__}."])


def marked(name, verdict):
    return (f"**{short(name)}**" if verdict.is_fast else short(name)) + "†" * verdict.with_media


def short(name):
    """A family with several classes keeps their endings."""
    stem = re.compile(r"_?(For[A-Z]\w+|LMHeadModel|ModelWithLMHead|WithLMHeadModel)$")
    alike = [other for other in CLASSES if stem.sub("", other) == stem.sub("", name)]
    return stem.sub("", name) if len(alike) == 1 or name.endswith("ForCausalLM") else name


def main(names):
    verdicts, chosen = {}, names or sorted(CLASSES, key=str.lower)
    with multiprocessing.get_context("spawn").Pool(initializer=check.quiet) as pool:
        for name, verdict in zip(chosen, pool.imap(check.verdict, chosen), strict=True):
            verdicts[name] = verdict
            print(f"{name}: {verdict.kind}{', media too' * verdict.with_media}. {verdict.reason}", flush=True)
    if not names:
        before, _, after = re.split(r"<!-- (?:census|end) -->", PAGE.read_text())
        PAGE.write_text(f"{before}<!-- census -->\n\n{table(verdicts)}\n\n<!-- end -->{after}")
    return any(verdict.kind in (check.WRONG, check.CRASHED) for verdict in verdicts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
