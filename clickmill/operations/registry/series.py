"""The champion's daily metrics in MLflow, and the recipe's limits on them.

Each run that adds a point stores the whole series, so that its page in MLflow charts the series
and no separate monitoring run is needed.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date, timedelta
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric

from clickmill.config.recipe import Recipe
from clickmill.core.errors import LaterFormat, UserError
from clickmill.formats import upgrade
from clickmill.metrics.counts import Metrics, describe_figure
from clickmill.metrics.evidence import is_enough, shortage
from clickmill.operations.registry import artifacts, runs, versions
from clickmill.operations.registry.client import check_format

SERIES = "champion.json"
#: A year of nights. With two metrics each, they also fit into one request to MLflow.
_MOST_POINTS = 400
_RECENT_DAYS = 56
#: Another label may be rare, so it must be past a limit by so many standard errors.
_SIGMAS = 3


@dataclass(frozen=True)
class Point:
    """A version's metrics on one day's rows, none of which it had learnt."""

    #: The ISO date, or None if neither the paths nor the rows have dates.
    day: str | None
    version: int
    rows: int
    auc: float | None
    auc_stderr: float | None
    calibration: float | None
    #: When it was measured, in Unix seconds.
    time: float
    #: The other labels' metrics.
    labels: dict[str, Metrics] = field(default_factory=dict)
    #: Both are None in a point that was stored without them.
    clicks: int | None = None
    logloss: float | None = None

    @property
    def shortage(self) -> str | None:
        """Why the day's rows are too few for an interval, or None."""
        return None if self.clicks is None else shortage(vars(self))

    def describe(self) -> str:
        text = f"version {self.version} on {self.day or 'the newest day'}: "
        text += f"{_figures(self.auc, self.calibration)} on {self.rows:,} rows"
        text += f" ({self.shortage})" if self.shortage else ""
        for name, metrics in self.labels.items():
            text += f"; {name}: {_figures(metrics['auc'], metrics['calibration'])}"
            text += f" ({why})" if (why := shortage(metrics)) else ""
        return text


def read(
    client: MlflowClient, name: str, warn: Callable[[str], None] = lambda message: None
) -> list[Point]:
    """The series, oldest day first."""
    for run in runs.search(client, name, f"tags.`{runs.SERIES}` != ''"):
        check_format(run.data.tags, f"Run {run.info.run_id}")
        try:
            record = artifacts.read_record(client, run.info.run_id, SERIES)
        except LaterFormat:
            raise
        except UserError as error:
            warn(f"The champion's series continues from an earlier run's copy. {error}")
        else:
            return [Point(**upgrade.series_point(point)) for point in record["points"]]
    return []


def add(
    client: MlflowClient,
    name: str,
    run_id: str,
    point: Point,
    warn: Callable[[str], None] = lambda message: None,
) -> list[Point]:
    """Store the series with this point in a run. It replaces any other of the same date."""
    points = [*(p for p in read(client, name, warn) if p.day is None or p.day != point.day), point]
    if point.day is not None:
        points.sort(key=lambda each: each.day or "")
    points = points[-_MOST_POINTS:]
    artifacts.write_record(client, run_id, SERIES, {"points": [*map(asdict, points)]})
    metrics = [
        Metric(f"champion_{key}", value, int(each.time * 1000), step)
        for step, each in enumerate(points)
        for key, value in (("auc", each.auc), ("calibration", each.calibration))
        if value is not None
    ]
    client.log_batch(run_id, metrics=metrics)
    client.set_tag(run_id, runs.SERIES, str(len(points)))
    return points


def last_weeks(points: Sequence[Point], until: str | None) -> list[Point]:
    """The points of the eight weeks up to an ISO date, or without one the last undated points."""
    if until is None:
        return [point for point in points if point.day is None][-_RECENT_DAYS:]
    since = (date.fromisoformat(until) - timedelta(_RECENT_DAYS)).isoformat()
    return [point for point in points if point.day and since < point.day <= until]


def breaches(point: Point, recipe: Recipe) -> list[str]:
    """A sentence for each of the recipe's limits that the point is past."""
    least, error = recipe.schedule.min_champion_auc, recipe.schedule.max_champion_calibration_error
    if point.rows < recipe.promotion.min_rows:
        return []
    past: list[str] = []
    if point.shortage:
        past += _limits_breached(vars(point), least, error)
    else:
        if least is not None and (point.auc is None or point.auc < least):
            past.append(f"schedule.min_champion_auc is {least:g}")
        if error is not None and (point.calibration is None or abs(point.calibration - 1) > error):
            past.append(f"schedule.max_champion_calibration_error is {error:g}")
    for name, own in point.labels.items():
        past += [f"{limit}, which {name} is past" for limit in _limits_breached(own, least, error)]
    return [f"The champion has degraded ({point.describe()}), and {limit}." for limit in past]


def last_judged(points: Sequence[Point], recipe: Recipe) -> Point | None:
    """The newest point with enough rows. One with too few clicks can breach, but clears nothing."""
    large = (p for p in reversed(points) if p.rows >= recipe.promotion.min_rows)
    return next((p for p in large if not p.shortage or breaches(p, recipe)), None)


def standing(client: MlflowClient, recipe: Recipe, points: Sequence[Point]) -> list[str]:
    """The limits that the latest point breaches, unless a user has changed the champion since.

    A promotion by a run does not clear them, because its model has not been measured on a new day.
    """
    last = last_judged(points, recipe)
    if last is None or not (found := breaches(last, recipe)):
        return []
    moves = versions.history(client, recipe.name, versions.CHAMPION)
    return [] if any(m.run_id is None and m.time > last.time for m in moves) else found


def _limits_breached(
    label: Mapping[str, Any], least: float | None, error: float | None
) -> Iterator[str]:
    """The limits that a label's metrics breach by more than chance explains."""
    auc, stderr, calibration = label["auc"], label["auc_stderr"], label["calibration"]
    clicks, rows = label["clicks"], label["rows"]
    # A day of one class is the worst that a feed can deliver, if the other was to be expected.
    # The summed log loss is then about the predicted number of rows of the other class.
    is_absent = clicks in (0, rows) and (label["logloss"] or 0) * rows > _SIGMAS**2
    is_low = least and None not in (auc, stderr) and auc + _SIGMAS * stderr < least
    if least is not None and (is_low or is_absent):
        yield f"schedule.min_champion_auc is {least:g}"
    if error is not None:
        # Clicks are a Poisson count however few they are, unless a few rows outweigh the rest.
        is_counted = stderr is not None or not is_enough(min(clicks, rows - clicks))
        chance = _SIGMAS * math.sqrt(max(calibration or 1, 1) / max(clicks, 1))
        if is_absent or (is_counted and calibration and abs(calibration - 1) > max(error, chance)):
            yield f"schedule.max_champion_calibration_error is {error:g}"


def _figures(auc: float | None, calibration: float | None) -> str:
    return f"AUC {describe_figure(auc)}, calibration {describe_figure(calibration, 3)}"
