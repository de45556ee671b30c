"""The report's charts, as SVG text."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clickmill.config.operations import ScheduleConfig
from clickmill.metrics.counts import Metrics
from clickmill.metrics.evidence import Z95
from clickmill.operations.registry.series import Point
from clickmill.storage.event_log import EventReader
from clickmill.storage.store import Manifests, Output

Series = tuple[Sequence[float], Sequence[float]]
_COLOURS, _GREY, _RED = ("#2563eb", "#ea580c", "#15803d"), "#9ca3af", "#b91c1c"
_MOST_POINTS = 400


def draw_charts(outputs: Mapping[str, Output]) -> dict[str, list[str]]:
    """A run's charts, by the section of the page that shows them."""
    manifests = Manifests.of(outputs)
    candidates = manifests.quantize.candidates if "quantize" in manifests else []
    return {
        "model": _model_charts(outputs["train"], manifests.evaluate.curves),
        "candidates": _candidate_charts(candidates) if candidates else [],
    }


def draw_days(next_days: Mapping[str, Metrics]) -> str:
    """Chart each model's AUC on its next day, with any 95% interval. Keys are ISO dates."""

    def plot(axes: Axes) -> None:
        days = np.array([*next_days], "datetime64[D]")
        aucs = np.array([metrics["auc"] for metrics in next_days.values()], float)
        errors = Z95 * np.array([each["auc_stderr"] for each in next_days.values()], float)
        few = np.isnan(errors)
        style: dict[str, Any] = {"color": _COLOURS[0], "marker": "o", "markersize": 3}
        axes.errorbar(days[~few], aucs[~few], errors[~few], ecolor=_GREY, label="95%", **style)
        if few.any():
            axes.scatter(days[few], aucs[few], color=_GREY, marker="x", label="too few clicks")
        ticks = days[:: -(-len(days) // 6)]
        axes.set_xticks(ticks, [str(day)[5:] for day in ticks])

    xlabel = f"the model's day, from {min(next_days)}"
    return _chart("Each model on its next day", xlabel, "AUC", plot)


def draw_champion(points: Sequence[Point], limits: ScheduleConfig) -> list[str]:
    """Chart the champion's AUC and calibration by date, with the versions and the recipe's limits.

    Days without dates go by when they were scored.
    """
    is_dated = points[-1].day is not None
    moments = [p.day or f"{datetime.fromtimestamp(p.time, UTC):%Y-%m-%dT%H:%M:%S}" for p in points]
    days = np.array(moments, "datetime64[s]")

    def plot(key: str, bounds: Sequence[float], axes: Axes) -> None:
        values = np.array([getattr(point, key) for point in points], float)
        errors = Z95 * np.array([point.auc_stderr for point in points], float)
        style: dict[str, Any] = {"color": _COLOURS[0], "marker": "o", "markersize": 3}
        axes.errorbar(days, values, errors if key == "auc" else None, ecolor=_GREY, **style)
        for bound in bounds:
            axes.axhline(bound, color=_RED, linestyle="--", linewidth=1)
        if key == "calibration":
            axes.axhline(1, color=_GREY, linewidth=1)
            axes.update_datalim([(0, 0.9), (0, 1.1)], updatex=False)  # Or noise fills the chart.
        ticks = sorted(range(len(points) - 1, -1, -math.ceil(len(points) / 6)))
        hours = not is_dated and days[-1] - days[0] < np.timedelta64(3, "D")
        names = [moments[n][11:16] if hours else moments[n][5:10] for n in ticks]
        axes.set_xticks(
            days[ticks], [f"{at}\nv{points[n].version}" for n, at in zip(ticks, names, strict=True)]
        )
        axes.margins(0.08, 0.2)
        axes.figure.subplots_adjust(bottom=0.2)

    least, error = limits.min_champion_auc, limits.max_champion_calibration_error
    aucs = partial(plot, "auc", [] if least is None else [least])
    calibrations = partial(plot, "calibration", [] if error is None else [1 - error, 1 + error])
    span = " to ".join(dict.fromkeys([moments[0][:10], moments[-1][:10]]))
    xlabel = f"{'day' if is_dated else 'scored (UTC)'} and version, {span}"
    return [
        _chart("The champion's AUC on each new day", xlabel, "AUC", aucs),
        _chart("The champion's calibration", xlabel, "calibration", calibrations),
    ]


def draw_trials(trials: Sequence[Mapping[str, Any]], are_ranked: bool = True) -> str:
    """Chart a sweep's validation AUCs in order. A pruned trial shows its last AUC on a sample."""

    def plot(axes: Axes) -> None:
        if done := [(t["number"], t["val"]["auc"]) for t in trials if t["val"]]:
            numbers, aucs = zip(*done, strict=True)
            axes.scatter(numbers, aucs, s=16, color=_COLOURS[0], label="finished")
            if are_ranked:
                best = np.maximum.accumulate(aucs)
                axes.step(numbers, best, where="post", color=_COLOURS[2], label="best so far")
        pruned = [t for t in trials if t["state"] == "pruned"]
        if points := [(t["number"], [*t["probes"].values()][-1]) for t in pruned]:
            numbers, aucs = zip(*points, strict=True)
            axes.scatter(numbers, aucs, s=16, color=_GREY, marker="x", label="pruned")
        axes.locator_params(axis="x", integer=True)

    return _chart("The sweep's trials", "trial", "validation AUC", plot)


def _model_charts(train: Output, curves: Mapping[str, Any]) -> list[str]:
    # After a restart, the steps that were trained again replace their earlier values.
    history: dict[str, dict[int, float]] = {}
    rehearsed = 0
    for event in EventReader(train.path).poll():
        rehearsed = event.get("rehearsal_steps", rehearsed)
        if event["kind"] == "metrics":
            for name, value in event["values"].items():
                history.setdefault(name, {})[event["step"]] = value

    def series(name: str) -> Series:
        points = sorted(history.get(name, {}).items())
        return [step for step, _ in points], [value for _, value in points]

    def validation(metric: str) -> dict[str, Series]:
        sample, whole = series(f"val_sample_{metric}"), series(f"val_{metric}")
        return {"validation, a sample": sample, "validation, all rows": whole}

    losses = {"training": series("train_loss"), **validation("logloss")}
    roc = {"": (curves["roc"]["fpr"], curves["roc"]["tpr"])}
    rates = {"": (curves["calibration"]["predicted"], curves["calibration"]["observed"])}
    by_step, with_diagonal = partial(_lines, rehearsed=rehearsed), partial(_lines, diagonal=True)
    click_rates = "predicted click rate", "observed click rate"
    charts = [
        by_step("Learning curve", "step", "log loss", losses),
        by_step("Validation AUC", "step", "AUC", validation("auc")),
        with_diagonal("ROC on the test rows", "false positive rate", "true positive rate", roc),
        with_diagonal("Calibration on the test rows", *click_rates, rates),
    ]
    return [*filter(None, charts)]


def _candidate_charts(candidates: Sequence[Mapping[str, Any]]) -> list[str]:
    def plot(key: str, unit: float, axes: Axes) -> None:
        def points(chosen: Sequence[Mapping[str, Any]]) -> Series:
            return [each[key] / unit for each in chosen], [each["auc"] for each in chosen]

        for dense, colour in zip(sorted({c["dense"] for c in candidates}), _COLOURS, strict=False):
            for passes, marker, note in ((True, "o", ""), (False, "x", ", over the limit")):
                if some := [c for c in candidates if (c["dense"], c["passes"]) == (dense, passes)]:
                    label = f"{dense} dense{note}"
                    axes.scatter(*points(some), s=14, color=colour, marker=marker, label=label)
        chosen = points([each for each in candidates if each["chosen"]])
        axes.scatter(*chosen, s=110, facecolors="none", edgecolors="#111827", label="chosen")
        trained = candidates[0]["auc"] + candidates[0]["auc_loss"]
        axes.axhline(trained, color=_GREY, linestyle="--", linewidth=1, label="trained model")
        axes.set_xlim(left=0)
        axes.margins(y=0.25)

    sizes = partial(plot, "weight_bytes", 1e6)
    times = partial(plot, "microseconds_per_row", 1)
    return [
        _chart("Size against AUC", "MB of weights", "validation AUC", sizes),
        _chart("Latency against AUC", "µs a row, on one thread", "validation AUC", times),
    ]


def _lines(
    title: str,
    xlabel: str,
    ylabel: str,
    lines: Mapping[str, Series],
    diagonal: bool = False,
    rehearsed: int = 0,
) -> str:
    """A line chart, or "" if no line has two points, as after only a few steps."""
    if all(len(xs) < 2 for xs, _ in lines.values()):
        return ""

    def plot(axes: Axes) -> None:
        for (label, (xs, ys)), colour in zip(lines.items(), _COLOURS[-len(lines) :], strict=True):
            style = {"color": colour, "label": label, "marker": "o" if len(xs) <= 25 else ""}
            if xs:
                axes.plot(_thin(xs), _thin(ys), markersize=3, **style)  # type: ignore[arg-type]
        if rehearsed:
            axes.axvspan(0, rehearsed, color=_GREY, alpha=0.15, linewidth=0, label="rehearsals")
        if diagonal:
            end = max(max([*xs, *ys], default=1) for xs, ys in lines.values())
            axes.plot([0, end], [0, end], color=_GREY, linestyle="--", linewidth=1)

    return _chart(title, xlabel, ylabel, plot)


def _chart(title: str, xlabel: str, ylabel: str, plot: Callable[[Axes], None]) -> str:
    style = {"svg.fonttype": "none", "font.size": 9, "svg.hashsalt": title}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.2, 3))
        figure.subplots_adjust(left=0.2, right=0.97, bottom=0.15, top=0.9)
        axes = figure.add_subplot()
        plot(axes)
        axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.spines[["top", "right"]].set_visible(False)
        if len(axes.get_legend_handles_labels()[1]) > 1:
            axes.legend(fontsize=8)
        text = io.StringIO()
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _thin(values: Sequence[float]) -> list[float]:
    """Downsample by averaging neighbours, so that a long run's page stays small."""
    if len(values) <= _MOST_POINTS:
        return list(values)
    return [float(part.mean()) for part in np.array_split(np.asarray(values), _MOST_POINTS)]
