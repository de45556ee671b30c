"""Metrics and checkpoints on their way to MLflow, and which faults are worth waiting out."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient, MlflowException

from clickmill.core.errors import GateError, UserError
from clickmill.operations.registry import artifacts, uploads
from clickmill.operations.registry.lock import LockLost
from clickmill.operations.registry.uploads import CheckpointRelay, MetricRelay
from tasks.base import is_transient


def test_metrics_outlast_a_refusal_and_are_never_doubled(
    client: MlflowClient, add_version: Callable[..., str]
) -> None:
    run_id = add_version("first")
    events = [
        {"kind": "metrics", "time": 1e9 + step, "step": step, "values": {"loss": 1 / step}}
        for step in range(1, 1501)
    ]
    relay = MetricRelay(client, run_id)
    for event in events:
        relay.add(event)
    client.delete_run(run_id)
    with pytest.raises(MlflowException):
        relay.send()
    client.restore_run(run_id)
    relay.send()
    for event in events[:10]:
        relay.add(event)
    relay.send()

    assert sorted(m.step for m in client.get_metric_history(run_id, "loss")) == [*range(1, 1501)]


def test_only_the_newest_checkpoint_is_kept_and_not_too_often(
    client: MlflowClient, add_version: Callable[..., str], tmp_path: Path
) -> None:
    run_id = add_version("first")
    relay = CheckpointRelay(client, run_id, every_seconds=3600)

    def after(step: int, last: bool = False) -> list[str]:
        folder = tmp_path / str(step)
        (folder / "tables").mkdir(parents=True)
        for name in ("checkpoint.json", "tables/C1"):
            (folder / name).write_text(str(step))
        relay.add(step, str(folder))
        relay.send(last)
        return [entry.path for entry in artifacts.listing(client, run_id, "resume")]

    assert after(10) == after(20) == ["resume/step-10"]
    assert after(30, last=True) == ["resume/step-30"]
    assert artifacts.read(client, run_id, "resume/step-30/tables/C1") == b"30"


def sparse_checkpoint(folder: Path, size: int) -> str:
    folder.mkdir()
    (folder / "checkpoint.json").touch()
    with open(folder / "encoder.safetensors", "wb") as file:
        file.truncate(size)
    return str(folder)


def test_uploads_take_a_tenth_of_the_time_and_wait_for_a_large_file(
    client, add_version, tmp_path, monkeypatch
):
    run_id, now, spent, timeouts = add_version("first"), [0], [], []
    monkeypatch.setattr(uploads, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT", raising=False)
    send = client.log_artifact

    def slowly(run_id, path, target):
        if os.path.getsize(path):
            spent.append(100)
            now[0] += 100
            timeouts.append(int(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"]))
        else:
            send(run_id, path, target)

    monkeypatch.setattr(client, "log_artifact", slowly)
    relay = CheckpointRelay(client, run_id, every_seconds=60)
    for step in range(1, 60):
        now[0] += 60
        relay.add(step, sparse_checkpoint(tmp_path / str(step), 20 * 10**9))
        relay.send(last=False)
        assert sum(spent) <= 0.1 * now[0]
    assert timeouts == [120 + 2000] * 3
    assert "MLFLOW_HTTP_REQUEST_TIMEOUT" not in os.environ


def test_a_checkpoint_that_is_given_up_leaves_the_one_before(
    client, add_version, tmp_path, monkeypatch
):
    run_id, send = add_version("first"), client.log_artifact
    relay = CheckpointRelay(client, run_id, every_seconds=0)
    relay.add(1, sparse_checkpoint(tmp_path / "1", 1))
    relay.send(last=True)
    monkeypatch.setattr(client, "log_artifact", lambda *given: (send(*given), relay.discard()))
    relay.add(2, sparse_checkpoint(tmp_path / "2", 1))
    relay.send(last=True)
    assert [entry.path for entry in artifacts.listing(client, run_id, "resume")] == [
        "resume/step-1"
    ]


@pytest.mark.parametrize(
    ("error", "transient"),
    [
        (MlflowException("Max retries exceeded"), True),
        (ConnectionResetError(errno.ECONNRESET, "reset"), True),
        (OSError(errno.ESTALE, "stale file handle"), True),
        (MlflowException.invalid_parameter_value("bad"), False),
        (PermissionError(errno.EACCES, "denied"), False),
        (LockLost("silent for too long"), True),
        (UserError("bad row"), False),
        (GateError("too lossy"), False),
        (KeyError("a bug"), False),
    ],
)
def test_only_transient_faults_are_retried(error: Exception, transient: bool) -> None:
    assert is_transient(error) == transient
