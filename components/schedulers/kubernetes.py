"""Runs a job on Kubernetes, with Volcano to start its pods together.

TorchX 0.7 submits the job. It cannot read a pod's own credentials, and fails on a job that is
"Completing" or deleted, so this module makes the connection and reads the job's state itself.
"""

import functools
import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import yaml
from kubernetes import client, config
from kubernetes.client.rest import ApiException
from torchx.schedulers.kubernetes_scheduler import (
    LABEL_REPLICA_ID,
    LABEL_UNIQUE_NAME,
    create_scheduler,
    sanitize_for_serialization,
)
from torchx.specs import AppDef, AppDryRunInfo
from urllib3.exceptions import HTTPError

from clickmill import storage
from clickmill.core.errors import UserError
from components.schedulers import Job, JobStatus, Phase, SchedulerUnreachable

_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("Pending", "Inqueue", "Restarting"), "queued"),
    **dict.fromkeys(("Aborting", "Completing", "Terminating"), "ending"),
    "Running": "running",
    "Completed": "done",
    "Aborted": "cancelled",
}
_TIMEOUT = {"_request_timeout": 30}
_LOG_LINES, _LOG_SECONDS = 10_000, 4

#: How long a finished job that no flow run has collected stays for inspection.
_TTL_SECONDS = 7 * 24 * 3600
#: A pod's grace period is this much longer than that of its ranks.
_EXIT_SECONDS = 15


class Kubernetes:
    """The ``Scheduler`` for Kubernetes. A handle is "NAMESPACE/NAME"."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._namespace = job.launch.namespace
        self._address = ("batch.volcano.sh", "v1alpha1", self._namespace, "jobs", job.name)

    def preview(self, app: AppDef) -> str:
        manifest = self._request(app).request.resource
        return yaml.safe_dump(manifest, sort_keys=False, explicit_start=True)

    def submit(self, app: AppDef) -> str:
        with self._api_errors():
            create_scheduler("clickmill", self._client).schedule(self._request(app))
        return f"{self._namespace}/{self._job.name}"

    def find(self) -> str | None:
        return f"{self._namespace}/{self._job.name}" if self._read() or self._pods() else None

    def status(self, handle: str) -> JobStatus:
        found, pods = self._read(), self._pods()
        state = (found or {}).get("status", {}).get("state", {})
        phase = _PHASES.get(state.get("phase", "Pending"), "failed") if found else "cancelled"
        if phase == "running" and any(pod.status.phase == "Pending" for pod in pods):
            phase = "queued"
        reason = _reason(pods) or state.get("reason", "")
        status = JobStatus(phase, reason or (self._warning() if phase == "queued" else ""))
        # Volcano reports a job as ended as soon as it has asked the pods to terminate.
        if not status.alive and any(pod.status.phase == "Running" for pod in pods):
            return JobStatus("ending")
        return status

    def terminate(self, handle: str) -> None:
        self.cancel(handle)  # Deleting a pod sends SIGTERM, with the whole grace period.

    def cancel(self, handle: str) -> None:
        logs = self._logs()  # Deleting the pods deletes their logs.
        with self._api_errors(missing_ok=True):
            client.CustomObjectsApi(self._client).delete_namespaced_custom_object(
                *self._address, propagation_policy="Background", **_TIMEOUT
            )
        for node, log in logs.items():
            self._job.save_log(node, log)

    def collect(self, handle: str) -> None:
        if self._read():
            self.cancel(handle)

    def _request(self, app: AppDef) -> AppDryRunInfo:
        launch = self._job.launch
        options = {
            "queue": launch.queue or "default",
            "namespace": self._namespace,
            "service_account": launch.service_account,
        }
        info = create_scheduler("clickmill").submit_dryrun(app, options)
        manifest: Any = sanitize_for_serialization(info.request.resource)
        info.request.resource = _complete_job(manifest, self._job)
        return info

    def _read(self) -> dict[str, Any] | None:
        with self._api_errors(missing_ok=True):
            jobs = client.CustomObjectsApi(self._client)
            return jobs.get_namespaced_custom_object(*self._address, **_TIMEOUT)
        return None

    def _pods(self) -> list[Any]:
        label = f"{LABEL_UNIQUE_NAME}={self._job.name}"
        with self._api_errors():
            core = client.CoreV1Api(self._client)
            return core.list_namespaced_pod(self._namespace, label_selector=label, **_TIMEOUT).items

    def _warning(self) -> str:
        """The latest warning about the job or its pod group: a quota, a queue, a refused pod."""
        try:
            events = client.CoreV1Api(self._client).list_namespaced_event(
                self._namespace, field_selector="type=Warning", **_TIMEOUT
            )
        except (ApiException, HTTPError):
            return "its events cannot be read; grant the role in infra/kubernetes/worker.yaml"
        name = self._job.name
        ours = [each for each in events.items if (each.involved_object.name or "").startswith(name)]
        ours.sort(key=lambda event: str(event.last_timestamp or event.event_time or ""))
        return f"{ours[-1].reason}: {ours[-1].message}".rstrip(".") if ours else ""

    def _logs(self) -> dict[str, bytes]:
        """The pods' logs that arrive within seconds. A lost node must not delay a cancel."""
        logs, deadline = {}, time.monotonic() + _LOG_SECONDS
        for pod in self._pods():
            if (seconds := math.ceil(deadline - time.monotonic())) <= 0:
                break
            with suppress(ApiException, HTTPError):
                log = client.CoreV1Api(self._client).read_namespaced_pod_log(
                    pod.metadata.name,
                    self._namespace,
                    tail_lines=_LOG_LINES,
                    _preload_content=False,
                    _request_timeout=seconds,
                )
                logs[pod.metadata.labels[LABEL_REPLICA_ID]] = log.data
        return logs

    @functools.cached_property
    def _client(self) -> client.ApiClient:
        settings, file = client.Configuration(), os.environ.get("KUBECONFIG")
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not file:
                config.load_incluster_config(settings)
            else:
                config.load_kube_config(file, client_configuration=settings)
        except config.ConfigException as error:
            raise UserError(
                f"There are no credentials for Kubernetes ({error}). Set KUBECONFIG, or run in a "
                "pod whose service account may launch jobs."
            ) from None
        settings.retries = 0  # The caller decides how long to keep trying.
        return client.ApiClient(settings)

    @contextmanager
    def _api_errors(self, missing_ok: bool = False) -> Iterator[None]:
        try:
            yield
        except HTTPError as error:
            raise SchedulerUnreachable(f"Kubernetes does not answer: {error}") from None
        except ApiException as error:
            reason = error.reason
            with suppress(ValueError, KeyError, TypeError):
                reason = json.loads(error.body)["message"]
            if not 400 <= error.status < 500 or error.status == 429:
                raise SchedulerUnreachable(f"Kubernetes says: {reason}") from None
            if error.status == 404 and missing_ok:
                return
            advice = {
                401: "Renew the credentials that KUBECONFIG names.",
                403: "Check launch.namespace, and grant the role in infra/kubernetes/worker.yaml.",
                404: "Check launch.namespace, and that Volcano is installed.",
            }.get(error.status, "Change [launch] to suit the cluster; --dry-run shows the job.")
            raise UserError(f"Kubernetes refused: {reason}. {advice}") from None


def _reason(pods: list[Any]) -> str:
    """Why a pod waits or failed, such as ImagePullBackOff, OOMKilled or DeadlineExceeded."""
    for pod in pods:
        if pod.status.reason:
            return pod.status.reason
        for container in pod.status.container_statuses or []:
            state = container.state.waiting or container.state.terminated
            if state and state.reason not in (None, "Completed", "Error"):
                return state.reason
        for condition in pod.status.conditions or []:
            if (condition.type, condition.status) == ("PodScheduled", "False"):
                return f"{condition.reason}: {condition.message}".rstrip(".")
    return ""


def _complete_job(manifest: dict[str, Any], job: Job) -> dict[str, Any]:
    manifest["metadata"] = {"name": job.name, "namespace": job.launch.namespace}
    manifest["spec"] |= {
        "minAvailable": job.launch.nodes,
        # We restart a job ourselves, so that each launch has its own folder and is counted.
        "policies": [{"events": ["PodFailed", "PodEvicted"], "action": "TerminateJob"}],
        "ttlSecondsAfterFinished": _TTL_SECONDS,
    }
    for task in manifest["spec"]["tasks"]:
        task["template"]["metadata"]["labels"][LABEL_UNIQUE_NAME] = job.name
        _complete_pod(task["template"]["spec"], job)
        _complete_container(task["template"]["spec"]["containers"][0], job)
    return manifest


def _complete_pod(pod: dict[str, Any], job: Job) -> None:
    launch = job.launch
    security: dict[str, Any] = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    if storage.is_local(job.folder):  # The job writes in folders that this process made.
        user, group = os.getuid(), os.getgid()
        security |= {"runAsUser": user, "runAsGroup": group, "runAsNonRoot": user != 0}
    pod |= {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": dict(launch.node_selector),
        "securityContext": security,
        "terminationGracePeriodSeconds": job.grace_seconds + _EXIT_SECONDS,
    }
    if launch.time_limit_minutes:
        pod["activeDeadlineSeconds"] = launch.time_limit_minutes * 60
    if launch.gpus:
        toleration = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
        pod["tolerations"] = [toleration]
    if launch.shared_memory_gb:
        (shared,) = (volume["emptyDir"] for volume in pod["volumes"] if "emptyDir" in volume)
        shared["sizeLimit"] = f"{max(round(launch.shared_memory_gb * 1000), 1)}M"


def _complete_container(container: dict[str, Any], job: Job) -> None:
    # Kubernetes expands $(NAME) in variables; doubling the dollar sign escapes it.
    for name, value in job.env.items():
        container["env"].append({"name": name, "value": value.replace("$", "$$")})
    container["envFrom"] = [{"secretRef": {"name": name}} for name in job.launch.secrets]
    security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container["securityContext"] = security
    if rdma := job.launch.rdma_resource:
        for amounts in container["resources"].values():
            amounts[rdma] = str(job.launch.rdma_devices)
