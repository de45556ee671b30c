"""Promotion, rollback and gc with trained models."""

import random
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import pytest

from clickmill.core.events import Events
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.experiments.compare import compare
from clickmill.storage.workspace import Workspace, journals
from tests.commands import User, eventually, reused
from tests.servers import Up


def test_only_a_better_model_is_promoted_and_a_rollback_holds(
    user: User, prefect: Up, run_flow: Callable[..., dict]
) -> None:
    good, shuffled = user.folder / "good.tsv", user.folder / "shuffled.tsv"
    write_criteo(good, 30_000)
    lines = good.read_text().splitlines(keepends=True)
    labels = [line[0] for line in lines]
    random.Random(0).shuffle(labels)
    shuffled.write_text(
        "".join(label + line[1:] for label, line in zip(labels, lines, strict=True))
    )

    def run(data: Path, *settings: str) -> dict:
        # On so few rows, calibration moves with the CPU's rounding. The subject here is AUC.
        return run_flow(data, "promotion.max_calibration_loss=0.2", *settings, promote=True)

    began = datetime.now(UTC)

    def events() -> list[str]:
        sent = {datetime.fromisoformat(e["occurred"]): e for e in prefect.events("clickmill.model")}
        return [sent[time]["event"].rpartition(".")[2] for time in sorted(sent) if time > began]

    def aliases() -> dict[str, int]:
        return {k: int(v) for k, v in user.mlflow.get_registered_model("criteo").aliases.items()}

    weak = run(good, "train.batch_size=8192")
    better = run(good)
    # A recipe's retention frees only what its runs have claimed. Shards go with their lists.
    stored = {(path.parts[-3], path.parts[-2]) for path in user.workdir.glob("stages/*/*/lock")}
    claimed = {key for journal in journals(Workspace(user.workdir)) for key in journal.claims()}
    assert {kind for kind, _ in stored - claimed} == {"parse"}
    assert {kind for kind, _ in stored} > {"profile", "comparison"}
    assert better["test"]["auc"] > weak["test"]["auc"]
    assert better["promoted"], better["decision"]
    assert aliases() == {"champion": 2}
    assert "version 1, on the rows it was not trained on" in Path(better["report"]).read_text()
    assert "train.batch_size from 8192 to unset" in Path(better["report"]).read_text()
    gain = better["exported_test"]["auc"] - weak["exported_test"]["auc"]
    for files, rows in (([], ("test",)), ([str(good)], ("val", "test"))):
        found = compare(Workspace(user.workdir), "criteo/1", "criteo@champion", files, Events())
        assert found["rows"] == sum(better["rows"][split] for split in rows)
        assert found["auc_difference"] == pytest.approx(gain, abs=0.02 if files else 1e-5)
    while_second_served = datetime.now(UTC).isoformat()

    noise = run(shuffled)
    assert not noise["promoted"]
    assert "no better than chance" in noise["decision"]
    assert aliases() == {"champion": 2, "challenger": 3}

    user.run("rollback", "criteo", "--reason", "latency rose")
    again = run(good)
    assert again["model_uri"] == better["model_uri"]
    assert "rolled back" in again["decision"]
    assert aliases() == {"champion": 1, "challenger": 2}

    then = user.json("show", "criteo", "--at", while_second_served)
    assert (then["version"], then["files"][0]["path"]) == (2, str(good))
    assert "latency rose" in [move["reason"] for move in then["moves"]]
    eventually(lambda: len(events()) >= 5, seconds=60)
    assert events() == ["promoted", "promoted", "held-back", "rolled-back", "held-back"]

    # Version 3 now has no alias, and never served.
    planned = user.json("gc", "--days", 0, "--dry-run")
    assert Path(noise["stages"]["train"]["path"]).exists()
    assert user.json("gc", "--days", 0)["freed"] == planned["freed"]
    gone = {item["location"] for item in planned["freed"]}
    assert {noise["stages"][stage]["path"] for stage in ("preprocess", "train", "export")} < gone
    assert f"runs:/{noise['mlflow_run_id']}/export" in gone
    assert not any(Path(path).exists() for path in gone)
    assert user.json("show", "criteo/3")["files"][0]["path"] == str(shuffled)
    assert "freed" in user.run("promote", "criteo/3", status=2).stderr
    assert len(reused(run_flow(good))) == 7
