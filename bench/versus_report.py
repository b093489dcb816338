"""The tables and the chart of the `versus` suite."""

import statistics
from collections.abc import Callable
from pathlib import Path

from bench.harness import Row, Timing, table

_OURS, _RIVAL = ("no compiler", "optimized"), "CTranslate2"


def render(records: list[Row]) -> str:
    def by_engine(cell: Callable[[Row, str], str]) -> list[Row]:
        return [{"case": _title(each)} | {name: cell(each, name) for name in each["engines"]} for each in records]

    means = [
        {"geometric mean of the speed-ups": name}
        | {f"over {other}": f"{_mean_speedup(records, name, other):.2f}×" for other in ("generate", _RIVAL)}
        | {f"least over {_RIVAL}": f"{min(_speedup(each, name, _RIVAL) for each in records):.2f}×"}
        for name in _OURS
    ]
    rates = [
        row
        | {f"optimized over {other}": f"{_speedup(each, 'optimized', other):.2f}×" for other in ("generate", _RIVAL)}
        for row, each in zip(by_engine(_rate), records, strict=True)
    ]
    sections = {
        "Tokens a second": rates,
        "Time to the first token, ms": by_engine(lambda each, name: f"{_first_token(each, name) * 1e3:.0f}"),
        "Peak memory beside the weights, MB": by_engine(_memory),
    }
    return "\n\n".join([table(means), *(f"### {title}\n\n{table(rows)}" for title, rows in sections.items())])


def draw(records: list[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(each["model"] for each in records))
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    colours = {"generate": "#b8b8b8", "no compiler": "#56b4e9", "optimized": "#0060a0"}
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    for model, panel in zip(models, panels, strict=True):
        cases = [each for each in records if each["model"] == model]
        for place, (name, colour) in enumerate(colours.items()):
            lengths = [_speedup(each, name, _RIVAL) for each in cases]
            panel.barh([row + (place - 1) / 4 for row in range(len(cases))], lengths, 0.25, color=colour, label=name)
        panel.axvline(1, color="#d55e00", linewidth=1, label=_RIVAL)
        panel.set(title=model, yticks=range(len(cases)), yticklabels=[each["case"] for each in cases])
    panels[0].invert_yaxis()
    figure.supxlabel(f"speed, as a multiple of {_RIVAL}'s", fontsize="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})


def _title(record: Row) -> str:
    return f"{record['model']}, {record['case']}"


def _timing(record: Row, name: str) -> Timing:
    return Timing(record["engines"][name]["seconds"], None)


def _speedup(record: Row, name: str, other: str) -> float:
    return _timing(record, name).speedup_over(_timing(record, other))


def _mean_speedup(records: list[Row], name: str, other: str) -> float:
    return statistics.geometric_mean(_speedup(each, name, other) for each in records)


def _rate(record: Row, name: str) -> str:
    return _timing(record, name).rate(record["results"] * record["new_tokens"])


def _first_token(record: Row, name: str) -> float:
    return statistics.median(record["engines"][name]["first_token_seconds"])


def _memory(record: Row, name: str) -> str:
    peak = record["engines"][name]["peak_bytes"]
    return "–" if peak is None else f"{peak / 1e6:.0f}"
