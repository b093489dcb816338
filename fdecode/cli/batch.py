"""`fdecode batch`: answer a file of prompts, going on from wherever an earlier run stopped."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from tqdm import tqdm

import fdecode as fd
from fdecode.cli.jobs import Jobs
from fdecode.cli.options import SETTINGS, add_decoding_options, load_model, positive, sampler
from fdecode.cli.prompts import MAX_LINE, Json, Line, read_prompts, short_hash
from fdecode.cli.ranks import Ranks
from fdecode.cli.results import Results, result_of
from fdecode.cli.terminal import error_line
from fdecode.core.model.model import fingerprint


def add_command(commands: argparse._SubParsersAction) -> None:
    summary = "Answer a file of prompts. Run it again to go on after an interruption."
    parser = commands.add_parser("batch", help=summary, description=summary, allow_abbrev=False)
    about = f"text with a prompt on each line, or JSON Lines if named .jsonl; at most {MAX_LINE:,} characters a line"
    parser.add_argument("prompts", type=Path, metavar="PROMPTS", help=about)
    parser.add_argument("--output", type=Path, required=True, metavar="RESULTS", help="the JSON Lines file to add to")
    parser.add_argument("--batch-size", type=positive, default=8, metavar="N", help="prompts at once (default: 8)")
    add_decoding_options(parser)
    parser.set_defaults(run=_batch)


def _batch(arguments: argparse.Namespace) -> int:
    # What is cheap to check comes before the model loads.
    sampler(arguments)
    digests = [line.digest for line in read_prompts(arguments.prompts)]
    if not digests:
        raise fd.DecodeError(f"{arguments.prompts} holds no prompts.")
    with Ranks() as ranks:
        model, tokenizer = load_model(arguments.model, arguments.compile)
        jobs, settings = Jobs(model, tokenizer, arguments), _settings_hash(arguments, model)
        job = short_hash(settings + "".join(digests))

        def work(done: set[int], keep: Callable[[Json], None]) -> None:
            left = (line for line in _unchanged(arguments.prompts, digests) if line.index not in done)
            outcomes = _outcomes(jobs, islice(left, ranks.rank, None, ranks.count))
            ranks.collect((result_of(line, settings, outcome) for line, outcome in outcomes), keep)

        if ranks.rank:
            done, first_job = ranks.from_first(None)
            if job != first_job:
                raise fd.DecodeError(f"Rank {ranks.rank} has other prompts, settings or weights than rank 0.")
            work(done, lambda _: None)
            return 0
        with closing(Results(arguments.output, settings, digests)) as results:
            done, _ = ranks.from_first((set(results.done), job))
            return _write_results(results, len(digests), lambda keep: work(done, keep))


def _write_results(results: Results, total: int, work: Callable[..., None]) -> int:
    sys.stderr.writelines(map(error_line, results.errors))
    with tqdm(total=total, initial=len(results.done), unit="prompt") as progress:

        def keep(result: Json) -> None:
            results.add(result)
            if "error" in result:
                progress.write(error_line(result["error"]), file=sys.stderr, end="")
            progress.update()

        work(keep)
    if results.errors:
        sys.stderr.write(error_line(f"{len(results.errors)} of {total} prompts failed. Mend them, and run again."))
    return 1 if results.errors else 0


def _settings_hash(arguments: argparse.Namespace, model: fd.Model) -> str:
    """Of all that decides the results. Unset options are left out, so that new ones in a later release do no harm."""
    settings = {name: getattr(arguments, name) for name in (*SETTINGS, "max_new_tokens", "num_beams")}
    weights = fingerprint(model)
    settings |= {"seed": arguments.seed or 0, "model": weights.whole if weights else arguments.model}
    return short_hash(json.dumps({name: value for name, value in sorted(settings.items()) if value is not None}))


def _unchanged(path: Path, digests: list[str]) -> Iterator[Line]:
    lines = read_prompts(path)
    for digest in digests:
        line = next(lines, None)
        if line is None or line.digest != digest:
            raise fd.DecodeError(f"{path} changed while it was being read. Run again to go on.")
        yield line


def _outcomes(jobs: Jobs, lines: Iterable[Line]) -> Iterator[tuple[Line, dict[str, str]]]:
    refused: list[tuple[Line, dict[str, str]]] = []

    def states() -> Iterator[fd.State]:
        for line in lines:
            try:
                yield jobs.start(line)
            except fd.DecodeError as error:
                refused.append((line, {"error": str(error)}))

    for outcome in jobs.finish(states()):
        yield from (*refused, outcome)
        refused.clear()
    yield from refused
