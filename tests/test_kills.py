"""SIGKILL at random moments, each followed by the same command, must change no bit."""

import json
import random
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch

from clickmill.modeling.checkpoints.tensors import Checkpoint
from tests.commands import User
from tests.pipeline import weights
from tests.processes import job_processes, wait_until, workers

RECIPE = """
model.dropout = 0.1
train = { epochs = 2, batch_size = 64, checkpoint_every = 20, validate_every = 90 }
launch = { procs_per_node = 2, device = "cpu", max_restarts = 0 }
"""
#: "launch" is while the job starts, "train" between checkpoints, and "save" within one. The
#: launcher is the process that TorchX starts on a node.
FULL = [
    *[("preprocess", "flow")] * 2,
    *[("features", "flow")] * 2,
    *[
        (when, who)
        for when in ("launch", "save", "train")
        for who in ("flow", "launcher", "worker")
    ],
    *[("evaluate", "flow")] * 2,
    ("quantize", "flow"),
    *[("export", "flow")] * 2,
    *[("register", "flow")] * 2,
]
SHORT = [("preprocess", "flow"), ("save", "worker"), ("train", "flow"), ("register", "flow")]


def start_user(folder, clicks):
    user = User(folder)
    (folder / "recipe.toml").write_text(f"data.paths = [{json.dumps(str(clicks))}]\n{RECIPE}")
    return user


def finish(user, clicks):
    """The result of running to the end, with the weights and the registered model's scores."""
    result = user.json("run", "recipe.toml")
    trained = Path(result["stages"]["train"]["path"])
    name = json.loads((trained / "manifest.json").read_text())["checkpoint"]
    user.run("predict", "models:/criteo@champion", clicks, "--out", "scores.csv")
    assert result["model_uri"] == "models:/criteo/1"
    scores = (user.folder / "scores.csv").read_bytes()
    return result, weights(Checkpoint.open(str(trained / name))), scores


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, clicks):
    return finish(start_user(tmp_path_factory.mktemp("undisturbed"), clicks), clicks)


def stage_of(when):
    return "train" if when in ("launch", "save") else when


def is_done(user, stage):
    if stage == "register":
        return is_done(user, "export") and bool(user.mlflow.search_model_versions())
    return any(user.workdir.glob(f"stages/{stage}/*/*/manifest.json"))


def half_saved(user):
    folders = user.workdir.glob("stages/train/*/*/checkpoints/*")
    return [folder for folder in folders if not (folder / "checkpoint.json").exists()]


def kill_once(user, when, who, seconds, chance):
    """Start the command, and kill. Returns whether that caught the moment that was meant."""
    began, stage = time.time(), stage_of(when)

    def fresh(pattern):
        assert flow.poll() is None, flow.stderr.read()
        try:
            return any(path.stat().st_mtime > began for path in user.workdir.glob(pattern))
        except FileNotFoundError:  # pruned meanwhile
            return False

    with user.start("run", "recipe.toml") as flow:
        if when == "register":
            wait_until(lambda: fresh("runs/*/journal.json") and is_done(user, "export"))
        else:
            wait_until(lambda: fresh(f"stages/{stage}/*/*/spec.json"), pause=0.005)
        if stage == "train":
            wait_until(lambda: len(workers(user.workdir)) == 2)
        if when in ("save", "train"):
            wait_until(lambda: fresh("stages/train/*/*/checkpoints/*/checkpoint.json"))
        if who == "flow":
            victim = psutil.Process(flow.pid)
        else:
            victim = chance.choice(workers(user.workdir))
            victim = victim.parent() if who == "launcher" else victim
        if when == "save":
            wait_until(lambda: half_saved(user), pause=0.005)
        time.sleep(chance.uniform(0, seconds))
        victim.kill()
        _, errors = flow.communicate(timeout=300)
    assert "Traceback" not in errors
    wait_until(lambda: not job_processes(user.workdir), seconds=10)
    return not is_done(user, stage) and (when != "save" or bool(half_saved(user)))


@pytest.mark.long
@pytest.mark.parametrize("moments", [SHORT, FULL], ids=["short", "full"])
def test_kills_change_nothing(tmp_path, clicks, undisturbed, moments):
    result, expected_weights, expected_scores = undisturbed
    lasts = {stage: 0.6 * entry["seconds"] for stage, entry in result["stages"].items()}
    lasts |= {"launch": 4, "train": 0.5, "save": 0.02, "register": 0.3}
    chance, caught, waiting = random.Random(len(moments)), Counter(), [*moments]

    for attempt in range(5):
        user = start_user(tmp_path / str(attempt), clicks)
        # A kill that comes too late for its stage is repeated in the next work folder.
        late = []
        for when, who in waiting:
            hit = not is_done(user, stage_of(when)) and kill_once(
                user, when, who, lasts[when], chance
            )
            if hit:
                caught[when, who] += 1
            else:
                late.append((when, who))
                lasts[when] /= 2
        _, final_weights, scores = finish(user, clicks)
        assert torch.equal(final_weights, expected_weights)
        assert scores == expected_scores
        if not (waiting := late):
            break
    print(f"Kills in {attempt + 1} work folder(s):", dict(caught))
    assert caught == Counter(moments)
