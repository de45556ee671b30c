"""The champion's metrics on each new day, as MLflow keeps them, and the recipe's limits on them.

Each run that adds a point stores the whole series, so that its page in MLflow charts it, and the
experiment needs no run but those of the pipeline.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from mlflow import MlflowClient
from mlflow.entities import Metric

from clickmill.config.recipe import Recipe
from clickmill.core.errors import LaterFormat, UserError
from clickmill.registry import aliases, artifacts, runs
from clickmill.registry.client import FORMAT_VERSION, check_format

SERIES = "champion.json"
#: A year of nights. With two metrics each, they also fit into one request to MLflow.
_MOST_POINTS = 400


@dataclass(frozen=True)
class Point:
    """One version on one day's rows, none of which it had learnt."""

    #: The ISO date, or None if neither the paths nor the rows have dates.
    day: str | None
    version: int
    rows: int
    auc: float | None
    auc_stderr: float | None
    calibration: float | None
    #: When it was measured, in Unix seconds.
    time: float

    def describe(self) -> str:
        auc, calibration = (
            "undefined" if value is None else f"{value:.{digits}f}"
            for value, digits in ((self.auc, 4), (self.calibration, 3))
        )
        return (
            f"version {self.version} on {self.day or 'the newest day'}: AUC {auc}, "
            f"calibration {calibration} on {self.rows:,} rows"
        )


def read(
    client: MlflowClient, name: str, warn: Callable[[str], None] = lambda message: None
) -> list[Point]:
    """The series, oldest day first."""
    found = runs.search(client, name, f"tags.`{runs.SERIES}` != ''")
    for run in found:
        check_format(run.data.tags, f"Run {run.info.run_id}")
        try:
            record = artifacts.read_record(client, run.info.run_id, SERIES)
        except LaterFormat:
            raise
        except UserError as error:
            warn(f"The champion's series goes on from an earlier run's. {error}")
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
    record = {"format_version": FORMAT_VERSION, "points": [*map(asdict, points)]}
    artifacts.write_record(client, run_id, SERIES, record)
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
    return [f"The champion has degraded ({point.describe()}), and {limit}." for limit in past]


def standing(client: MlflowClient, recipe: Recipe, points: Sequence[Point]) -> list[str]:
    """The breaches of the last point that can be judged, unless someone has acted on them.

    A promotion by a run does not clear them: its model has not met a new day yet.
    """
    last = next((p for p in reversed(points) if p.rows >= recipe.promotion.min_rows), None)
    if last is None or not (found := breaches(last, recipe)):
        return []
    moves = aliases.history(client, recipe.name, aliases.CHAMPION)
    return [] if any(m.run_id is None and m.time > last.time for m in moves) else found
