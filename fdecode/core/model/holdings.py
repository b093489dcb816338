"""Check that thousands of places still hold the same objects, with no Python loop."""

from collections.abc import Callable
from itertools import chain
from operator import call, is_
from typing import Any, TypeAlias

Holder: TypeAlias = dict[Any, Any]  # a `__dict__`, or any dict that was found in one


class Holdings:
    """Which object each of many places held. They are kept in flat lists, since a step finds the CPU's caches cold."""

    def __init__(self) -> None:
        self.dicts: list[Holder] = []
        self.keys: list[object] = []
        self.entries: list[object] = []
        self.instances: list[object] = []
        self.classes: list[type] = []
        self.getters: list[Callable[[], object]] = []
        self.results: list[object] = []

    def entry(self, holder: Holder, key: object) -> object:
        self.dicts.append(holder)
        self.keys.append(key)
        self.entries.append(holder.get(key))
        return self.entries[-1]

    def whole(self, holder: Holder) -> None:
        self.result(holder.__len__)
        for key in holder:
            self.entry(holder, key)

    def class_of(self, instance: object) -> None:
        self.instances.append(instance)
        self.classes.append(type(instance))

    def result(self, getter: Callable[[], object]) -> object:
        self.getters.append(getter)
        self.results.append(getter())
        return self.results[-1]

    def are_unchanged(self) -> bool:
        now = chain(map(dict.get, self.dicts, self.keys), map(type, self.instances), map(call, self.getters))
        try:
            return all(map(is_, now, chain(self.entries, self.classes, self.results)))
        except Exception:  # a user's container now holds what cannot be compared
            return False
