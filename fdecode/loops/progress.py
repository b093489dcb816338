"""The progress bar of `run`."""

import time
from collections.abc import Iterator

from fdecode.loops.decoding import Decoding, S

_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} rows [{elapsed}{postfix}]"
_INTERVAL = 0.25  # seconds. Reading a state makes the host wait for a GPU, so the bar does not read each one


def with_progress(states: Iterator[S], state: S) -> Iterator[S]:
    """The `states` that follow `state`. A bar shows how many rows have finished, and how fast tokens are chosen."""
    from tqdm.auto import tqdm  # in a notebook that has no widgets, this import warns

    before, steps = _chosen(state), 0
    began = shown = time.perf_counter()

    def show() -> None:
        bar.n, tokens = int(state.finished.sum()), _chosen(state) - before
        # A beam search has no tokens to count until it ends.
        rate = f", {tokens / (time.perf_counter() - began):,.1f} tokens/s" if tokens > 0 else ""
        bar.set_postfix_str(f"step {steps}{rate}")

    with tqdm(total=state.finished.numel(), initial=int(state.finished.sum()), bar_format=_FORMAT) as bar:
        try:
            for steps, state in enumerate(states, 1):  # noqa: B007 (`show` reads it)
                if time.perf_counter() - shown > _INTERVAL:
                    show()
                    shown = time.perf_counter()
                yield state
        finally:
            show()


def _chosen(search: Decoding) -> int:
    state = search.state
    return int((state.new_mask & ~state.inserted_mask).sum())
