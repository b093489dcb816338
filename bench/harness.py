"""Time contenders in turn, so that a noisy machine slows them all alike."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


@dataclass(frozen=True)
class Timing:
    """One contender's seconds in each round, and what it returned."""

    seconds: list[float]
    result: Any

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def rate(self, count: float) -> str:
        """So many per second: the median, and half the range as a share of it."""
        spread = (max(self.seconds) - min(self.seconds)) / 2 / self.median
        return f"{count / self.median:.1f} ±{spread:.0%}"

    def speedup_over(self, other: "Timing") -> float:
        """The median of the ratios within each round."""
        return statistics.median(theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True))


def race(contenders: Mapping[str, Callable[[], Any]], repeats: int, *, warm_up: bool = True) -> dict[str, Timing]:
    """One untimed round to warm up, then `repeats` timed ones, in alternating order."""
    timings = {name: Timing([], run() if warm_up else None) for name, run in contenders.items()}
    for round_ in range(repeats):
        for name in list(contenders)[:: -1 if round_ % 2 else 1]:
            started = time.perf_counter()
            contenders[name]()
            timings[name].seconds.append(time.perf_counter() - started)
    return timings


def require_equal(case: str, **results: Any) -> None:
    """A speed means nothing if the answers differ."""
    (first, expected), *others = results.items()
    for name, result in others:
        if not (torch.equal(result, expected) if isinstance(result, torch.Tensor) else result == expected):
            raise SystemExit(f"{case}: {name} and {first} gave different tokens")


def table(rows: list[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def machine(*others: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    family = f" (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else ""
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", *others))
    return f"{facts.get('model name', platform.processor())}{family}, {torch.get_num_threads()} threads, {libraries}"
