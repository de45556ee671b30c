"""Watching a job, against a scheduler that follows a script; and later stages as real jobs."""

import threading
import time
from dataclasses import replace

import pytest

from clickmill import storage
from clickmill.core.errors import GateError, JobError, UserError
from clickmill.operations.job.agent import CLOCK
from clickmill.operations.job.worker import Failure, read_failures, record
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Spec
from components import jobs, launch
from components.schedulers import Job, JobStatus, SchedulerUnreachable
from tests.pipeline import run_stages
from tests.processes import job_processes, worker

SLURM = ("launch.scheduler=slurm", "launch.device=cpu", "launch.max_restarts=0")


class Scripted:
    """Gives each answer once, and then the last for ever. "done" also writes the result."""

    def __init__(self, spec, *answers):
        self.spec, self.answers, self.calls = spec, [*answers], []

    def submit(self, app):
        self.calls.append("submit")
        return "7"

    def find(self):
        return None

    def status(self, handle):
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if answer == "silence":
            raise SchedulerUnreachable("It is restarting.")
        if answer == "Ctrl-C":
            raise KeyboardInterrupt
        if answer == "time is up":
            stop = Failure("fault", f"{CLOCK} of node 0", "it reached its limit", 0)
            record(self.spec.path("jobs", "1"), stop)
            answer = "running"
        if answer == "done":
            storage.write_json(self.spec.path("result.json"), {"steps": 1})
        return JobStatus(answer, "Priority" if answer == "queued" else "")

    def terminate(self, handle):
        self.calls.append("terminate")

    def cancel(self, handle):
        self.calls.append("cancel")
        self.answers = ["ending", "cancelled"]

    def collect(self, handle):
        self.calls.append("collect")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Each pause is ten seconds long on the clock, and takes none."""
    now = [0.0]

    class Clock:
        monotonic, time = staticmethod(lambda: now[0]), time.time
        sleep = staticmethod(lambda seconds: now.append(now.pop() + 10))

    monkeypatch.setattr(jobs, "time", Clock)
    monkeypatch.setattr(launch, "time", Clock)

    def run(*answers, settings=(), left_with=None):
        recipe = load_recipe(settings=[*SLURM, *settings])
        spec = Spec("train", recipe, str(tmp_path), str(tmp_path / "attempt"))
        run.scheduler, run.said = Scripted(spec, *answers), []
        monkeypatch.setattr(launch, "scheduler_for", lambda job: run.scheduler)
        if left_with is not None:
            earlier = replace(spec, recipe=load_recipe(settings=[*SLURM, *left_with]))
            job = Job("earlier", earlier.recipe.launch, spec.path("jobs", "1"))
            launch.Launch(job, None, True, "6").record()
        return jobs.run_job(spec, lambda event: run.said.append(event["message"]))

    return run


def test_a_day_in_the_queue_is_no_hang(run):
    assert run(*["queued"] * 3000, "running", "done")["restarts"] == 0
    said = [
        "Submitted Slurm job 7.",
        "Slurm job 7 is queued: Priority.",
        *(f"Slurm job 7 has been queued for {30 * 2**n} minutes: Priority." for n in range(6)),
        "Slurm job 7 has started.",
    ]
    assert run.said == said


def test_a_job_that_waits_past_its_limit_is_cancelled(run):
    with pytest.raises(JobError, match=r"max_queue_minutes \(5\), and is cancelled: Priority"):
        run("queued", settings=["launch.max_queue_minutes=5"])
    assert run.scheduler.calls == ["submit", "cancel", "collect"]


def test_a_slurm_job_is_followed_to_its_cluster(tmp_path, monkeypatch):
    """The commands answer as Slurm's manual says, and only for the cluster that has the job."""
    script = """#!/bin/sh
echo "${0##*/} $*" >> "${0%/*}/calls"
case "${0##*/} $*" in
    sbatch*) echo "41;west" ;;
    "squeue --clusters=west"*) printf 'CLUSTER: west\\n41|PENDING|Resources\\n' ;;
esac
"""
    for name in ("sbatch", "squeue", "scancel"):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    recipe = load_recipe(settings=[*SLURM, 'launch.sbatch={clusters="east,west"}'])
    spec = Spec("train", recipe, str(tmp_path), str(tmp_path / "attempt"))
    slurm = launch.scheduler_for(Job("ours", recipe.launch, spec.path("jobs", "1")))
    handle = slurm.submit(launch.stage_app(spec, spec.path("jobs", "1")))
    assert (slurm.find(), slurm.status(handle)) == (handle, JobStatus("queued", "Resources"))
    slurm.cancel(handle)
    assert (tmp_path / "calls").read_text().endswith("scancel --clusters=west --quiet 41\n")


def test_a_running_job_that_says_nothing_is_cancelled(run):
    with pytest.raises(JobError, match="the job hung"):
        run("queued", "running")
    assert run.scheduler.calls == ["submit", "cancel", "collect"]


def test_a_job_at_its_time_limit_is_left_to_save_its_checkpoint(run, monkeypatch):
    monkeypatch.setattr(launch, "grace_seconds", lambda spec: 900)
    with pytest.raises(JobError, match="it reached its limit"):
        run("time is up", *["running"] * 80, "failed")
    assert run.scheduler.calls == ["submit", "collect"]


def test_a_large_job_gets_its_grace_period_only_while_it_can_save(run, monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "grace_seconds", lambda spec: 900)
    with pytest.raises(KeyboardInterrupt):
        run("running", "Ctrl-C", "running")
    assert run.scheduler.calls == ["submit", "terminate"]

    (tmp_path / "attempt" / "jobs" / "1" / "job.json").unlink()
    with pytest.raises(JobError, match="the job hung"):
        run("running")
    assert run.scheduler.calls == ["submit", "cancel", "collect"]
    # Kubernetes cannot be told to kill sooner, so there the agents act on this.
    assert [each.who for each in read_failures(f"{tmp_path}/attempt/jobs/2")] == ["the launcher"]


@pytest.mark.long
def test_ctrl_c_waits_for_a_save_of_more_than_ten_seconds(tmp_path, clicks):
    def interrupt(event):
        if event["kind"] == "progress" and event["label"] == "train":
            rank = worker(tmp_path, 0)
            rank.suspend()
            threading.Timer(12, rank.resume).start()
            raise KeyboardInterrupt

    large = ("features.ids=hash", "features.hash_rows_by_column.C1=2_000_000", "train.epochs=999")
    large += ("train.keep_best=false", "launch.device=cpu")
    with pytest.raises(KeyboardInterrupt):
        run_stages(tmp_path, clicks, *large, listener=interrupt)
    assert any(tmp_path.glob("train/*/*/checkpoints/*/checkpoint.json"))
    assert job_processes(tmp_path) == []


def test_a_job_outlives_a_short_silence_of_its_scheduler(run):
    run("running", "silence", "silence", "running", "done")
    assert run.scheduler.calls == ["submit", "collect"]
    assert sum("No news of Slurm job 7" in line for line in run.said) == 1


@pytest.mark.parametrize(
    ("left_with", "answers", "calls"),
    [
        (["launch.max_restarts=5"], ["running", "done"], ["collect"]),
        ([], ["failed", "failed", "done"], ["collect", "submit", "collect"]),
        ([], ["done"], ["collect"]),
    ],
    ids=["running", "failed meanwhile", "finished meanwhile"],
)
def test_what_becomes_of_a_crashed_runs_job(run, left_with, answers, calls):
    assert run(*answers, left_with=left_with)["steps"] == 1
    assert run.scheduler.calls == calls


def test_a_left_job_of_another_shape_has_ended_before_the_new_one_starts(run):
    with pytest.raises(JobError, match="Slurm job 7 was cancelled from outside"):
        run("running", left_with=["launch.nodes=2"])
    assert run.scheduler.calls[:3] == ["cancel", "collect", "submit"]


def test_a_left_job_that_cannot_be_asked_about_is_not_taken_for_dead(run):
    with pytest.raises(
        SchedulerUnreachable, match=r"left Slurm job 6.*\n.*delete .*jobs/1/job\.json"
    ):
        run("silence", left_with=[])
    assert run.scheduler.calls == []


def test_a_scheduler_that_is_not_there_leaves_nothing_in_the_way(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    spec = Spec("train", load_recipe(settings=SLURM), str(tmp_path), str(tmp_path / "attempt"))
    with pytest.raises(UserError, match="There is no squeue on this machine"):
        jobs.run_job(spec, lambda event: None)
    assert launch.find_orphan(spec, None) is None


@pytest.mark.long
def test_later_stages_give_the_same_as_jobs(tmp_path, clicks, trained):
    recipe = load_recipe(None, [str(clicks)], ["launch.procs_per_node=2", "launch.device=cpu"])
    inputs = {stage: output.path for stage, output in trained.items()}

    def as_job(stage, recipe):
        spec = Spec(stage, recipe, str(tmp_path), str(tmp_path / stage), inputs)
        spec.write()
        return jobs.run_job(spec, lambda event: None)

    evaluated = as_job("evaluate", recipe)
    for split in ("val", "test"):
        assert evaluated[split] == pytest.approx(trained["evaluate"].manifest[split])
    # A model that only a perfect one could match, so that the gate fails.
    inputs["evaluate"] = str(tmp_path / "perfect")
    perfect = trained["evaluate"].manifest | {"val": evaluated["val"] | {"auc": 1.0}}
    storage.write_json(str(tmp_path / "perfect" / "manifest.json"), perfect)
    with pytest.raises(GateError, match=r"^Quantizing to"):
        as_job("quantize", recipe)


@pytest.mark.long
def test_the_time_limit_holds_without_a_cluster(tmp_path, clicks):
    limit = ("launch.time_limit_minutes=1", "launch.max_restarts=0", "train.epochs=9999")
    with pytest.raises(JobError, match=r"it reached launch\.time_limit_minutes = 1"):
        run_stages(tmp_path, clicks, "launch.device=cpu", *limit)
    assert any(tmp_path.glob("train/*/*/checkpoints/*/checkpoint.json"))
