"""Show that a long, silent job is alive."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm


@contextlib.contextmanager
def stages(title: str, count: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that begins the next stage. On a terminal, the clock goes on between stages."""
    done = threading.Event()
    with tqdm(desc=title, total=count, bar_format="{desc}: stage {n} of {total}{postfix} [{elapsed}]") as bar:

        def begin(stage: str) -> None:
            bar.n += 1
            bar.set_postfix_str(stage)

        def tick() -> None:
            while bar.fp.isatty() and not done.wait(1):
                bar.refresh()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield begin
        finally:
            done.set()
