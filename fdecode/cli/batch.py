"""`fdecode batch`: answer a file of prompts, going on from wherever an earlier run stopped."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path

from tqdm import tqdm

import fdecode as fd
from fdecode.cli.answers import Answerer
from fdecode.cli.fields import Json
from fdecode.cli.jobs import Jobs
from fdecode.cli.loading import load_model
from fdecode.cli.options import DEFAULT_BUDGET, SAMPLING, add_decoding_options, positive
from fdecode.cli.prompts import Request, read_prompts, short_hash
from fdecode.cli.ranks import Ranks
from fdecode.cli.results import Results, error_of, result_of
from fdecode.cli.terminal import error_line
from fdecode.core.model.fingerprint import Fingerprint
from fdecode.core.model.model import fingerprint
from fdecode.core.model.places import IDLE_SETTING

# The flags that decide the results, besides those that have defaults.
_HASHED = (
    *(*SAMPLING, "stop", "json_schema", "regex", "repetition_penalty", "max_digits"),
    *("system", "template_option", "keep_special_tokens"),
)


def add_command(commands: argparse._SubParsersAction) -> None:
    summary = "Answer a file of prompts. Run it again to go on after an interruption."
    parser = commands.add_parser("batch", help=summary, description=summary, allow_abbrev=False)
    about = "a .jsonl, .json, .csv or .tsv file, or else text with a prompt on each line"
    parser.add_argument("prompts", type=Path, metavar="PROMPTS", help=about)
    parser.add_argument("--output", type=Path, required=True, metavar="RESULTS", help="the JSON Lines file to add to")
    parser.add_argument("--batch-size", type=positive, default=8, metavar="N", help="prompts at once (default: 8)")
    about = "of the prompts, such as windows-1252 (default: UTF-8, UTF-16 or UTF-32)"
    parser.add_argument("--encoding", type=_encoding, metavar="NAME", help=about)
    add_decoding_options(parser)
    parser.set_defaults(run=_batch)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"must be an encoding of text, such as windows-1252; got {name!r}") from None
    return name


def _batch(arguments: argparse.Namespace) -> int:
    digests = [request.digest for request in read_prompts(arguments.prompts, arguments.encoding)]
    if not digests:
        raise fd.DecodeError(f"{arguments.prompts} holds no prompts.")
    with Ranks() as ranks:
        answerer = Answerer(load_model(arguments.model, arguments), arguments)
        weights = fingerprint(answerer.model)
        flags = _hash_of_flags(arguments, weights)
        current = _hash_with_stored(flags, answerer)
        config = _hashes_of_config(arguments.model, weights)
        job = short_hash(current + config + "".join(digests))

        def work(done: set[int], settings: str, version: int, keep: Callable[[Json], None]) -> None:
            jobs = Jobs(answerer if settings == current else answerer.with_flags_alone())
            left = (request for request in _unchanged(arguments, digests) if request.index not in done)
            outcomes = jobs.outcomes(islice(left, ranks.rank, None, ranks.count))
            origin = f"{settings}.{config}"
            ranks.collect((result_of(request, origin, outcome, version) for request, outcome in outcomes), keep)

        if ranks.rank:
            done, settings, version, first_job = ranks.from_first(None)
            if job != first_job:
                raise fd.DecodeError(f"Rank {ranks.rank} has other prompts, settings or weights than rank 0.")
            work(done, settings, version, lambda _: None)
            return 0
        advice_taken = "--lenient" if arguments.lenient else None  # it changes no answer that could be given without it
        with closing(Results(arguments.output, [current, flags], config, digests, advice_taken)) as results:
            done, settings, version, _ = ranks.from_first((set(results.done), results.settings, results.version, job))
            return _write_results(results, len(digests), lambda keep: work(done, settings, version, keep))


def _write_results(results: Results, total: int, work: Callable[..., None]) -> int:
    sys.stderr.writelines(map(error_line, results.errors))
    with tqdm(total=total, initial=len(results.done), unit="prompt") as progress:

        def keep(result: Json) -> None:
            results.add(result)
            if (error := error_of(result)) is not None:
                progress.write(error_line(error), file=sys.stderr, end="")
            progress.update()

        work(keep)
    if results.errors:
        advice = "Mend them where they stand, and run again. Do not delete them, since results go by position."
        sys.stderr.write(error_line(f"{len(results.errors)} of {total} prompts failed. {advice}"))
    return 1 if results.errors else 0


def _hash_of_flags(arguments: argparse.Namespace, weights: Fingerprint | None) -> str:
    """Of the flags and the weights, as the first results files have it. Unset flags are left out, so more can come."""
    flags = {name: value for name in _HASHED if (value := getattr(arguments, name)) is not None and value is not False}
    flags |= {"seed": arguments.seed or 0, "model": weights.whole if weights else arguments.model}
    flags |= {"max_new_tokens": arguments.max_new_tokens or DEFAULT_BUDGET, "num_beams": arguments.num_beams or 1}
    return short_hash(json.dumps(dict(sorted(flags.items()))))


def _hash_with_stored(flags: str, answerer: Answerer) -> str:
    """Of all that decides the results."""
    loaded, vocabulary = answerer.loaded, answerer.tokenizer.get_vocab()
    stored = {**loaded.stored, "num_beams": answerer.num_beams}
    if answerer.arguments.max_new_tokens is not None:
        stored = {name: value for name, value in stored.items() if name not in ("max_new_tokens", "max_length")}
    parts = [flags, stored, loaded.eos, loaded.tokenizer.chat_template, vocabulary, loaded.adapter_scales]
    return short_hash(json.dumps(parts, sort_keys=True))


def _hashes_of_config(name: str, weights: Fingerprint | None) -> str:
    """As it is stored, which a newer transformers leaves alone; and as it is loaded, which saving it again does."""
    from fdecode.hf.load import stored_config

    stored = stored_config(name)
    forms = _deciding(stored), weights.settings if weights else stored
    return ".".join(short_hash(json.dumps(form, sort_keys=True)) for form in forms)


def _deciding(config: Mapping[str, object]) -> dict[str, object]:
    """Without what says only how the checkpoint was made."""
    kept = {name: value for name, value in config.items() if not (name[:1] == "_" or IDLE_SETTING.fullmatch(name))}
    return {name: _deciding(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _unchanged(arguments: argparse.Namespace, digests: list[str]) -> Iterator[Request]:
    requests = read_prompts(arguments.prompts, arguments.encoding)
    for digest in digests:
        request = next(requests, None)
        if request is None or request.digest != digest:
            raise fd.DecodeError(f"{arguments.prompts} changed while it was being read. Run again to go on.")
        yield request
