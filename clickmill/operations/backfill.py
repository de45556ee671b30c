"""A backfill replays the nightly run for past days. This gives each run's recipe and outcome."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from mlflow import entities

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.hashing import fingerprint
from clickmill.formats import upgrade
from clickmill.formats.manifests import Source
from clickmill.metrics.counts import Metrics
from clickmill.operations.registry import lineage, runs, versions
from clickmill.operations.registry.client import tag_equals
from clickmill.operations.run import Run, known_fingerprints

DAY = timedelta(days=1)


@dataclass(frozen=True)
class Night:
    """The run that follows one day of a backfill."""

    day: date
    recipe: Recipe
    #: The version that stands in the champion's place: the last one that passed.
    previous: int | None
    promote: bool

    def followed(self, version: int | None) -> "Night":
        """The next night. It warm-starts from ``version``, or else from this night's parent."""
        day = self.day + DAY
        recipe = _warm_started(self.recipe, version) if version else self.recipe
        recipe = _as_of(recipe, end_of(day, recipe))
        return Night(day, recipe, version or self.previous, self.promote)

    def keys(self, sources: Sequence[Source]) -> list[str]:
        """The ``BACKFILL_KEY`` of any run that did this night's work, that of a new run first."""
        files = [(source.digest, source.day, source.role) for source in sources]
        hashes = known_fingerprints(self.recipe)
        return [fingerprint([each, files, self.previous, self.promote]) for each in hashes]

    def tags(self, sources: Sequence[Source]) -> dict[str, str]:
        """The tags of the night's MLflow run."""
        key = self.keys(sources)[0]
        # If the night's own version passes, it takes the place of the one before.
        passed = {runs.BACKFILL_PASSED: str(self.previous or 0)}
        return {runs.BACKFILL_DAY: self.day.isoformat(), runs.BACKFILL_KEY: key} | passed


@dataclass(frozen=True)
class Outcome:
    """What came of a night, as ``backfill --json`` prints it."""

    day: str
    mlflow_run_id: str
    #: None if the day brought no new rows.
    version: int | None
    decision: str
    reused: bool
    #: The last version that passed, up to this day's. The next night warm-starts from it.
    passed: int | None
    #: The metrics of the newest model on the day after. None if that day has no rows.
    next_day: Metrics | None = None


def check_backfill(first: date, last: date, recipe: Recipe) -> None:
    """Raise ``UserError`` if these days, or the recipe, make no backfill."""
    if last < first:
        raise UserError(f"The last day, {last}, is before the first, {first}. Swap them.")
    if not 1970 < first.year <= last.year < 2199:
        raise UserError(f"No log has the days {first} to {last}. Check the years.")
    if is_under_way(last, recipe):
        raise UserError(f"{last} has not ended yet in {recipe.data.timezone}. Stop a day earlier.")
    given = {"data.as_of": recipe.data.as_of, "train.resume_from": recipe.train.resume_from}
    for setting, value in given.items():
        if value:
            raise UserError(f"{setting} is for a single run, and not for a backfill. Remove it.")


def end_of(day: date, recipe: Recipe) -> datetime:
    """The next midnight, in UTC, so that hours can be added across a change of the clocks."""
    return datetime.combine(day + DAY, time(), ZoneInfo(recipe.data.timezone)).astimezone(UTC)


def is_under_way(day: date, recipe: Recipe, delay_hours: float = 0) -> bool:
    """Whether the day has begun by the real clock, and rows or labels of it are still to come."""
    complete = end_of(day, recipe) + timedelta(hours=delay_hours)
    return end_of(day - DAY, recipe) <= datetime.now(UTC) < complete


def in_hindsight(recipe: Recipe, day: date) -> Recipe:
    """The recipe as of the first moment at which all of the day's labels have arrived."""
    return _as_of(recipe, end_of(day, recipe) + timedelta(hours=recipe.data.label_delay_hours))


def _as_of(recipe: Recipe, moment: datetime) -> Recipe:
    local = moment.astimezone(ZoneInfo(recipe.data.timezone)).isoformat()
    return recipe.changed("data", as_of=local)


def _warm_started(recipe: Recipe, version: int) -> Recipe:
    return recipe.changed("train", warm_start=f"models:/{recipe.name}/{version}")


def find_first_night(parent: Run, day: date, promote: bool) -> Night:
    """The first night of a backfill.

    It warm-starts from what an earlier backfill made of the day before, unless the recipe names a
    checkpoint. Otherwise it starts as a run of the recipe would have on that night.
    """
    end = end_of(day, parent.recipe)
    recipe = _as_of(parent.recipe, end)
    if recipe.train.warm_start in (None, f"models:/{recipe.name}@{versions.CHAMPION}"):
        before = tag_equals(runs.BACKFILL_DAY, (day - DAY).isoformat())
        for run in _finished(parent, before):
            if version := _passed(run):
                return Night(day, _warm_started(recipe, version), version, promote)
    champion = lineage.holder_as_of(parent.client, recipe.name, versions.CHAMPION, end.timestamp())
    return Night(day, recipe, champion, promote)


def find_outcome(parent: Run, keys: Sequence[str], reused: bool) -> Outcome | None:
    """The outcome of a finished night with one of these keys, if its files are still there."""
    for run in _finished(parent, *(tag_equals(runs.BACKFILL_KEY, key) for key in keys)):
        tags = run.data.tags
        return Outcome(
            day=tags[runs.BACKFILL_DAY],
            mlflow_run_id=run.info.run_id,
            version=runs.version_of(run),
            decision=tags[runs.DECISION],
            reused=reused,
            passed=_passed(run),
        )
    return None


def _passed(run: entities.Run) -> int | None:
    """The last version that had passed at the end of a night."""
    return int(upgrade.backfill_tags(run.data.tags)[runs.BACKFILL_PASSED]) or None


def _finished(parent: Run, *conditions: str) -> Iterator[entities.Run]:
    """The finished runs that meet one of the conditions, and whose versions are not freed."""
    client, name = parent.client, parent.recipe.name
    known = versions.list_versions(client, name)
    usable = {str(version.version) for version in known if versions.FREED not in version.tags}
    for condition in conditions:
        for run in runs.search(client, name, condition, "attributes.status = 'FINISHED'"):
            needed = run.data.tags.get(runs.VERSION), _passed(run)
            if all(str(version) in usable for version in needed if version):
                yield run
