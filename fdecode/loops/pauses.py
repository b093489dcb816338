"""Stop the engine between two calls, so that the weights may change, and then make its states fit for the new ones."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar, cast, runtime_checkable

from fdecode.core.public import State

T = TypeVar("T")


@runtime_checkable
class Pausable(Protocol):
    def pause(self, pause: Pause) -> Future[None]:
        """The future is done once no call runs."""
        ...

    def unpause(self, pause: Pause) -> Future[None]:
        """It is done once the engine has seen the weights as the pause has left them."""
        ...


class Pause:
    """What `Engine.paused` returns: a context manager, plain or async."""

    def __init__(self, engine: Pausable, keeps_caches: bool) -> None:
        self.engine, self.keeps_caches = engine, keeps_caches

    def __enter__(self) -> None:
        is_paused = self.engine.pause(self)
        try:
            is_paused.result()
        except BaseException:  # an interrupt
            self.engine.unpause(self)
            raise

    def __exit__(self, *_: object) -> None:
        self.engine.unpause(self).result()

    async def __aenter__(self) -> None:
        is_paused = self.engine.pause(self)
        try:
            await asyncio.wrap_future(is_paused)
        except BaseException:  # a cancellation
            self.engine.unpause(self)
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(self.engine.unpause(self))


def map_states(change: Callable[[State], State], node: T) -> T:
    """A search with `change` applied to each `State` in its dataclasses, tuples, lists and dicts."""
    if isinstance(node, State):
        return cast(T, change(node))
    if isinstance(node, tuple | list):
        parts = dict(enumerate(node))
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        parts = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    else:
        parts = node if isinstance(node, dict) else {}
    changed = {key: new for key, old in parts.items() if (new := map_states(change, old)) is not old}
    if not changed:
        return node
    if isinstance(node, tuple | list):
        return cast(T, getattr(node, "_make", type(node))((parts | changed).values()))
    if isinstance(own := copy.copy(node), dict):
        own.update(changed)
    else:
        for name, value in changed.items():
            object.__setattr__(own, str(name), value)  # it may be frozen
    return own
