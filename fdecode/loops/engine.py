"""The engine: many concurrent programs, one batch."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, wait
from typing import NamedTuple, cast

from fdecode.core.public import DecodeError, Model, State
from fdecode.extend import check_count, check_model, check_state
from fdecode.loops.batches import Request, Step, request_for
from fdecode.loops.decoding import Decoding, S
from fdecode.loops.donors import Donors
from fdecode.loops.pauses import Pause
from fdecode.loops.queue import Queue
from fdecode.loops.run import is_finished
from fdecode.loops.stream import NewText
from fdecode.loops.thread import GRACE, EngineThread
from fdecode.loops.worker import Watch, Worker
from fdecode.text.tokenizer import Tokenizer

_AHEAD = 8  # steps that `iterate` may take before its reader has seen them
_SIZES = {"cpu": (32, 512), "cuda": (256, 4096)}  # the rows and the tokens in one call


class Stats(NamedTuple):
    requests: int = 0
    calls: int = 0
    tokens_run: int = 0
    tokens_reused: int = 0


class Engine:
    """Batches the model calls of many concurrent programs, each of which gets what it would get alone.

    It is a context manager, plain or async, and leaving the block cancels what remains. Steps run on its own thread.

    >>> import asyncio
    >>> async def main():
    ...     states = [fd.init(counter, [[start]], max_new_tokens=2) for start in (0, 5)]
    ...     async with fd.Engine(counter) as engine:
    ...         return await asyncio.gather(*(engine.run(partial(fd.greedy_step, counter), each) for each in states))
    >>> [fd.completions(state) for state in asyncio.run(main())]
    [[[1, 2]], [[6, 7]]]

    Args:
        model: The model that the steps use.
        max_rows: The most rows in one model call. A state with more is refused. By default 32, or 256 on a GPU.
        max_tokens: The most tokens in one model call, so that a long prompt does not stall the others. By default
            512, or 4,096 on a GPU.
        keep_tokens: How many tokens of ended requests it keeps, for later ones that begin the same.
        max_waiting: With so many requests that have not ended, it refuses more.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        keep_tokens: int = 16384,
        max_waiting: int = 10000,
    ) -> None:
        check_model(model)
        rows, tokens = _SIZES.get(model.device.type, _SIZES["cpu"])
        max_rows, max_tokens = rows if max_rows is None else max_rows, tokens if max_tokens is None else max_tokens
        check_count("max_rows", max_rows)
        check_count("max_tokens", max_tokens)
        check_count("keep_tokens", keep_tokens, least=0)
        check_count("max_waiting", max_waiting)
        self._worker = Worker(model, Queue(max_rows, max_tokens), Donors(model, keep_tokens))
        self._max_waiting = max_waiting
        self._thread: EngineThread | None = None

    async def run(self, step: Callable[[S], S], state: S) -> S:
        """As `fd.run`. Cancelling the task frees its rows."""
        return cast(S, await self._ask(_checked(step), state))

    async def forward(self, state: State) -> State:
        """As `fd.forward`, for a loop of your own."""
        check_state(state)
        return cast(State, await self._ask(None, state))

    async def iterate(self, step: Callable[[S], S], state: S) -> AsyncGenerator[S, None]:
        """As `fd.iterate`, but it may be a few steps ahead of its reader. Leaving the loop frees its rows."""
        feed = _Feed(self._opened(), request := _request(_checked(step), state))
        future = self._send(request, state, feed.put)
        del state  # lets go of its cache
        try:
            future.add_done_callback(lambda _: feed.put(None))
            while (following := await feed.get()) is not None:
                yield cast(S, following)
            await asyncio.wrap_future(future)  # raises if it failed or was cancelled
        finally:
            future.cancel()

    async def stream(
        self, step: Callable[[S], S], state: S, tokenizer: Tokenizer, *, skip_special_tokens: bool = True
    ) -> AsyncGenerator[tuple[S, list[str]], None]:
        """As `fd.stream`: the states of `iterate`, each with its rows' new text."""
        is_finished(state)  # raises for what is no state
        text = NewText(state.state, tokenizer, skip_special_tokens=skip_special_tokens)
        async with contextlib.aclosing(self.iterate(step, state)) as states:
            async for state in states:
                yield state, text.since_last(state.state)

    def submit(self, step: Callable[[S], S], state: S) -> Future[S]:
        """`run` for threads. The future can be cancelled until it is done."""
        return cast(Future[S], self._send(_request(_checked(step), state), state))

    def paused(self, *, keep_cache: bool = False) -> Pause:
        """A context manager, plain or async, inside which no model call or step runs, so that the weights may change.

        Entering waits for the call under way. Afterwards the requests go on under the new weights. They compute their
        caches again, or with `keep_cache` go on from the old ones, as after `fd.keep_cache`. So does a state from
        before the pause that is only sent later.
        """
        if not isinstance(keep_cache, bool):
            raise DecodeError(f"`keep_cache` must be True or False, got {keep_cache!r:.80}.")
        return Pause(self._opened(), keep_cache)

    @property
    def stats(self) -> Stats:
        """So far: the `.requests` taken, the model's `.calls`, their `.tokens_run`, and `.tokens_reused` instead."""
        if (thread := self._thread) is None:
            return Stats()
        return Stats(thread.requests, thread.counts.calls, thread.counts.tokens, self._worker.tokens_reused)

    def __enter__(self) -> Engine:
        if self._thread is not None:
            raise DecodeError("An `Engine` serves one `with` block. Make another.")
        self._thread = EngineThread(self._worker, self._max_waiting)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if (thread := self._thread) is None or not thread.is_in_this_process():
            return
        thread.close()
        if kind is KeyboardInterrupt:
            thread.interrupt()
        else:
            wait([thread.stopped], GRACE if kind is asyncio.CancelledError else None)

    async def __aenter__(self) -> Engine:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt or (thread := self._thread) is None or not thread.is_in_this_process():
            return self.__exit__(kind)
        thread.close()
        # Under `asyncio.run`, Ctrl-C comes as a cancellation. The thread then ends by itself, or when Python exits.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.wrap_future(thread.stopped), GRACE if kind is asyncio.CancelledError else None
            )

    def _opened(self) -> EngineThread:
        if self._thread is None:
            raise DecodeError("An `Engine` works only inside its block: `with fd.Engine(model) as engine:`.")
        self._thread.check_can_answer(would_wait=False)
        return self._thread

    def _send(self, request: Request, state: Decoding, watch: Watch | None = None) -> Future[Decoding]:
        self._worker.queue.check_size(state)
        return self._opened().send(request, state, watch)

    def _ask(self, step: Step | None, state: Decoding) -> asyncio.Future[Decoding]:
        thread, loop = self._opened(), asyncio.get_running_loop()
        thread.check_not_pausing()
        thread.wait_for(loop)  # other tasks may be about to ask too
        future = self._send(_request(step, state), state)
        future.add_done_callback(lambda _: thread.wait_for(loop))
        return asyncio.wrap_future(future)


class _Feed:
    """The states of one request, on their way from the engine's thread to a coroutine. None follows the last."""

    def __init__(self, thread: EngineThread, request: Request) -> None:
        self.thread, self.request, self.loop = thread, request, asyncio.get_running_loop()
        self.states: asyncio.Queue[tuple[Decoding | None, bool]] = asyncio.Queue()
        self.sent = self.read = 0
        thread.wait_for(self.loop)

    def put(self, state: Decoding | None) -> bool:
        """Returns whether the reader keeps up. If not, the request waits until it has read this state."""
        self.sent += 1
        keeps_up = self.sent - self.read < _AHEAD
        self.thread.wait_for(self.loop)
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self.loop.call_soon_threadsafe(self.states.put_nowait, (state, keeps_up))
        return keeps_up

    async def get(self) -> Decoding | None:
        if self.states.empty():
            self.thread.check_not_pausing()
        state, kept_up = await self.states.get()
        self.read += 1
        if not kept_up:
            self.thread.resume(self.request)
        return state


def _request(step: Step | None, state: Decoding) -> Request:
    is_finished(state)  # raises for what is no state
    return request_for(step, state)


def _checked(step: Callable[[S], S]) -> Step:
    if not callable(step) or inspect.iscoroutinefunction(step):
        raise DecodeError(f"`step` must be a plain function from a state to the next, got {step!r:.80}.")
    return step
