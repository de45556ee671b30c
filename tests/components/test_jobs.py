"""Real TorchX launches, and what happens when their processes fail."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from clickmill.core.errors import ClickmillError, JobError, UserError
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.trained import load_model
from clickmill.operations.recipes import load_recipe
from tests.components.faults import ODD, at_checkpoints
from tests.modeling.training.plain_torch import plain_losses
from tests.pipeline import checkpoint_of, losses, messages, run_stages, weights
from tests.processes import job_processes, wait_until, worker

FP32 = ("train.precision=fp32", "launch.device=cpu", "train.batch_size=129")
TWO_RANKS = (*FP32, "launch.procs_per_node=2", "train.checkpoint_every=20")


def train(store, clicks, *settings, listener=lambda event: None):
    return run_stages(store, clicks, *settings, until="train", listener=listener)["train"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, clicks):
    return train(tmp_path_factory.mktemp("undisturbed"), clicks, *TWO_RANKS)


def test_every_shape_and_plain_torch_have_the_same_losses(tmp_path, clicks, undisturbed):
    listening = set()

    def note_listeners():
        for process in job_processes(tmp_path):
            sockets = process.net_connections()
            listening.update(each.laddr.ip for each in sockets if each.status == "LISTEN")

    alone = run_stages(tmp_path / f"{ODD}%41", clicks, *FP32, until="train")
    spread = (*FP32, "launch.nodes=2", "train.checkpoint_every=20")
    nodes = train(tmp_path / "2x1", clicks, *spread, listener=at_checkpoints(note_listeners))
    plain = plain_losses(
        alone["preprocess"].path, alone["features"].path, load_recipe(settings=FP32)
    )
    for output, size in ((alone["train"], 1), (undisturbed, 2), (nodes, 2)):
        assert (output.reused, output.manifest["world_size"]) == (False, size)
        how = "in plain torch" if size == 1 else "over gloo with TorchRec"
        assert f"Training on {size} CPU rank(s) {how}" in messages(output.path)[0]
        mine = losses(output.path)
        assert [mine[n] for n in range(1, 21)] == pytest.approx(
            [plain[n] for n in range(1, 21)], abs=1e-5
        )
    assert listening == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda root: worker(root, 1).kill(), "rank 1 was killed by SIGKILL"),
        pytest.param(
            lambda root: worker(root, 0).suspend(),
            "rank 0 hung or was cut off, and made no progress for 15 s",
            marks=pytest.mark.long,
        ),
    ],
    ids=["killed", "hung"],
)
def test_a_lost_worker_restarts_the_job(tmp_path, clicks, undisturbed, fault, words):
    listener = at_checkpoints(lambda: fault(tmp_path))
    output = train(tmp_path, clicks, *TWO_RANKS, "launch.timeout_seconds=15", listener=listener)
    assert words in "\n".join(messages(output.path))
    assert output.manifest["restarts"] == 1
    assert output.manifest["resumed_from_step"] > 0
    assert torch.equal(weights(checkpoint_of(output)), weights(checkpoint_of(undisturbed)))
    assert job_processes(tmp_path) == []


@pytest.mark.long
def test_a_single_rank_saves_on_sigterm_and_is_restarted_when_killed(tmp_path, clicks):
    listener = at_checkpoints(
        lambda: worker(tmp_path, 0).parent().terminate(),
        lambda: None,
        lambda: None,
        lambda: worker(tmp_path, 0).kill(),
    )
    settings = (*FP32, "train.checkpoint_every=20", "train.epochs=3")
    output = train(tmp_path, clicks, *settings, listener=listener)
    log = "\n".join(messages(output.path))
    assert "saved step" in log
    assert "rank 0 was killed by SIGKILL" in log
    assert (output.manifest["restarts"], job_processes(tmp_path)) == (2, [])


def test_restarts_are_bounded(tmp_path, clicks):
    def kill_the_node():
        worker(tmp_path, 1).parent().kill()

    settings = (*FP32, "launch.nodes=2", "launch.max_restarts=0", "train.checkpoint_every=20")
    with pytest.raises(JobError, match=r"failed after 0 restart.*Run the same command again"):
        train(tmp_path, clicks, *settings, listener=at_checkpoints(kill_the_node))
    assert job_processes(tmp_path) == []


def test_a_workers_exception_is_the_error(tmp_path, clicks):
    with pytest.raises(UserError, match=r"^train\.sharding names 'C99'"):
        train(tmp_path, clicks, *FP32, "train.sharding.C99=row_wise")
    (encoder,) = tmp_path.glob("features/*/*/encoder.safetensors")
    encoder.write_bytes(b"nonsense")
    Path(f"{encoder}.xxh3").unlink()  # or the damage would be named before the file is read
    with pytest.raises(JobError, match="failed on rank 0: SafetensorError"):
        train(tmp_path, clicks, *FP32)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_never_falls_back_to_the_cpu(tmp_path, clicks):
    with pytest.raises(UserError, match="torch finds none that it can use"):
        train(tmp_path, clicks, "launch.device=cuda")


def test_no_worker_outlives_its_launcher(tmp_path, clicks):
    program = "import sys; from tests.pipeline import run_stages; run_stages(*sys.argv[1:])"
    command = [sys.executable, "-c", program, tmp_path, clicks, *TWO_RANKS, "train.epochs=99"]
    root = str(Path(__file__).parents[2])
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": root}) as launcher:
        try:
            wait_until(lambda: any(tmp_path.glob("train/*/*/checkpoints/*/checkpoint.json")))
            processes = job_processes(tmp_path)
        finally:
            launcher.send_signal(signal.SIGKILL)
    assert len(processes) == 3
    wait_until(lambda: not job_processes(tmp_path), seconds=10)


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.long
def test_a_full_disk_is_named_and_loses_nothing(small_disk, clicks, undisturbed):
    def fill():
        with open(small_disk / "filler", "wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, psutil.disk_usage(small_disk).free - 300_000)

    with pytest.raises(ClickmillError, match=r"The disk is full.*Free some space"):
        train(small_disk, clicks, *TWO_RANKS, listener=at_checkpoints(fill))
    # The job may save again before the listener hears of its first checkpoint.
    saved = [index.parent for index in small_disk.glob("train/*/*/checkpoints/*/checkpoint.json")]
    for folder in saved:
        load_model(Checkpoint.open(str(folder)))  # This verifies every file.
    (small_disk / "filler").unlink()
    output = train(small_disk, clicks, *TWO_RANKS)
    newest = max(int(folder.name.removeprefix("step-")) for folder in saved)
    assert output.manifest["resumed_from_step"] == newest
    assert torch.equal(weights(checkpoint_of(output)), weights(checkpoint_of(undisturbed)))
