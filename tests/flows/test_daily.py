"""A model that goes on from yesterday's, through the real command."""

from pathlib import Path

import pytest

from clickmill.ingest.synthetic import write_criteo
from tests.commands import User
from tests.servers import up

WARM = ("run", "--data", "logs", "--set", "train.warm_start=models:/criteo@champion")
RUN = (*WARM, "--promote")


@pytest.mark.long
def test_daily_warm_starts_survive_a_broken_and_a_corrected_day(user: User) -> None:
    def deliver(day: int, seed: int = 0, rows: int = 12_000) -> None:
        write_criteo(user.folder / "logs" / f"day_{day}", rows, seed, day)

    def parent(result: dict) -> str | None:
        return user.mlflow.get_run(result["mlflow_run_id"]).data.tags.get("clickmill.warm_start")

    with up(user) as servers:
        deliver(0)
        first = user.json(*RUN)
        assert parent(first) is None
        assert "no champion to start from" in servers.logs(first["flow_run_id"])

        idle = user.json(*RUN)
        assert "already learnt every training row" in idle["nothing_new"]
        assert servers.api(f"flow_runs/{idle['flow_run_id']}")["state_name"] == "NothingNew"

        deliver(1, rows=300)
        assert "it has 300 rows" in user.run(*RUN, status=2).stderr

        deliver(1)
        second = user.json(*RUN)
        assert parent(second) == first["mlflow_run_id"]
        assert second["rows"]["train"] == 24_000 - 4_800 - first["rows"]["train"]
        assert "known to the champion" in Path(second["report"]).read_text()
        user.run("promote", second["model_uri"])

        deliver(1, seed=1)
        assert parent(user.json(*WARM, "--until", "features")) == first["mlflow_run_id"]

        deliver(0, seed=1)
        assert "no unaffected ancestor" in user.run(*WARM, "--until", "features").stderr
