"""Finding what was edited in Prefect since a recipe was deployed, and is undone by redeploying."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule

from clickmill import __version__
from clickmill.config import dotted_keys
from clickmill.config.recipe import Recipe, parse_recipe
from clickmill.core.errors import UserError
from clickmill.core.hashing import fingerprint
from clickmill.core.urls import without_secrets
from flows.form import without_blanks

_DETAILS = ("description", "tags", "paused", "global_concurrency_limit")


def version_of(recipe: Recipe) -> str:
    """A deployment's version. Its hash tells an edit in Prefect from a change of the file."""
    return f"{__version__}+{_hash(recipe)}"


def is_as_deployed(values: Any, version: str | None) -> bool:
    """Whether these are the values of the recipe that was deployed as this version."""
    with suppress(UserError):
        return (version or "").endswith(f"+{_hash(parse_recipe(values))}")
    return False


def undone_edits(
    before: DeploymentResponse, after: DeploymentResponse, has_schedule: bool
) -> list[str]:
    """The edits that a deployment had before it was registered again, and has lost, in words."""
    then, now = without_blanks(before.parameters), without_blanks(after.parameters)
    stored, recipe = then.pop("recipe", {}), now.pop("recipe")
    lost = (f"{key} was {value}" for key, value in then.items() if value != now.get(key))
    edits = [*map(without_secrets, lost)]
    if not is_as_deployed(before.parameters.get("recipe"), before.version):
        wanted = dict(dotted_keys(recipe))
        # Values may be long, or hold the password of an address.
        if keys := [key for key, value in dotted_keys(stored) if value != wanted.get(key)]:
            edits.append(f"its recipe had another {', '.join(keys)}")
    deployed = stored.get("schedule", {}) if has_schedule else {}
    edits += _schedule_edits(before.schedules, after.schedules, deployed)
    changed = (key for key in _DETAILS if getattr(before, key) != getattr(after, key))
    return edits + [f"its {key.replace('_', ' ')} had been changed" for key in changed]


def _hash(recipe: Recipe) -> str:
    return fingerprint(recipe.model_dump(mode="json", exclude_defaults=True))[:8]


def _schedule_edits(
    then: list[DeploymentSchedule], now: list[DeploymentSchedule], deployed: Mapping[str, Any]
) -> list[str]:
    """``deployed`` is the ``[schedule]`` of the recipe that was stored beside ``then``."""
    edits = []
    if deployed.get("cron") and now and not then:
        edits.append("its schedule had been deleted")
    unedited = [_when(each) for each in now]
    if deployed.get("cron"):
        unedited.append(f"{deployed['cron']} ({deployed['timezone']})")
    for old in then:
        if (when := _when(old)) not in unedited:
            edits.append(f"it had the schedule {when}")
        elif not old.active and any(each.active for each in now):
            edits.append("its schedule was switched off")
        if overrides := [key for key, _ in dotted_keys(without_blanks(old.parameters))]:
            edits.append(f"the schedule overrode {', '.join(overrides)}")
    return edits


def _when(stored: DeploymentSchedule) -> str:
    schedule = stored.schedule
    if isinstance(schedule, CronSchedule):
        return f"{schedule.cron} ({schedule.timezone or 'UTC'})"
    return getattr(schedule, "rrule", None) or f"every {getattr(schedule, 'interval', '')}"
