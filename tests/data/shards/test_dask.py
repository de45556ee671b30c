"""A real Dask scheduler with two workers, each a process of its own."""

import gzip
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from clickmill.core.errors import UserError
from clickmill.data.readers import text
from clickmill.data.sources.discovery import find_sources
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.features import ENCODER_FILE
from clickmill.operations import dask_cluster
from clickmill.operations.recipes import load_recipe
from clickmill.operations.stages import stage_key
from clickmill.storage.store import Store
from components.execution import execute
from tests.commands import User
from tests.data.logs import line, table_of
from tests.data.timed import COLUMNS, timed_rows, write
from tests.processes import wait_until

SCHEDULER = """
import asyncio, distributed
async def main():
    options = dict(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0")
    async with distributed.Scheduler(port=0, **options) as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()
asyncio.run(main())
"""
# The doomed worker dies by SIGKILL in the named function, once it has done some of the work.
WORKER = """
import asyncio, itertools, os, pkgutil, sys, distributed
from clickmill.data.readers import text
address, fatal, text.PIECE_BYTES = sys.argv[1], sys.argv[2], int(sys.argv[3])
if fatal:
    module, name = pkgutil.resolve_name(fatal.partition(":")[0]), fatal.partition(":")[2]
    work, calls = getattr(module, name), itertools.count()
    setattr(module, name, lambda *given: os.kill(os.getpid(), 9) if next(calls) else work(*given))
async def main():
    options = dict(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0")
    async with distributed.Worker(address, nthreads=1, **options) as worker:
        await worker.finished()
asyncio.run(main())
"""


@pytest.fixture
def cluster(tmp_path):
    """Starts a cluster, and gives its address and its workers."""
    from distributed import Client

    with ExitStack() as stack:

        def spawn(code, *words):
            log = stack.enter_context(open(tmp_path / "dask.log", "a"))
            environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
            command = [sys.executable, "-c", code, *map(str, words)]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def start(*fates):
            address = spawn(SCHEDULER).stdout.readline().decode().strip()
            workers = [spawn(WORKER, address, fate, text.PIECE_BYTES) for fate in fates]
            with Client(address, timeout=120, set_as_default=False) as client:
                wait_until(lambda: len(client.nthreads()) == len(fates))
            return address, workers

        yield start


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for day, name in enumerate(("day_0", "day_1.gz")):
        write_criteo(folder / name, 4000, day=day)
    return folder


def prepare(root, data, *settings):
    recipe, store, outputs = load_recipe(None, [str(data)], settings), Store(str(root)), {}
    sources = find_sources(recipe.data, store.root)
    for stage in ("preprocess", "features"):
        key = stage_key(stage, recipe, outputs, sources)
        with dask_cluster.cluster_for(stage, key, False, recipe, store, sources):
            outputs[stage] = execute(store, stage, recipe, sources, outputs)
    return outputs


def encoder_of(outputs):
    return Path(outputs["features"].path, ENCODER_FILE).read_bytes()


@pytest.mark.parametrize(
    "fatal",
    [
        "clickmill.data.shards.file_shards:write_shard",
        pytest.param("clickmill.modeling.features.counting:_merged", marks=pytest.mark.long),
    ],
)
def test_a_cluster_that_loses_a_worker_gives_what_one_machine_does(
    tmp_path, logs, cluster, monkeypatch, fatal
):
    monkeypatch.setattr("clickmill.data.readers.text.PIECE_BYTES", 2**16)
    address, (sound, doomed) = cluster("", fatal)
    with monkeypatch.context() as here:
        # Any work in this process would now fail.
        here.setattr("clickmill.data.shards.file_shards.write_shard", None)
        here.setattr("clickmill.modeling.features.counting._merged", None)
        shared = prepare(tmp_path / "shared", logs, f"data.dask_address={address}")
    assert (sound.poll(), doomed.poll()) == (None, -9)
    local = prepare(tmp_path / "local", logs)
    assert table_of(shared["preprocess"]).equals(table_of(local["preprocess"]))
    assert encoder_of(shared) == encoder_of(local)

    (tmp_path / "bad").write_bytes(gzip.compress((line() + line(f2="x")).encode()))
    with pytest.raises(UserError, match="bad, line 2, column I2"):
        prepare(tmp_path / "shared", tmp_path / "bad", f"data.dask_address={address}")


def test_a_cluster_splits_by_event_time_as_one_machine_does(tmp_path, cluster):
    logs, (address, _) = write(tmp_path / "logs", all=timed_rows()), cluster("")
    shared = prepare(tmp_path / "shared", logs, *COLUMNS, f"data.dask_address={address}")
    local = prepare(tmp_path / "local", logs, *COLUMNS)
    for key in ("splits", "trained_on"):
        assert shared["features"].manifest[key] == local["features"].manifest[key]


def test_the_scheduler_is_needed_only_when_there_is_work(tmp_path, logs, monkeypatch):
    monkeypatch.setattr(dask_cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:  # It holds the port, and never listens.
        deaf.bind(("127.0.0.1", 0))
        nobody = f"data.dask_address=tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(UserError, match="No Dask scheduler answers at"):
            prepare(tmp_path, logs, nobody)
        prepare(tmp_path, logs)
        assert all(output.reused for output in prepare(tmp_path, logs, nobody).values())


@pytest.mark.long
def test_the_flow_works_on_the_cluster_and_writes_the_same_bytes(tmp_path, cluster):
    from distributed import Client

    write_criteo(tmp_path / "day", 200_000)
    address, _ = cluster("", "")
    words = ["run", "--data", "day", "--until", "features", "--set", f"data.dask_address={address}"]
    with Client(address, set_as_default=False) as client:
        stages = User(tmp_path).json(*words)["stages"]
        calls = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert [count > 1 for count in calls.values()] == [True, True]
    local = prepare(tmp_path / "local", tmp_path / "day")
    assert Path(stages["features"]["path"], ENCODER_FILE).read_bytes() == encoder_of(local)
    theirs, ours = (
        [shard.read_bytes() for shard in sorted((tmp_path / store / "parse").rglob("*.arrow"))]
        for store in (".clickmill/stages", "local")
    )
    assert len(theirs) > 2
    assert theirs == ours


@pytest.mark.long
def test_predict_shares_files_among_workers_and_writes_the_same_scores(
    tmp_path, cluster, logs, trained
):
    (address, _), user = cluster("", ""), User(tmp_path)
    command = ("predict", trained["export"].path, logs / "day_*")
    alone = user.json(*command, "--out", "alone.csv")
    shared = user.json(*command, "--out", "shared.csv", "--dask-address", address)
    assert (tmp_path / "shared.csv").read_text() == (tmp_path / "alone.csv").read_text()
    assert shared["rows"] == 8000
    assert shared["metrics"] == pytest.approx(alone["metrics"])

    (tmp_path / "bad.tsv").write_text(line() + "1\t2\n")
    failing = (*command, "bad.tsv", "--out", "no.csv", "--dask-address", address)
    assert "bad.tsv, line 2" in user.run(*failing, status=2).stderr
    assert not [*tmp_path.glob("no.csv*"), *tmp_path.glob("*.parts-*")]
