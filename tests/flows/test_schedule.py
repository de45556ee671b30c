"""Scheduled runs, on the real scheduler."""

import json
import os
import signal
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import pytest

from clickmill.data.sources.synthetic import write_criteo
from tests.commands import User, eventually
from tests.servers import Up, alive, descendants, up

# A sixth field of cron counts seconds.
RECIPE = """
name = "nightly"
data.paths = ["logs/day_*"]
[schedule]
cron = "* * * * * */{seconds}"
timezone = "Europe/Paris"
quiet_minutes = 60
max_data_age_hours = 48
"""


def deliver(user: User, day: int, hours_ago: float = 2) -> Path:
    path, partial = user.folder / "logs" / f"day_{day}", user.folder / "partial"
    write_criteo(partial, 20_000, day=day)
    when = time.time() - hours_ago * 3600
    os.utime(partial, (when, when))
    path.parent.mkdir(exist_ok=True)
    return partial.rename(path)


def in_state(servers: Up, name: str) -> list[dict]:
    return [run for run in servers.flow_runs() if run["state_name"] == name]


@pytest.mark.long
def test_a_schedule_trains_only_when_a_new_file_is_ready(
    user: User, run_flow: Callable[..., dict]
) -> None:
    (user.folder / "nightly.toml").write_text(RECIPE.format(seconds=20))
    deliver(user, 0, hours_ago=72)
    run_flow(user.folder / "logs" / "day_*", "name=nightly")
    user.settings.clear()  # From here on, `up` has a Prefect server of its own.
    stale = user.json("status", "nightly.toml", status=1)
    (problem,) = stale["problems"]
    assert problem.endswith("hours old, and schedule.max_data_age_hours is 48.")
    deliver(user, 2, hours_ago=0)

    with up(user, "nightly.toml") as servers:
        idle = eventually(lambda: in_state(servers, "NothingNew"), every=1)[0]
        assert idle["auto_scheduled"]
        assert "day_2: it changed within 60 minutes" in servers.logs(idle["id"])
        assert len(user.mlflow.search_runs(["1"])) == 1

        deliver(user, 1)
        (second,) = eventually(
            lambda: [run for run in in_state(servers, "Completed") if run["auto_scheduled"]],
            every=1,
        )

    shown = user.json("show", "nightly/2")
    assert shown["trigger"] == "schedule"
    assert shown["flow_run_url"].endswith(second["id"])
    assert shown["aliases"] == ["champion"]
    (manifest,) = user.workdir.glob(
        f"stages/preprocess/*/{shown['stages']['preprocess']['id']}/manifest.json"
    )
    files = json.loads(manifest.read_text())["files"]
    assert {Path(f["path"]).name: f["parsed"] for f in files} == {"day_0": False, "day_1": True}
    assert len(user.mlflow.search_runs(["1"])) == 2
    assert user.json("status", "nightly.toml")["ok"]


@pytest.mark.long
def test_after_a_power_cut_missed_runs_collapse_and_the_next_goes_ahead(user: User) -> None:
    (user.folder / "nightly.toml").write_text(RECIPE.format(seconds=20))
    deliver(user, 0)

    with up(user, "nightly.toml") as servers:
        eventually(user.workers)
        planned = [datetime.fromisoformat(r["expected_start_time"]) for r in servers.flow_runs()]
        family = descendants(servers.process)
        servers.process.send_signal(signal.SIGKILL)
        for process in alive(family):
            process.kill()
    now = datetime.now(UTC)
    eventually(lambda: sum(now < start < datetime.now(UTC) for start in planned) >= 3)

    with up(user, "nightly.toml") as servers:
        eventually(lambda: in_state(servers, "Completed"), every=1)
        assert len(in_state(servers, "Crashed")) >= 1
        missed = [run for run in in_state(servers, "Collapsed") if run["run_count"] == 0]
        assert len(missed) >= 2

    assert [run["status"] for run in user.json("runs")["runs"]] == ["FINISHED", "KILLED"]
