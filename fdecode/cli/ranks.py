"""The processes of one `torchrun`. Each has its own copy of the model, and the first alone writes the results."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from fdecode.cli.fields import Json
from fdecode.core.public import DecodeError

_PATIENCE = timedelta(days=7)  # a rank that is done waits for the slowest; torchrun itself notices a dead one


class Ranks:
    """A context with `rank` and `count`. Outside torchrun there is one rank, and no process group."""

    def __enter__(self) -> Ranks:
        self.rank, self.count = 0, 1
        if distributed.is_available() and distributed.is_torchelastic_launched():
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            distributed.init_process_group("gloo", timeout=_PATIENCE)
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and distributed.is_available() and distributed.is_torchelastic_launched():
            distributed.destroy_process_group()

    def from_first(self, value: object) -> Any:
        """The first rank's `value`, on every rank."""
        box = [value]
        if self.count > 1:
            _talk(distributed.broadcast_object_list, box, src=0)
        return box[0]

    def collect(self, results: Iterable[Json], keep: Callable[[Json], None]) -> None:
        """Give every rank's results, as they come and one at a time, to the first rank's `keep`."""
        if self.rank:
            for result in results:
                _talk(distributed.send_object_list, [result], dst=0)
            _talk(distributed.send_object_list, [None], dst=0)
            return
        lock = threading.Lock()

        def keep_all(source: Iterable[Json]) -> None:
            for result in source:
                with lock:
                    keep(result)

        others = [_in_background(keep_all, iter(_receiver(rank), None)) for rank in range(1, self.count)]
        keep_all(results)
        for other in others:
            other.result()


def _receiver(rank: int) -> Callable[[], Json | None]:
    def receive() -> Json | None:
        _talk(distributed.recv_object_list, box := [None], src=rank)
        return box[0]

    return receive


def _in_background(work: Callable[..., None], *arguments: object) -> Future[None]:
    """In a daemon thread: an executor's would keep the process alive after an error or an interrupt."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _talk(operation: Callable[..., object], box: Sequence[object], **peer: int) -> None:
    try:
        operation(box, **peer)
    except RuntimeError as error:
        raise DecodeError("Another process of this run has stopped. Run it again to go on.") from error
