"""`fdecode generate`: stream the answer to one prompt."""

import argparse
import sys
import time
from functools import partial

import fdecode as fd
from fdecode.cli.options import (
    add_decoding_options,
    begin_search,
    drafter,
    encode_prompt,
    grammar,
    load_model,
    sampler,
    stop,
)
from fdecode.cli.terminal import write


def add_command(commands: argparse._SubParsersAction) -> None:
    summary = "Stream the answer to a prompt to stdout, and report the speed on stderr."
    parser = commands.add_parser("generate", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("prompt", help="goes through the model's chat template, if it has one")
    add_decoding_options(parser)
    parser.set_defaults(run=_generate)


def _generate(arguments: argparse.Namespace) -> int:
    sampling = sampler(arguments)  # before the model loads, so that a bad value is reported at once
    model, tokenizer = load_model(arguments.model, arguments.compile)
    process = fd.chain(grammar(arguments, tokenizer), sampling)
    drafts = drafter(arguments, tokenizer)
    started = time.perf_counter()
    ids = encode_prompt(tokenizer, arguments.prompt)
    settings = {"max_new_tokens": arguments.max_new_tokens, "seed": arguments.seed, "stop": stop(arguments, tokenizer)}
    state = fd.init(model, ids, [1] * len(ids), **settings)
    step, state = begin_search(state, arguments.num_beams, drafts, sampled=sampling is not None)
    for state, (text,) in fd.stream(partial(step, model, process=process), state, tokenizer):  # noqa: B020, B007
        write(text)
    write("\n")
    _report(state.state, time.perf_counter() - started)
    return 0


def _report(state: fd.State, seconds: float) -> None:
    tokens = int(state.new_length)
    cut = "; stopped at --max-new-tokens" if state.finish_reason == fd.Finish.LENGTH else ""
    print(f"{tokens} tokens in {seconds:.2f} s ({tokens / seconds:.1f} tokens/s){cut}", file=sys.stderr)
