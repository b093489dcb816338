"""The table and the chart of the `versus` suite."""

import math
import statistics
from collections.abc import Callable
from pathlib import Path

from bench.harness import Row, Timing, table

_OURS, _RIVAL = ("wrapped", "no compiler", "optimized"), "CTranslate2"


def render(records: list[Row]) -> str:
    def mean(ratio: Callable[[Row, str], float], name: str) -> str:
        return f"{statistics.geometric_mean(ratio(each, name) for each in records):.2f}×"

    def spread(name: str, other: str) -> str:
        ratios = [_speedup(each, name, other) for each in records]
        return f"**{statistics.geometric_mean(ratios):.2f}×** ({min(ratios):.2f} to {max(ratios):.2f})"

    return table(
        [
            {"engine": name}
            | {f"speed over {other}": "–" if name == other else spread(name, other) for other in ("generate", _RIVAL)}
            | {"time to the first token, of generate's": mean(_first_token, name)}
            | {"memory beside the weights, of generate's": mean(_memory, name)}
            for name in (*_OURS, _RIVAL)
        ]
    )


def draw(records: list[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(each["model"] for each in records))
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    colours = {"generate": "#b8b8b8", "wrapped": "#009e73", "no compiler": "#56b4e9", "optimized": "#0060a0"}
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    for model, panel in zip(models, panels, strict=True):
        cases = [each for each in records if each["model"] == model]
        for place, (name, colour) in enumerate(colours.items()):
            lengths = [_speedup(each, name, _RIVAL) for each in cases]
            panel.barh([row + (place - 1.5) / 5 for row in range(len(cases))], lengths, 0.2, color=colour, label=name)
        panel.axvline(1, color="#d55e00", linewidth=1, label=_RIVAL)
        panel.set(title=model, yticks=range(len(cases)), yticklabels=[each["case"] for each in cases])
    panels[0].invert_yaxis()
    figure.supxlabel(f"speed, as a multiple of {_RIVAL}'s", fontsize="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})


def _timing(record: Row, name: str) -> Timing:
    return Timing(record["engines"][name]["seconds"], None)


def _speedup(record: Row, name: str, other: str) -> float:
    return _timing(record, name).speedup_over(_timing(record, other))


def _first_token(record: Row, name: str) -> float:
    ours, theirs = (Timing(record["engines"][each]["first_token_seconds"], None) for each in (name, "generate"))
    return theirs.speedup_over(ours)


def _memory(record: Row, name: str) -> float:
    """A rise of under a megabyte counts as one. It is NaN where the system does not tell."""
    ours, theirs = (record["engines"][each]["peak_bytes"] for each in (name, "generate"))
    return math.nan if ours is None or theirs is None else max(ours, 1e6) / max(theirs, 1e6)
