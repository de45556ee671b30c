"""The main job on one GPU, in five minutes. It needs a clone, torch and requirements-own-torch.txt.

With ``TEST_DEVICE=cpu``, the same runs on the CPU.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import torch

from clickmill.config.launch import LaunchConfig
from clickmill.core.events import Events
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.training.batches import training_batches
from clickmill.modeling.training.ranks.world import join
from clickmill.storage.store import Spec, read_manifest
from tests.histories import COLUMNS, write_histories
from tests.modeling.training.ranks import learner_of
from tests.pipeline import losses, run_stages, weights
from tests.processes import job_processes, wait_until

pytestmark = pytest.mark.gpu
DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cuda")).type
ON_DEVICE = (f"launch.device={DEVICE}", "train.tables=local")
#: 40,000 training rows make 157 steps.
EXACT = ("train.precision=fp32", "train.batch_size=256")
#: Training waits for each of these saves, which leaves time to kill it.
SAVING = ("train.checkpoint_every=5", "train.background_checkpoints=false")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert DEVICE == "cpu" or torch.cuda.is_available(), "these tests need a GPU that torch can use"
    folder = tmp_path_factory.mktemp("pipeline")
    for day in range(2):
        write_criteo(folder / f"day_{day}.tsv", 50_000, day=day)
    write_histories(folder / "histories.parquet", 30_000)
    return folder


def start(folder, *words):
    """The command, from the clone and on the embedded servers."""
    elsewhere = ("PREFECT_", "MLFLOW_", "CLICKMILL_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(elsewhere)}
    paths = [str(Path(__file__).parents[2]), *filter(None, [env.get("PYTHONPATH")])]
    env["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "clickmill_cli", *map(str, words), "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=env, **pipes)


def finish(process):
    printed, said = process.communicate(timeout=600)
    assert process.returncode == 0, said
    return json.loads(printed)


def run(folder, data, *settings, workdir=".clickmill"):
    settings = (f"--set={each}" for each in settings)
    return start(folder, "run", f"--data={data}", f"--workdir={workdir}", *settings)


def kill_at_a_checkpoint(process, store):
    saved = "stages/train/*/*/checkpoints/*/checkpoint.json"
    wait_until(lambda: process.poll() is not None or any(store.glob(saved)))
    assert process.poll() is None, process.communicate()[1]
    process.kill()
    process.communicate()
    wait_until(lambda: not job_processes(store))


def training(result):
    """Its manifest, its losses and its checkpoint."""
    path = result["stages"]["train"]["path"]
    manifest = read_manifest(path)
    return manifest, losses(path), Checkpoint.open(f"{path}/{manifest['checkpoint']}")


@pytest.fixture(scope="module")
def first_night(folder):
    """Killed during training, and run again."""
    settings = (*EXACT, *SAVING, *ON_DEVICE)
    kill_at_a_checkpoint(run(folder, "day_0.tsv", *settings), folder / ".clickmill")
    return finish(run(folder, "day_0.tsv", *settings))


def test_logs_become_the_cpus_model_in_the_registry_despite_a_kill(folder, first_night):
    on_cpu = finish(run(folder, "day_0.tsv", *EXACT, "launch.device=cpu", workdir="on-cpu"))
    (manifest, found, _), (_, expected, _) = training(first_night), training(on_cpu)
    assert (manifest["device"], manifest["tables"]) == (DEVICE, "local")
    assert 0 < manifest["resumed_from_step"] < manifest["steps"]
    assert first_night["model_uri"] == "models:/criteo/1"
    # Rounding grows once a ReLU's input has another sign on each side.
    for steps, tolerance in ((range(1, 11), 1e-4), (expected, 2e-2)):
        assert [found[n] for n in steps] == pytest.approx(
            [expected[n] for n in steps], abs=tolerance
        )
    assert first_night["test"]["auc"] == pytest.approx(on_cpu["test"]["auc"], abs=3e-3)
    assert first_night["test"]["auc"] > 0.8


def test_the_next_night_starts_warm_and_compiled(folder, first_night):
    settings = ("train.warm_start=models:/criteo@champion", "train.compile=always", *ON_DEVICE)
    second = finish(run(folder, "day_*.tsv", *settings))
    manifest, warm, _ = training(second)
    assert (manifest["device"], manifest["compiled"]) == (DEVICE, True)
    assert manifest["rows_trained"] < 50_000
    assert warm[1] < training(first_night)[1][1] - 0.05
    assert second["model_uri"] == "models:/criteo/2"
    assert second["test"]["auc"] > 0.8


def test_predict_gives_the_cpus_scores(folder, first_night):
    scores = []
    for number, device in enumerate(("cpu", DEVICE)):
        words = (first_night["model_uri"], "day_1.tsv", f"--out={number}.parquet")
        finish(start(folder, "predict", *words, f"--device={device}"))
        scores.append(pyarrow.parquet.read_table(folder / f"{number}.parquet")["probability"])
    assert len(scores[0]) == 50_000
    assert scores[1].to_numpy() == pytest.approx(scores[0].to_numpy(), abs=1e-4)


def test_deterministic_training_gives_the_same_bits_after_a_kill(folder):
    """Compiled, with lists, a shared table and dropout."""
    settings = (*COLUMNS, *SAVING, *ON_DEVICE, "train.batch_size=256", "model.dropout=0.1")
    arguments = (
        folder,
        "histories.parquet",
        *settings,
        "train.deterministic=true",
        "train.compile=always",
    )
    _, expected, whole = training(finish(run(*arguments, workdir="whole")))
    kill_at_a_checkpoint(run(*arguments, workdir="cut"), folder / "cut")
    manifest, found, resumed = training(finish(run(*arguments, workdir="cut")))
    assert 0 < manifest["resumed_from_step"] < manifest["steps"]
    assert found == expected
    assert torch.equal(weights(resumed), weights(whole))


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU can be waited for")
def test_a_step_never_waits_for_the_gpu(folder):
    world, settings = join(LaunchConfig(device=DEVICE)), (*COLUMNS, *ON_DEVICE)
    outputs = run_stages(
        folder / "store", folder / "histories.parquet", *settings, until="features"
    )
    inputs = {name: output.path for name, output in outputs.items()}
    recipe = Spec.read(f"{inputs['features']}/spec.json").recipe
    learner = learner_of(world, Spec("train", recipe, str(folder), str(folder / "steps"), inputs))
    learner.initialise_tables(Events())
    batches = iter([*training_batches(learner.plan.sampler, 0, 60, world)])
    found = [learner.step(batches, step) for step in range(10)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        found += [learner.step(batches, step) for step in range(10, 60)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(found[-10:]) < sum(found[:10])
