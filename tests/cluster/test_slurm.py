"""Jobs on a real Slurm."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from clickmill.core.errors import JobError, UserError
from clickmill.operations.recipes import load_recipe
from components.app import preview_jobs
from tests.cluster.daemons import output, own_network
from tests.cluster.slurm import accounted, cancel_everything, slurm_cluster
from tests.commands import User, finish
from tests.components.faults import ODD, at_checkpoints, crash_after_submitting
from tests.pipeline import checkpoint_of, messages, run_stages, weights
from tests.processes import wait_until, worker, workers

pytestmark = pytest.mark.cluster
CHECKOUT = Path(__file__).parents[2]
BASE = ("launch.device=cpu", "train.precision=fp32", "train.batch_size=129")
SLURM = (*BASE, "launch.scheduler=slurm", "launch.cpus=1", "launch.memory_gb=3")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with pytest.MonkeyPatch.context() as patch, own_network():
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        with slurm_cluster(folder):
            yield


@pytest.fixture
def blocker(cluster):
    """The id of a job that holds both nodes until it is cancelled."""
    whole = ("--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 900")
    number = int(output("sbatch", "--parsable", *whole))
    wait_until(lambda: output("squeue", "-h", "-j", number, "-o", "%T") == "RUNNING", 60, 0.3)
    yield number
    cancel_everything()


@pytest.fixture
def since(blocker):
    """A job id from before the test, with the nodes free."""
    output("scancel", blocker)
    return blocker


def train(store, clicks, *settings, listener=lambda event: None):
    return run_stages(store, clicks, *settings, until="train", listener=listener)["train"]


def sets(*settings):
    return [word for setting in settings for word in ("--set", setting)]


def await_accounts(since, *expected):
    """Accounting lags behind the controller."""
    with suppress(AssertionError):
        wait_until(lambda: accounted(since) == [*expected], 45, 1)
    assert accounted(since) == [*expected]


def test_a_queued_job_outlives_a_killed_flow_and_the_pipeline_ends(tmp_path, clicks, blocker):
    folder = tmp_path / ODD
    folder.mkdir()
    (folder / ODD).write_bytes(clicks.read_bytes())
    user = User(folder, {"HANDED_ON": "hunter2-hunter2"})
    every_stage = 'launch.jobs=["evaluate", "quantize", "export"]'
    settings = sets(*SLURM, "launch.nodes=2", every_stage, 'launch.secrets=["HANDED_ON"]')
    command = ("run", "--data", ODD, *settings, "--json")

    def run_until_queued():
        flow, lines = user.start(*command), []
        for line in flow.stderr:
            lines.append(line)
            if f"Slurm job {blocker + 1} is queued: Resources" in line:
                return flow, "".join(lines)
        pytest.fail("".join(lines))

    flow, _ = run_until_queued()
    flow.kill()
    flow.wait()
    flow, said = run_until_queued()
    assert f"Re-attached to Slurm job {blocker + 1}" in said
    output("scancel", blocker)
    done = finish(flow)
    result = json.loads(done.stdout)
    assert result["model_uri"] == "models:/criteo/1"
    assert "Training on 2 CPU rank(s)" in done.stderr
    stages = ("train", "evaluate", "quantize", "export")
    await_accounts(blocker, *((stage, "COMPLETED") for stage in stages))
    assert output("sacct", "-nPX", "-j", blocker + 1, "--format=NodeList") == "n[0-1]"

    here = run_stages(tmp_path / "here", clicks, *BASE, "launch.nodes=2")
    assert result["test"]["auc"] == pytest.approx(here["evaluate"].manifest["test"]["auc"], 1e-6)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert [path for path in files if path.name == "oops"] == []


def test_stopping_the_flow_cancels_its_job(tmp_path, clicks, since):
    user = User(tmp_path)
    long = ("train.epochs=999", "train.checkpoint_every=20")
    flow = user.start("run", "--data", clicks, *sets(*SLURM, *long))
    wait_until(lambda: flow.poll() is not None or any(tmp_path.rglob("checkpoint.json")), pause=1)
    flow.terminate()
    assert "Interrupted" in finish(flow, status=1).stderr
    wait_until(lambda: not user.workers(), seconds=40)
    await_accounts(since, ("train", "CANCELLED"))


def test_a_fault_restarts_the_job_and_scancel_does_not(tmp_path, clicks, since):
    settings = (*SLURM, "launch.nodes=2", "train.checkpoint_every=20", "train.epochs=3")
    seen = {}

    def kill_a_rank():
        seen.update(worker(tmp_path, 1).environ())
        worker(tmp_path, 1).kill()

    disturb = at_checkpoints(kill_a_rank)

    def listener(event):
        disturb(event)
        if event["kind"] == "log" and event["message"].startswith("Resum"):
            output("scancel", since + 2)

    odd = f"launch.env.ODD={json.dumps(ODD)}"
    with pytest.raises(JobError, match=f"Slurm job {since + 2} was cancelled from outside"):
        train(tmp_path, clicks, *settings, odd, listener=listener)
    assert (seen["ODD"], seen["SLURMD_NODENAME"]) == (ODD, "n1")
    assert workers(tmp_path) == []
    resumed = train(tmp_path, clicks, *settings)
    assert "rank 1 was killed by SIGKILL" in "\n".join(messages(resumed.path))
    assert resumed.manifest["resumed_from_step"] >= 20
    undisturbed = train(tmp_path / "here", clicks, *settings, "launch.scheduler=local")
    assert torch.equal(weights(checkpoint_of(resumed)), weights(checkpoint_of(undisturbed)))
    assert [state for _, state in accounted(since)][1] == "CANCELLED"


def test_a_crash_before_the_handle_is_saved_starts_no_second_job(tmp_path, clicks, blocker):
    crash_after_submitting("slurm", tmp_path, clicks, *SLURM)

    def interrupt(event):
        if event["kind"] == "log" and f"Slurm job {blocker + 1} is queued" in event["message"]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, clicks, *SLURM, listener=interrupt)
    await_accounts(blocker, ("train", "CANCELLED"))


def test_the_time_limit_is_named(tmp_path, clicks, since):
    limit = ("launch.time_limit_minutes=1", "launch.max_restarts=0", "train.epochs=9999")
    with pytest.raises(JobError, match=r"told to stop, and saved step.*Slurm says: TIMEOUT"):
        train(tmp_path, clicks, *SLURM, *limit)


def test_slurms_refusal_is_the_error(tmp_path, clicks, since):
    with pytest.raises(UserError, match=r"Slurm refused the job.*invalid partition specified: no"):
        train(tmp_path, clicks, *SLURM, "launch.queue=no")


def test_slurm_reads_the_example_as_4_nodes_of_8_gpus(tmp_path, since):
    recipe = load_recipe(str(CHECKOUT / "infra" / "slurm" / "recipe.toml"))
    script = preview_jobs(recipe, str(tmp_path))["train"]
    output("sacctmgr", "--immediate", "add", "account", "ads")
    output("sacctmgr", "--immediate", "add", "user", "root", "account=ads")
    number = output("sbatch", "--parsable", input=script, cwd=tmp_path)
    fields = output("scontrol", "show", "job", number).split()
    wanted = {"Partition=gpu", "Account=ads", "TimeLimit=04:00:00", "Requeue=0", "NumCPUs=384"}
    wanted |= {"NumNodes=4-4", "MinMemoryNode=858307M", "TresPerNode=gres:gpu:8"}
    assert wanted <= {*fields}
