"""The champion's daily metrics in MLflow, and the recipe's limits on them.

Each run that adds a point stores the whole series, so that its page in MLflow charts the series
and no separate monitoring run is needed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from mlflow import MlflowClient
from mlflow.entities import Metric

from clickmill.config.recipe import Recipe
from clickmill.core.errors import LaterFormat, UserError
from clickmill.metrics.counts import Metrics, describe_figure
from clickmill.operations.registry import aliases, artifacts, runs, versions
from clickmill.operations.registry.client import check_format

SERIES = "champion.json"
#: A year of nights. With two metrics each, they also fit into one request to MLflow.
_MOST_POINTS = 400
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

    def describe(self) -> str:
        text = f"version {self.version} on {self.day or 'the newest day'}: "
        text += f"{_figures(self.auc, self.calibration)} on {self.rows:,} rows"
        for name, metrics in self.labels.items():
            text += f"; {name}: {_figures(metrics['auc'], metrics['calibration'])}"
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
            return [Point(**point) for point in record["points"]]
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


def breaches(point: Point, recipe: Recipe) -> list[str]:
    """A sentence for each of the recipe's limits that the point is past."""
    least, error = recipe.schedule.min_champion_auc, recipe.schedule.max_champion_calibration_error
    if point.rows < recipe.promotion.min_rows:
        return []
    # A day without a single click has neither figure, and is the worst that a feed can deliver.
    past = []
    if least is not None and (point.auc is None or point.auc < least):
        past.append(f"schedule.min_champion_auc is {least:g}")
    if error is not None and (point.calibration is None or abs(point.calibration - 1) > error):
        past.append(f"schedule.max_champion_calibration_error is {error:g}")
    for name, own in point.labels.items():
        past += [f"{limit}, which {name} is past" for limit in _limits_breached(own, least, error)]
    return [f"The champion has degraded ({point.describe()}), and {limit}." for limit in past]


def last_judged(points: Sequence[Point], recipe: Recipe) -> Point | None:
    """The newest point that has enough rows to be held to the limits."""
    return next((p for p in reversed(points) if p.rows >= recipe.promotion.min_rows), None)


def standing(client: MlflowClient, recipe: Recipe, points: Sequence[Point]) -> list[str]:
    """The limits that the latest point breaches, unless a user has changed the champion since.

    A promotion by a run does not clear them, because its model has not been measured on a new day.
    """
    last = last_judged(points, recipe)
    if last is None or not (found := breaches(last, recipe)):
        return []
    moves = aliases.history(client, recipe.name, versions.CHAMPION)
    return [] if any(m.run_id is None and m.time > last.time for m in moves) else found


def _limits_breached(label: Metrics, least: float | None, error: float | None) -> Iterator[str]:
    """The limits that another label's metrics breach by more than chance explains."""
    auc, calibration = label["auc"], label["calibration"]
    # Without a single 1, the log loss is about the mean prediction.
    is_absent = not label["clicks"] and (label["logloss"] or 0) * label["rows"] > _SIGMAS**2
    is_low = least and auc is not None and auc + _SIGMAS * (label["auc_stderr"] or 0) < least
    if least is not None and (is_low or is_absent):
        yield f"schedule.min_champion_auc is {least:g}"
    if error is not None:
        chance = _SIGMAS * math.sqrt((calibration or 1) / max(label["clicks"], 1))
        if is_absent or (calibration is not None and abs(calibration - 1) > max(error, chance)):
            yield f"schedule.max_champion_calibration_error is {error:g}"


def _figures(auc: float | None, calibration: float | None) -> str:
    return f"AUC {describe_figure(auc)}, calibration {describe_figure(calibration, 3)}"
