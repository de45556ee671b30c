"""The report's charts, as SVG text."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

Series = tuple[Sequence[float], Sequence[float]]
_COLOURS = ("#2563eb", "#ea580c")
_MOST_POINTS = 400


def chart(
    title: str, across: str, up: str, lines: Mapping[str, Series], diagonal: bool = False
) -> str:
    style = {"svg.fonttype": "none", "font.size": 9, "svg.hashsalt": title}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.2, 3))
        figure.subplots_adjust(left=0.17, right=0.97, bottom=0.15, top=0.9)
        axes = figure.add_subplot()
        for (label, (xs, ys)), colour in zip(lines.items(), _COLOURS, strict=False):
            marker = "o" if len(xs) <= 25 else ""
            axes.plot(_thin(xs), _thin(ys), color=colour, label=label, marker=marker, markersize=3)
        if diagonal:
            end = max(max([*xs, *ys], default=1) for xs, ys in lines.values())
            axes.plot([0, end], [0, end], color="#9ca3af", linestyle="--", linewidth=1)
        axes.set(title=title, xlabel=across, ylabel=up)
        axes.spines[["top", "right"]].set_visible(False)
        if len(lines) > 1:
            axes.legend(frameon=False)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _thin(values: Sequence[float]) -> list[float]:
    """Means of neighbours, so that a long run's page stays small."""
    if len(values) <= _MOST_POINTS:
        return list(values)
    return [float(part.mean()) for part in np.array_split(np.asarray(values), _MOST_POINTS)]
