"""Stored files with a zeroed block, cut short or deleted: the same scores, or a way back."""

import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import clickmill
from clickmill.core.errors import ClickmillError
from clickmill.core.stage_names import STAGES
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.registry import client
from tests.commands import reused

WAYS = ("zeroed", "cut", "deleted")
SMALL = ("model.embedding_dim=8", "promotion.min_rows=100")


def damage(path, way, seed=0):
    content, chance = bytearray(path.read_bytes()), random.Random(seed)
    if way == "deleted":
        path.unlink()
    elif way == "cut":
        path.write_bytes(content[: chance.randrange(len(content))])
    else:
        used = [at for at in range(0, len(content), 4096) if any(content[at : at + 4096])]
        at = chance.choice(used)
        content[at : at + 4096] = bytes(len(content[at : at + 4096]))
        path.write_bytes(content)


@pytest.fixture
def data(user):
    write_criteo(user.folder / "clicks.tsv", 12_000)
    return user.folder / "clicks.tsv"


def scores(model, data, workdir):
    scorer = clickmill.load(model, workdir=workdir)
    names = [f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]
    kinds = dict.fromkeys(names[13:], str)
    rows = pd.read_csv(data, sep="\t", names=["label", *names], dtype=kinds, nrows=200)
    return scorer.predict(rows)


def test_a_run_makes_again_what_is_damaged(user, run_flow, data, caplog):
    first, stages = run_flow(data, *SMALL), user.workdir / "stages"
    expected = scores(first["model_uri"], data, user.workdir)
    (shard,) = stages.glob("parse/*/*/*.arrow")
    whole = shard.read_bytes()
    damage(shard, "zeroed")
    for pattern in ("runs/*/journal.json", "stages/digests/*", "stages/export/*/*/model.pt"):
        for path in user.workdir.glob(pattern):
            damage(path, "zeroed")
    damage(next(stages.glob("baseline/*/*/manifest.json")), "cut")

    second = run_flow(data, *SMALL, redo="evaluate", promote=True)
    assert shard.read_bytes() == whole
    assert reused(second)[:3] == ["preprocess", "features", "train"]
    assert f"{shard} is damaged: it does not match its checksum. It is made again." in caplog.text
    assert "cannot be scored" not in second["decision"]  # The champion came from MLflow.
    assert np.array_equal(scores(second["model_uri"], data, user.workdir), expected)

    (user.workdir / "mlflow.db").unlink()
    said = user.run("runs", status=1).stderr
    assert "mlflow.db, which holds the runs and the model versions, has vanished" in said
    subprocess.run(shlex.split(said.splitlines()[-1]), check=True)
    assert [run["version"] for run in user.json("runs")["runs"]] == [2, 1]


@pytest.mark.long
def test_a_damaged_prefect_database_is_named(user, data):
    user.run("run", "--data", data, "--until", "preprocess")
    file = user.workdir / "prefect" / "prefect.db"
    for log in file.parent.glob("prefect.db-*"):  # It may hold a sound copy of the first page.
        log.unlink()
    file.write_bytes(bytes(4096) + file.read_bytes()[4096:])
    words = ("run", "--data", data, "--until", "preprocess")
    assert f"Delete {file.parent}," in user.run(*words, status=1).stderr
    shutil.rmtree(file.parent)
    assert reused(user.json(*words)) == ["preprocess"]


def kinds_of_file(workdir):
    """One file of each kind that a run stores, less logs, locks and the shared server's."""
    kinds = {}
    for path in sorted(workdir.rglob("*")):
        name = str(path.relative_to(workdir))
        unread = re.match(r"logs/|prefect/|locks/|backups/|\.git|.*(\.log|/lock)$", name)
        if path.is_file() and path.stat().st_size and not unread:
            kinds.setdefault(re.sub(r"[0-9a-f-]{16,}|\d+", "*", name), name)
    return [*kinds.values()]


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_file_is_noticed(user, run_flow, data, way, monkeypatch):
    # This one process stands for many commands, none of which would hold a deleted database open.
    monkeypatch.setenv("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    expected = scores(run_flow(data, *SMALL)["model_uri"], data, user.workdir)
    shutil.copytree(user.workdir, sound := user.folder / "sound")
    order = [*STAGES, "export"]

    def restore():
        for name in ("stages", "runs", "mlartifacts", "backups"):
            shutil.rmtree(user.workdir / name)
            shutil.copytree(sound / name, user.workdir / name)
        shutil.copy(sound / "mlflow.db", user.workdir)
        client._connect.cache_clear()

    for seed, name in enumerate(kinds_of_file(sound)):
        restore()
        damage(path := user.workdir / name, way, seed)
        stage = Path(name).parts[1] if name.startswith("stages/") else None
        reader = order[order.index(stage) + 1] if stage in order else None
        redo = "features" if stage == "parse" else reader or "nothing"
        try:
            found, said = (
                scores(run_flow(data, *SMALL, redo=redo)["model_uri"], data, user.workdir),
                "",
            )
        except ClickmillError as error:
            print(name, said := str(error))
        if said:
            assert path.name in said, name
            if name == "mlflow.db":
                subprocess.run(shlex.split(said.splitlines()[-1]), check=True)
            else:
                assert "--redo train" in said, name
            again = run_flow(data, *SMALL, redo="nothing" if name == "mlflow.db" else "train")
            found = scores(again["model_uri"], data, user.workdir)
        assert np.array_equal(found, expected), name
