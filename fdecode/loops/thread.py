"""The engine's thread. Others reach its worker only through messages, which it reads between turns."""

import asyncio
import atexit
import contextlib
import contextvars
import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from fdecode.core.public import DecodeError
from fdecode.extend import count_calls
from fdecode.loops.batches import Request
from fdecode.loops.decoding import Decoding
from fdecode.loops.pauses import Pause
from fdecode.loops.worker import Client, Watch, Worker

GRACE = 0.5  # seconds that an interrupted program waits for the call that is running
_HOPS = 8  # rounds of an event loop: enough for a result to pass through `gather` and `wait_for`
_SILENCE = 0.1  # seconds without a request, after which a busy event loop is not waited for


class _Answer(Future[Decoding]):
    """A future that refuses to be waited for where the wait could never end."""

    def __init__(self, thread: "EngineThread") -> None:
        super().__init__()
        self.thread = thread

    def result(self, timeout: float | None = None) -> Decoding:
        self._check(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check(timeout)
        return super().exception(timeout)

    def _check(self, timeout: float | None) -> None:
        if not self.done():
            self.thread.check_can_answer(would_wait=True)
            if timeout is None:
                self.thread.check_not_pausing()


class EngineThread:
    def __init__(self, worker: Worker, max_waiting: int) -> None:
        self.worker, self.max_waiting, self.process = worker, max_waiting, os.getpid()
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.lock = threading.RLock()  # reentrant, since the garbage collector may cancel a request at any point
        self.futures: set[Future[Decoding]] = set()  # of the requests that have not ended
        self.woken: set[asyncio.AbstractEventLoop] = set()
        self.pauses: dict[Pause, object] = {}  # each with the task or the thread that is inside it
        self.unread: set[Future[None]] = set()  # of those that wait for the thread
        self.requests, self.is_open, self.stopped = 0, True, Future[None]()
        self.stopped.set_running_or_notify_cancel()
        with count_calls() as self.counts:
            context = contextvars.copy_context()
        serve = partial(context.run, _in_these_modes(self._serve, worker.model.device))
        self.thread = threading.Thread(target=serve, name="fdecode engine", daemon=True)
        atexit.register(self.interrupt)  # a thread that is inside torch when Python exits would crash it
        self.thread.start()

    def is_in_this_process(self) -> bool:
        return os.getpid() == self.process

    def check_can_answer(self, *, would_wait: bool) -> None:
        if not self.is_in_this_process():
            raise DecodeError(
                "This `Engine` runs in the parent process, and `os.fork` copies no thread. Make another here."
            )
        if threading.current_thread() is self.thread and (would_wait or self.worker.is_stepping):
            raise DecodeError(
                "A step cannot ask its own `Engine` or wait for it, since it runs on the engine's only thread. Call "
                "`fd.forward` or `fd.run` there, or move the request to a coroutine."
            )

    def check_not_pausing(self) -> None:
        if self.pauses and _caller() in list(self.pauses.values()):
            raise DecodeError("No request goes on inside `engine.paused()`. Wait for its result after that block.")

    def pause(self, pause: Pause) -> Future[None]:
        self.check_can_answer(would_wait=True)
        with self.lock:
            self._check_open()
            if pause in self.pauses:
                raise DecodeError("This `engine.paused()` is in use. Call it again for each block.")
            self.pauses[pause] = _caller()
            return self._between_turns(partial(self.worker.pause, keep_caches=pause.keeps_caches))

    def unpause(self, pause: Pause) -> Future[None]:
        with self.lock:
            del self.pauses[pause]
            return self._between_turns(self.worker.unpause) if self.is_open else self.stopped

    def _between_turns(self, message: Callable[[], None]) -> Future[None]:
        """The future is done once the thread has read the message, or has ended. Hold the lock."""
        (is_read := Future[None]()).set_running_or_notify_cancel()

        def read() -> None:
            message()
            self.unread.remove(is_read)
            is_read.set_result(None)

        self.unread.add(is_read)
        self.inbox.put(read)
        return is_read

    def _check_open(self) -> None:
        if not self.is_open:
            raise DecodeError("This `Engine` has been closed, since its `with` block has ended. Make another.")

    def send(self, request: Request, state: Decoding, watch: Watch | None) -> Future[Decoding]:
        client = Client(_Answer(self), watch)
        with self.lock:
            self._check_open()
            if len(self.futures) >= self.max_waiting:  # a thread may see a result just before `_on_end` does
                self.futures = {future for future in list(self.futures) if not future.done()}
            if len(self.futures) >= self.max_waiting:
                raise DecodeError(f"The engine has `max_waiting` requests already, {self.max_waiting}. Try later.")
            self.requests += 1
            self.futures.add(client.future)
            client.future.add_done_callback(partial(self._on_end, request))
            self.inbox.put(partial(self.worker.add, request, state, client))
        return client.future

    def resume(self, request: Request) -> None:
        self.inbox.put(partial(self.worker.resume, request))

    def wait_for(self, loop: asyncio.AbstractEventLoop) -> None:
        """Have the next model call wait until the coroutines that are ready on this loop have run."""
        with self.lock:
            self.woken.add(loop)

    def close(self) -> None:
        """Cancel what remains. The thread ends after the call that it is in."""
        with self.lock:
            self.is_open, futures = False, list(self.futures)
        for future in futures:
            future.cancel()
        self.inbox.put(lambda: None)

    def interrupt(self) -> None:
        """End it at once. Python gives Ctrl-C only to the main thread, so a long call must be passed it."""
        if not self.is_in_this_process():
            return
        self.close()
        if not wait([self.stopped], GRACE).done:
            thread, error = ctypes.c_ulong(self.thread.ident or 0), ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
            wait([self.stopped], GRACE)

    def _on_end(self, request: Request, future: Future[Decoding]) -> None:
        with self.lock:
            self.futures.discard(future)
        if future.cancelled():
            future.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would never hear of it
            self.inbox.put(partial(self.worker.cancel, request))

    def _serve(self) -> None:
        try:
            while self.is_open:
                if self.worker.is_idle:
                    self.inbox.get()()
                self._let_coroutines_run()
                for _ in range(self.inbox.qsize()):
                    self.inbox.get()()
                if self.is_open and not self.worker.pauses:
                    self.worker.turn()
        except BaseException as error:  # no request's own fault, so nobody may be left waiting
            with self.lock:
                self.is_open, futures = False, list(self.futures)
            for future in futures:
                with contextlib.suppress(Exception):
                    future.set_exception(error)
        finally:
            atexit.unregister(self.interrupt)
            self.worker.clear()
            self.inbox, self.woken = SimpleQueue(), set()
            for future in (*self.unread, self.stopped):
                future.set_result(None)

    def _let_coroutines_run(self) -> None:
        """Their next requests then share one call, and do not trickle in while it runs."""
        with self.lock:
            loops, self.woken = self.woken, set()
        for loop in loops:
            have_run, seen = threading.Event(), self.inbox.qsize()
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(_after_hops, _HOPS, have_run)
                while not have_run.wait(_SILENCE) and seen < self.inbox.qsize() < self.worker.queue.max_rows:
                    seen = self.inbox.qsize()
        with self.lock:
            self.woken -= loops  # what has just been sent has been waited for


def _caller() -> object:
    """The running task, or else this thread."""
    with contextlib.suppress(RuntimeError):  # there is no event loop
        return asyncio.current_task() or threading.current_thread()
    return threading.current_thread()


def _after_hops(count: int, event: threading.Event) -> None:
    if count:
        asyncio.get_running_loop().call_soon(_after_hops, count - 1, event)
    else:
        event.set()


def _in_these_modes(run: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """The function under this thread's grad, inference and autocast modes, and on its stream."""
    grad, inference, kind = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), device.type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind)) if casts else contextlib.nullcontext()
    backend: Any = None if kind == "cpu" else getattr(torch, kind, None)
    stream = backend.stream(backend.current_stream(device)) if hasattr(backend, "stream") else contextlib.nullcontext()

    def wrapped() -> None:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), autocast, stream:
            run()

    return wrapped
