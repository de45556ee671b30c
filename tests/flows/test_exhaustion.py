"""A full disk and a read-only one, on small file systems."""

import os
import subprocess
import time

import psutil
import pytest

from clickmill.core.exhaustion import exhaustion
from clickmill.core.stage_names import STAGES
from tests.commands import User, eventually, finish


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.long
def test_a_disk_that_fills_in_any_stage_is_named_and_the_command_goes_on(disk, clicks):
    user = User(disk)
    for stage in STAGES:
        process = user.start("run", "--data", clicks)
        folder = user.workdir / "stages" / stage
        eventually(lambda f=folder: [*f.glob("*/*/spec.json")], every=0.005)
        with open(disk / "filler", "wb", buffering=0) as filler:
            while psutil.disk_usage(disk).free and process.poll() is None:
                try:
                    os.posix_fallocate(
                        filler.fileno(), filler.seek(0, 2), psutil.disk_usage(disk).free
                    )
                except OSError:
                    continue
        filled = time.monotonic()
        said = finish(process, status=1).stderr
        print(stage, f"{time.monotonic() - filled:.0f} s", said.splitlines()[-1])
        assert "The disk is full" in said, stage
        assert str(disk) in said.splitlines()[-1], stage
        (disk / "filler").unlink()
        user.run("run", "--data", clicks, "--until", stage)
    assert user.json("run", "--data", clicks)["model_uri"] == "models:/criteo/1"

    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    assert user.json("show", "criteo")["version"] == 1
    out = disk.parent / "scores.csv"
    user.run("predict", "models:/criteo@champion", clicks, "--out", out)
    assert len(out.read_text().splitlines()) == len(clicks.read_text().splitlines()) + 1
    for command in (("run", "--data", clicks), ("rollback", "criteo")):
        assert "ead-only" in user.start(*command).communicate()[1]


def test_the_cause_is_found_under_a_librarys_own_error(tmp_path):
    def wrapped(cause):
        error = RuntimeError("Server error '500'")
        error.__context__ = cause
        return str(exhaustion(error, str(tmp_path)))

    assert wrapped(OSError(28, "No space left on device", "/a/b")).startswith(
        "The disk is full: could not write /a/b."
    )
    assert wrapped(MemoryError()).startswith("Out of memory.")
    assert wrapped(OSError(30, "Read-only file system")).startswith("The disk is read-only")
    assert wrapped(KeyError("label")) == "None"
