"""Completing the Volcano job that TorchX writes, with what its app definitions cannot say."""

import os
from typing import Any

from torchx.schedulers.kubernetes_scheduler import LABEL_UNIQUE_NAME

from clickmill import storage
from components.schedulers import Job

#: How long a job that no flow came back for stays to be looked at.
_KEPT_SECONDS = 7 * 24 * 3600
#: After SIGTERM the ranks save a checkpoint, for which torchrun gives them 30 s.
_GRACE_SECONDS = 45


def complete(manifest: dict[str, Any], job: Job) -> dict[str, Any]:
    manifest["metadata"] = {"name": job.name, "namespace": job.launch.namespace}
    manifest["spec"] |= {
        "minAvailable": job.launch.nodes,
        # We restart a job ourselves, so that each try has its own folder and is counted.
        "policies": [{"events": ["PodFailed", "PodEvicted"], "action": "TerminateJob"}],
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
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
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
    }
    if launch.time_limit_minutes:
        pod["activeDeadlineSeconds"] = launch.time_limit_minutes * 60
    if launch.gpus:
        pod["tolerations"] = [
            {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
        ]
    if launch.shared_memory_gb:
        (shared,) = (volume["emptyDir"] for volume in pod["volumes"] if "emptyDir" in volume)
        shared["sizeLimit"] = f"{max(round(launch.shared_memory_gb * 1000), 1)}M"


def _complete_container(container: dict[str, Any], job: Job) -> None:
    # Kubernetes expands $(NAME) in variables; a doubled dollar sign is a plain one.
    container["env"] += [
        {"name": name, "value": value.replace("$", "$$")} for name, value in job.env.items()
    ]
    container["envFrom"] = [{"secretRef": {"name": name}} for name in job.launch.secrets]
    container["securityContext"] = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
