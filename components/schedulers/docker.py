"""Runs a job as containers on this machine's Docker engine, one for each node."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import docker
import yaml
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import DeviceRequest
from requests import RequestException
from torchx.schedulers.docker_scheduler import LABEL_APP_ID, LABEL_REPLICA_ID, create_scheduler
from torchx.specs import AppDef, AppDryRunInfo

from clickmill import storage
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.resources import total_memory
from components.schedulers import Job, JobStatus, SchedulerUnreachable

_S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class Docker:
    """The ``Scheduler`` for Docker. A job's containers are found by their label."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._torchx = create_scheduler("clickmill")

    def preview(self, app: AppDef) -> str:
        hidden = dict.fromkeys(self._secrets(), "(taken from the environment at launch)")
        containers = [
            {"image": container.image, "command": container.command, **container.kwargs}
            for container in self._request(app, hidden).request.containers
        ]
        for container in containers:
            for key in {"mounts", "device_requests"} & container.keys():
                container[key] = [dict(each) for each in container[key]]
        return yaml.safe_dump_all(containers, sort_keys=False, explicit_start=True)

    def submit(self, app: AppDef) -> str:
        request = self._request(app, {name: os.environ[name] for name in self._secrets()})
        with self._engine():
            try:
                return self._torchx.schedule(request)
            except ImageNotFound:
                raise UserError(
                    f"Docker neither has nor can pull launch.image = {self._job.launch.image}. "
                    f"Build it in a clone: docker build -t {self._job.launch.image} ."
                ) from None
            except APIError as error:
                raise UserError(
                    f"Docker refused the job: {error.explanation}. Change [launch] to suit this "
                    "machine; --dry-run shows the containers."
                ) from None

    def find(self) -> str | None:
        return self._job.name if self._containers() else None

    def status(self, handle: str) -> JobStatus:
        states = [container.attrs["State"] for container in self._containers()]
        if not states:
            return JobStatus("cancelled")
        failed = any(s["ExitCode"] != 0 or s["Status"] in ("created", "dead") for s in states)
        reason = "out of memory" if any(state.get("OOMKilled") for state in states) else ""
        if any(state["Status"] in ("running", "paused") for state in states):
            # Docker has no gang scheduling: the other nodes would wait for a lost one and time out.
            lost = len(states) < self._job.launch.nodes or failed
            return JobStatus("broken" if lost else "running", reason)
        return JobStatus("failed" if failed else "done", reason)

    def terminate(self, handle: str) -> None:
        with self._engine():
            for container in self._containers():
                with suppress(APIError):  # The container has ended already.
                    container.kill("SIGTERM")

    def cancel(self, handle: str) -> None:
        with self._engine():
            for container in self._containers():
                container.stop()

    def collect(self, handle: str) -> None:
        with self._engine():
            for container in self._containers():
                self._job.save_log(container.labels[LABEL_REPLICA_ID], container.logs())
                container.remove(force=True)

    def _request(self, app: AppDef, secrets: dict[str, str]) -> AppDryRunInfo:
        launch, name = self._job.launch, self._job.name
        info = self._torchx.submit_dryrun(app, {})
        info.request.app_id = name
        shared = launch.shared_memory_gb or launch.memory_gb or total_memory() / 1e9
        for node, container in enumerate(info.request.containers):
            options = container.kwargs
            options["name"] = options["hostname"] = f"{name}-{node}"
            options["labels"][LABEL_APP_ID] = name
            options["environment"] |= self._job.env | secrets | {"TORCHX_RANK0_HOST": f"{name}-0"}
            options["shm_size"] = round(shared * 1e9)
            options |= {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges"]}
            if storage.is_local(self._job.folder):
                options["user"] = f"{os.getuid()}:{os.getgid()}"
            if launch.gpus:  # TorchX asks by count, which gives every container the same GPUs.
                gpus = [str(node * launch.gpus + gpu) for gpu in range(launch.gpus)]
                options["device_requests"] = [
                    DeviceRequest(device_ids=gpus, capabilities=[["gpu", "compute", "utility"]])
                ]
        return info

    def _secrets(self) -> list[str]:
        keys = () if storage.is_local(self._job.folder) else _S3_KEYS
        return [*self._job.launch.secrets, *(key for key in keys if key in os.environ)]

    def _containers(self) -> list[Any]:
        filters = {"label": f"{LABEL_APP_ID}={self._job.name}"}
        with self._engine() as client:
            return client.containers.list(all=True, filters=filters, ignore_removed=True)

    @functools.cached_property
    def _client(self) -> docker.DockerClient:
        try:
            return docker.from_env()
        except DockerException as error:
            raise ClickmillError(
                f"No Docker engine answers ({error}). Start it, set DOCKER_HOST, or change "
                "launch.scheduler."
            ) from None

    @contextmanager
    def _engine(self) -> Iterator[docker.DockerClient]:
        try:
            yield self._client
        except (DockerException, RequestException) as error:
            raise SchedulerUnreachable(f"Docker: {error}") from None
