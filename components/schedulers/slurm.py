"""Runs a job on Slurm. TorchX writes the batch script, and this module calls Slurm's commands.

TorchX 0.7 loses sbatch's error messages, leaves a file in the current folder, reads states from the
accounting database, which lags, and fails an assertion on "CANCELLED by 1000".
"""

import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from torchx.schedulers.slurm_scheduler import SlurmBatchRequest, SlurmReplicaRequest
from torchx.specs import AppDef, macros

from clickmill.core.errors import UserError
from clickmill.operations.job.agent import MIN_GRACE_SECONDS
from components.schedulers import Job, JobStatus, Phase, SchedulerUnreachable

_NODE_0 = "CLICKMILL_NODE_0"
_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESV_DEL_HOLD"), "queued"),
    **dict.fromkeys(("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "SPECIAL_EXIT"), "queued"),
    **dict.fromkeys(("RUNNING", "RESIZING", "SIGNALING"), "running"),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), "ending"),
    "COMPLETED": "done",
    "CANCELLED": "cancelled",
}
#: Prefixes of variables that Slurm's commands do not inherit. They would read options from those of
#: an enclosing allocation, and the job should not see Prefect's or MLflow's passwords.
_WITHHELD = ("SLURM_", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "PREFECT_", "MLFLOW_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_RESERVED_OPTIONS = ("job-name", "ntasks", "chdir", "array", "export", "requeue", "wait", "wrap")
_UNREACHABLE = ("Unable to contact slurm controller", "timed out", "Zero Bytes were transmitted")


class Slurm:
    """The ``Scheduler`` for Slurm. A handle is sbatch's output: "NUMBER" or "NUMBER;CLUSTER"."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def preview(self, app: AppDef) -> str:
        # One replica on many nodes. TorchX would make a heterogeneous job, which only the backfill
        # scheduler can start.
        role = macros.Values("", "", "0", _NODE_0).apply(app.roles[0])
        request = SlurmReplicaRequest.from_role(self._job.name, replace(role, env={}), {}, False)
        request.sbatch_opts = self._sbatch_options(request.sbatch_opts)
        request.srun_opts = self._srun_options()
        script = SlurmBatchRequest(["sbatch"], {"node": request}, None, 0).materialize()
        env = role.env | self._gpu_env() | self._job.env
        exports = [f"export {name}={shlex.quote(value)}\n" for name, value in env.items()]
        if self._job.launch.nodes > 1:
            address = 'sinfo --all --noheader --nodes="$SLURMD_NODENAME" --format=%o | head -n 1'
            exports.append(f'export {_NODE_0}="$({address})"\n')
        return script.replace("set +e\n", "".join([*exports, "\nset +e\n"]), 1)

    def submit(self, app: AppDef) -> str:
        script, folder = self.preview(app), Path(self._job.local_folder)
        for node in range(self._job.launch.nodes):
            (folder / "logs" / str(node)).mkdir(parents=True, exist_ok=True)
        (folder / "job.sbatch").write_text(script)
        try:
            # From the job's folder, so that no path of the user's is in the script's header.
            answer = self._run("sbatch", "--parsable", "job.sbatch", folder=folder)
        except SchedulerUnreachable as error:
            if any(words in str(error) for words in _UNREACHABLE):
                raise
            raise UserError(
                f"Slurm refused the job: {error} Change [launch] to suit the cluster; --dry-run "
                "shows the script."
            ) from None
        return answer.strip()

    def find(self) -> str | None:
        if not (named := self._job.launch.sbatch.get("clusters")):
            return next((row[0] for row in self._queue()), None)
        if named == "all":
            listed = self._run("sacctmgr", "-nP", "list", "clusters", "format=Cluster")
            named = ",".join(listed.split())
        for cluster in named.split(","):
            for row in self._queue(f"--clusters={cluster}"):
                return f"{row[0]};{cluster}"
        return None

    def status(self, handle: str) -> JobStatus:
        job, where = _split_handle(handle)
        for number, state, reason in self._queue(*where):
            if number == job:
                return _status(state, reason)
        # The controller forgets a job some minutes after its end.
        try:
            state = self._run("sacct", *where, "-nPX", f"--jobs={job}", "--format=State")
        except SchedulerUnreachable:
            state = ""
        if state.strip() and not (status := _status(state.split()[0], "")).alive:
            return status
        return JobStatus("failed", "Slurm has no record of the job")

    def terminate(self, handle: str) -> None:
        # A plain scancel kills after the cluster's KillWait.
        job, where = _split_handle(handle)
        self._run("scancel", *where, "--quiet", "--signal=TERM", job)

    def cancel(self, handle: str) -> None:
        job, where = _split_handle(handle)
        self._run("scancel", *where, "--quiet", job)

    def collect(self, handle: str) -> None:
        self._job.upload_logs()

    def _sbatch_options(self, torchx: dict[str, str | None]) -> dict[str, str | None]:
        launch = self._job.launch
        options: dict[str, str | None] = {"nodes": str(launch.nodes), **torchx}
        # We restart a job ourselves, so that each launch has its own folder and is counted.
        del options["requeue"]
        options |= {"no-requeue": None, "output": "sbatch.log"}
        if gpus := options.pop("gpus-per-task", None):
            options["gpus-per-node"] = f"{launch.gpu_type}:{gpus}" if launch.gpu_type else gpus
        if launch.queue:
            options["partition"] = launch.queue
        if launch.time_limit_minutes:
            options["time"] = str(launch.time_limit_minutes)
        for name in launch.sbatch:
            if name in options or name in _RESERVED_OPTIONS:
                raise UserError(
                    f"launch.sbatch cannot set --{name}, because clickmill decides that from the "
                    "rest of [launch]. Remove it."
                )
        if launch.time_limit_minutes and self._job.grace_seconds > MIN_GRACE_SECONDS:
            # At the limit itself, Slurm waits only the cluster's KillWait.
            ahead = min(self._job.grace_seconds, launch.time_limit_minutes * 60 // 2, 2**16 - 1)
            options["signal"] = f"TERM@{ahead}"
        return options | {name: value or None for name, value in launch.sbatch.items()}

    def _srun_options(self) -> dict[str, str]:
        launch = self._job.launch
        options = {"output": "logs/%n/combined.log", "wait": "60", "kill-on-bad-exit": "1"}
        if launch.cpus:  # Since Slurm 22.05, srun does not inherit this option.
            options["cpus-per-task"] = str(launch.cpus)
        if launch.image:
            options["container-image"] = launch.image
            if env := self._gpu_env() | launch.env:
                options["container-env"] = ",".join(env)
            if launch.mounts:
                options["container-mounts"] = ",".join(
                    f"{mount.source}:{mount.target}" + (":ro" if mount.read_only else "")
                    for mount in launch.mounts
                )
        return options

    def _gpu_env(self) -> dict[str, str]:
        """The variable that lets an Enroot container see GPUs. Slurm still hides other jobs'."""
        # The image does not set it, or a Kubernetes pod would see GPUs that it was not given.
        launch = self._job.launch
        return {"NVIDIA_VISIBLE_DEVICES": "all"} if launch.image and launch.gpus else {}

    def _queue(self, *where: str) -> list[list[str]]:
        which = ("--me", "--all", "--states=all", f"--name={self._job.name}")
        rows = self._run("squeue", *where, *which, "--noheader", "--format=%i|%T|%r")
        # With --clusters, a line "CLUSTER: name" comes first.
        return [row.split("|", 2) for row in rows.splitlines() if "|" in row]

    def _run(self, *command: str, folder: Path | None = None) -> str:
        kept = (*_KEPT, *self._job.launch.secrets)
        env = {k: v for k, v in os.environ.items() if k in kept or not k.startswith(_WITHHELD)}
        if shutil.which(command[0]) is None:
            raise UserError(
                f"There is no {command[0]} on this machine's PATH. Run on one of the cluster's "
                "login nodes, or change launch.scheduler."
            )
        try:
            done = subprocess.run(
                command, cwd=folder, env=env, capture_output=True, text=True, timeout=120
            )
        except subprocess.TimeoutExpired:
            raise SchedulerUnreachable(f"{command[0]} timed out.") from None
        if done.returncode:
            raise SchedulerUnreachable("; ".join(done.stderr.strip().splitlines()[-3:]) + ".")
        return done.stdout


def _split_handle(handle: str) -> tuple[str, list[str]]:
    """A job's number, and the command-line option that selects its cluster."""
    number, _, cluster = handle.partition(";")
    return number, [f"--clusters={cluster}"] if cluster else []


def _status(state: str, reason: str) -> JobStatus:
    phase = _PHASES.get(state, "failed")
    if phase == "queued":
        return JobStatus(phase, reason if state == "PENDING" and reason != "None" else "")
    return JobStatus(phase, state if phase == "failed" and state != "FAILED" else "")
