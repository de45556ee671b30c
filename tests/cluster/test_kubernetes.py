"""The kustomization and the launcher against a real API server. The tests play Volcano's part."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from clickmill.core.errors import JobError, UserError
from clickmill.operations.recipes import load_recipe
from components.app import preview_jobs
from components.schedulers import Job, JobStatus, scheduler_for
from tests.cluster.daemons import need, output, own_network
from tests.cluster.kube import api_server
from tests.components.faults import ODD, crash_after_submitting
from tests.pipeline import messages, run_stages

pytestmark = pytest.mark.cluster
CHECKOUT = Path(__file__).parents[2]
FOLDER = CHECKOUT / "infra" / "kubernetes"
STRICTLY = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with own_network(), api_server(tmp_path_factory.mktemp("kube")) as kube:
        kube.ctl("apply", "-f", Path(__file__).with_name("volcano-job.yaml"))
        kube.ctl("wait", "--for=condition=Established", "crd/jobs.batch.volcano.sh")
        # A dry run makes no namespace for the rest to go in.
        for item in kustomized():
            if item["kind"] in ("Namespace", "ServiceAccount", "Role", "RoleBinding"):
                kube.ctl("apply", "-f", "-", send=item)
        kube.ctl("create", "serviceaccount", "default")
        kube.config("worker", kube.ctl("create", "token", "worker"))
        yield kube


@pytest.fixture
def kube(server, monkeypatch):
    """The launcher has the worker's role, and no more."""
    monkeypatch.setenv("KUBECONFIG", str(server.config("worker")))
    yield server
    server.ctl("delete", "vcjob,pod", "--all")


def kustomized():
    return [*yaml.safe_load_all(output("kubectl", "kustomize", FOLDER))]


def settings_for(store):
    mounts = f'launch.mounts=[{{source="stages", target="{store}"}}]'
    return ("launch.scheduler=kubernetes", "launch.image=clickmill", "launch.device=cpu", mounts)


def set_phase(kube, job, phase):
    patch = json.dumps({"status": {"state": {"phase": phase}}})
    kube.ctl("patch", "vcjob", job["metadata"]["name"], "--type=merge", "-p", patch)


def pod_of(job, node):
    template = job["spec"]["tasks"][node]["template"]
    metadata = template["metadata"] | {"name": f"{job['metadata']['name']}-node-{node}-0"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def example_job():
    recipe = load_recipe(str(FOLDER / "recipe.toml"))
    return recipe, yaml.safe_load(preview_jobs(recipe, "s3://clickmill/stages")["train"])


def test_the_server_accepts_the_kustomization(kube):
    accepted = kube.ctl("apply", "-k", FOLDER, *STRICTLY).splitlines()
    assert len(accepted) == len(kustomized()) > 15


def test_the_services_are_those_of_the_compose_file():
    services = yaml.safe_load((CHECKOUT / "infra" / "compose.yaml").read_text())["services"]
    items = kustomized()
    shared = next(item["data"] for item in items if item["metadata"]["name"].startswith("clients"))
    containers = {
        container["name"]: container
        for item in items
        for kind in ("containers", "initContainers")
        for container in item.get("spec", {}).get("template", {}).get("spec", {}).get(kind, [])
    }
    assert containers.keys() == services.keys()
    for name, container in containers.items():
        defaults = [re.sub(r"\$\{\w+:-(\w+)\}", r"\1", word) for word in services[name]["command"]]
        assert container.get("args", container.get("command")) == defaults
        sources = [next(iter(source)) for source in container.get("envFrom", [])]
        env = (shared if "configMapRef" in sources else {}) | {
            variable["name"]: variable.get("value") for variable in container.get("env", [])
        }
        for key, value in services[name]["environment"].items():
            if key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
                assert "secretRef" in sources
            elif "${" in value or key == "PGDATA":
                assert key in env
            else:
                assert env.get(key) == value, (name, key)


def test_the_pods_of_4_nodes_of_8_gpus_meet_the_restricted_standard(kube):
    _, job = example_job()
    for node in range(4):
        assert "created" in kube.ctl("create", "-f", "-", *STRICTLY, send=pod_of(job, node))


@pytest.mark.parametrize(
    "request_",
    ["get secrets", "create pods", "create pods --subresource=exec", "create vcjob -n default"],
)
def test_the_worker_may_do_nothing_else(kube, request_):
    assert kube.ctl("auth", "can-i", "create", "vcjob", user="worker") == "yes"
    command = kube.command("auth", "can-i", *request_.split(), user="worker")
    assert subprocess.run(command, capture_output=True, text=True).stdout.strip() == "no"


def test_a_job_is_queued_found_again_restarted_and_cleared_away(tmp_path, clicks, kube):
    store = tmp_path / ODD
    settings = (*settings_for(tmp_path), "launch.nodes=2", f"launch.env.ODD={json.dumps(ODD)}")
    crash_after_submitting("kubernetes", store, clicks, *settings)
    (first,) = kube.jobs()
    said = []

    def run_pods(job):
        for task in job["spec"]["tasks"]:
            (container,) = task["template"]["spec"]["containers"]
            words = [*container["command"], *(each["value"] for each in container["env"])]
            assert not any("$" in word.replace("$$", "") for word in words)
            env = {each["name"]: each["value"].replace("$$", "$") for each in container["env"]}
            assert env["ODD"] == ODD
            command = [sys.executable, *container["command"][1:]]
            pod = subprocess.Popen(command, env=os.environ | env | {"VC_NODE_0_HOSTS": "localhost"})
            stack.callback(pod.kill)
            yield pod

    def volcano(event):
        said.append(event.get("message", ""))
        if "is queued" in said[-1]:
            (job,) = kube.jobs()
            if job == first:
                set_phase(kube, job, "Terminated")
            else:
                assert [pod.wait(300) for pod in [*run_pods(job)]] == [0, 0]
                set_phase(kube, job, "Completed")

    with ExitStack() as stack:
        trained = run_stages(store, clicks, *settings, until="train", listener=volcano)["train"]
    assert f"Re-attached to Kubernetes job clickmill/{first['metadata']['name']}" in " ".join(said)
    assert "Training on 2 CPU rank(s)" in " ".join(messages(trained.path))
    assert (trained.manifest["restarts"], kube.jobs()) == (1, [])


def test_a_cancel_from_either_side_ends_the_job(tmp_path, clicks, kube):
    def interrupt(event):
        if "is queued" in event.get("message", ""):
            assert len(kube.jobs()) == 1
            raise KeyboardInterrupt

    def delete(event):
        if "is queued" in event.get("message", ""):
            kube.ctl("delete", "vcjob", "--all")

    with pytest.raises(KeyboardInterrupt):
        run_stages(tmp_path, clicks, *settings_for(tmp_path), listener=interrupt)
    assert kube.jobs() == []
    with pytest.raises(JobError, match="was cancelled from outside"):
        run_stages(tmp_path, clicks, *settings_for(tmp_path), listener=delete)
    assert kube.jobs() == []


def test_a_pod_says_why_it_waits_and_keeps_a_deleted_job_alive(tmp_path, kube):
    recipe, job = example_job()
    name = job["metadata"]["name"]
    scheduler = scheduler_for(Job(name, recipe.launch, str(tmp_path)))
    kube.ctl("create", "-f", "-", send=job)
    kube.ctl("create", "-f", "-", send=pod_of(job, 0))

    def report(status):
        patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))
        kube.ctl("patch", "pod", f"{name}-node-0-0", *patch)
        return scheduler.status(name)

    refusal = {"type": "Warning", "reason": "FailedCreate", "message": "exceeded quota"}
    about = {"kind": "Job", "name": name, "namespace": recipe.launch.namespace}
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": name}}
    kube.ctl("create", "-f", "-", send=event | refusal | {"involvedObject": about})
    assert scheduler.status(name) == JobStatus("queued", "FailedCreate: exceeded quota")
    no_room = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    conditions = [no_room | {"message": "Insufficient nvidia.com/gpu."}]
    assert report({"conditions": conditions}).reason == "Unschedulable: Insufficient nvidia.com/gpu"
    waiting = {"name": "node-0", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    assert report({"containerStatuses": [waiting]}) == JobStatus("queued", "ImagePullBackOff")
    scheduler.cancel(name)
    assert report({"phase": "Running"}).phase == "ending"
    assert report({"phase": "Failed"}).phase == "cancelled"


def test_a_refusal_is_the_error(tmp_path, clicks, kube):
    with pytest.raises(UserError, match=r"Kubernetes refused.*forbidden.*Check launch\.namespace"):
        run_stages(tmp_path, clicks, *settings_for(tmp_path), "launch.namespace=default")


def test_the_workflow_is_valid_and_calls_the_ci_script():
    need("actionlint")
    workflow = CHECKOUT / ".github" / "workflows" / "ci.yml"
    output("actionlint", workflow)
    assert {"run": "bash .ci/run"} in yaml.safe_load(workflow.read_text())["jobs"]["test"]["steps"]
