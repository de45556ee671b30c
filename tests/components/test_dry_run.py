"""What each scheduler would be sent, and what is refused before that."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import UserError
from clickmill.operations.job.worker import unpack
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Spec
from components.app import grace_seconds, preview_jobs, stage_app
from components.preflight import check_secrets, remarks
from components.schedulers import Job, scheduler_for
from tests.components.faults import ODD

INFRA = Path(__file__).parents[2] / "infra"
S3 = "s3://bucket/stages"
SCHEDULERS = ("local", "docker", "slurm", "kubernetes")
NAMES = ("queue", "cpu_queue", "image", "namespace", "service_account", "sbatch.comment")
DOCKER = ("launch.scheduler=docker", "launch.image=clickmill")
KUBERNETES = ("launch.scheduler=kubernetes", "launch.image=clickmill")
SLURM = ("launch.scheduler=slurm",)


@pytest.fixture(autouse=True)
def s3_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://s3:8333")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")


def preview(*settings, store=S3, recipe=None):
    return preview_jobs(load_recipe(recipe and str(INFRA / recipe), [], settings), store)


def mount(source, target=None, more=""):
    paths = f"source={json.dumps(source)}, target={json.dumps(target or source)}"
    return f"launch.mounts=[{{{paths}{more}}}]"


def test_the_volcano_job_for_4_nodes_of_8_gpus_field_by_field():
    extras = (mount("scratch", "/scratch", ", read_only=true"), "launch.node_selector.pool=h100")
    extras += ("launch.queue=research", "launch.service_account=trainer")
    job = yaml.safe_load(preview(*extras, recipe="kubernetes/recipe.toml")["train"])
    name, folder = "clickmill-train-dry-run", f"{S3}/train/KEY/ATTEMPT"
    tasks = job["spec"].pop("tasks")
    assert job == {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": "clickmill"},
        "spec": {
            "schedulerName": "volcano",
            "queue": "research",
            "minAvailable": 4,
            "maxRetry": 0,
            "policies": [{"events": ["PodFailed", "PodEvicted"], "action": "TerminateJob"}],
            "plugins": {"svc": ["--publish-not-ready-addresses"], "env": []},
            "ttlSecondsAfterFinished": 604800,
        },
    }
    assert len(tasks) == 4
    for node, task in enumerate(tasks):
        template = task.pop("template")
        assert task == {"name": f"node-{node}", "replicas": 1}
        assert template["metadata"]["labels"]["app.kubernetes.io/instance"] == name
        (container,) = template["spec"].pop("containers")
        assert template["spec"] == {
            "restartPolicy": "Never",
            "activeDeadlineSeconds": 4 * 3600,
            "terminationGracePeriodSeconds": 45,
            "serviceAccountName": "trainer",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "nodeSelector": {"pool": "h100"},
            "tolerations": [
                {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
            ],
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "volumes": [
                {"name": "dshm", "emptyDir": {"medium": "Memory", "sizeLimit": "64000M"}},
                {"name": "mount-0", "persistentVolumeClaim": {"claimName": "scratch"}},
            ],
        }
        env = {"PYTHONSAFEPATH": "1", "HOME": "/tmp", "AWS_ENDPOINT_URL": "http://s3:8333"}
        env |= {} if node else {"TORCHX_RANK0_HOST": "localhost"}
        assert {each["name"]: each["value"] for each in container.pop("env")} == env
        assert container == {
            "name": f"node-{node}",
            "image": "registry.example/clickmill:0.2.0",
            "command": [
                *("python", "-m", "clickmill.operations.job.agent"),
                *(f"{folder}/spec.json", f"{folder}/jobs/1", f"--node={node}"),
                f"--host-in={'VC_NODE_0_HOSTS' if node else 'TORCHX_RANK0_HOST'}",
                "--port=29500",
            ],
            "envFrom": [{"secretRef": {"name": "clickmill-s3"}}],
            "ports": [],
            "resources": {
                "limits": {"cpu": "96000m", "memory": "900000M", "nvidia.com/gpu": "8"},
                "requests": {"cpu": "95900m", "memory": "898976M", "nvidia.com/gpu": "8"},
            },
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [
                {"name": "dshm", "mountPath": "/dev/shm"},
                {"name": "mount-0", "mountPath": "/scratch", "readOnly": True},
            ],
        }


def test_slurms_headers_for_each_stage():
    headers = {
        stage: {*next(line for line in script.splitlines() if "#SBATCH" in line).split()[2:]}
        for stage, script in preview(recipe="slurm/recipe.toml").items()
    }
    each = {"--ntasks-per-node=1", "--cpus-per-task=96", "--mem=858307", "--time=240"}
    each |= {"--no-requeue", "--output=sbatch.log", "--account=ads"}
    assert headers == {
        "train": each | {"--nodes=4", "--partition=gpu", "--gpus-per-node=8"},
        "evaluate": each | {"--nodes=4", "--partition=cpu"},
        "quantize": each | {"--nodes=1", "--partition=cpu"},
        "export": each | {"--nodes=1", "--partition=cpu"},
    }


def test_only_training_pods_get_rdma_and_its_absence_is_remarked():
    rdma = ("launch.rdma_resource=rdma/ib", "launch.rdma_devices=8")
    jobs = preview(*rdma, recipe="kubernetes/recipe.toml")
    for task in yaml.safe_load(jobs["train"])["spec"]["tasks"]:
        (container,) = task["template"]["spec"]["containers"]
        assert [amounts["rdma/ib"] for amounts in container["resources"].values()] == ["8", "8"]
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert "rdma" not in jobs["export"]
    recipe = str(INFRA / "kubernetes/recipe.toml")
    assert "over TCP" in " ".join(remarks(load_recipe(recipe).launch))
    assert remarks(load_recipe(recipe, [], rdma).launch) == []


def test_slurm_asks_for_a_kind_of_gpu_and_pyxis_shows_it():
    gpus = (*SLURM, "launch.device=cuda", "launch.procs_per_node=8", "launch.image=a.sqsh")
    jobs = preview(*gpus, "launch.gpu_type=h100", 'launch.jobs=["export"]')
    assert "--gpus-per-node=h100:8" in jobs["train"]
    assert "export NVIDIA_VISIBLE_DEVICES=all\n" in jobs["train"]
    assert "--container-env=NVIDIA_VISIBLE_DEVICES" in jobs["train"]
    assert "h100" not in jobs["export"]
    assert "NVIDIA" not in jobs["export"]
    with pytest.raises(UserError, match=r"launch\.gpu_type"):
        preview(*gpus, "launch.sbatch.gres=gpu:h100:8")


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_grace_period_fits_the_checkpoint(scheduler):
    settings = [f"launch.scheduler={scheduler}", "launch.image=a", "launch.time_limit_minutes=240"]
    recipe = load_recipe("mlperf", [], settings)
    spec = Spec("train", recipe, S3, f"{S3}/attempt", {"features": "unread"})
    vars(spec)["manifests"] = SimpleNamespace(features=SimpleNamespace(tables={"C1": 200_000_000}))
    # Two saves of 204.8 GB of tables and 5.4 GB of vocabulary, at 0.2 GB/s.
    grace = grace_seconds(spec)
    assert grace == 30 + 2102
    job = Job("name", recipe.launch.for_stage("train"), f"{S3}/attempt/jobs/1", grace)
    text = scheduler_for(job).preview(stage_app(spec, job.folder))
    assert f"--grace={grace}" in text
    own = {"slurm": f"--signal=TERM@{grace}", "kubernetes": f"PeriodSeconds: {grace + 15}"}
    assert scheduler not in own or own[scheduler] in text
    # A dry run takes the recipe's limits, 204 million rows, for the tables' sizes.
    assert "--grace=2175" in preview_jobs(recipe, S3)["train"]


def test_slurm_runs_an_image_through_pyxis():
    script = preview(*SLURM, "launch.image=/images/a.sqsh", mount("/a b"), store="/a b/c")["train"]
    words = shlex.split(next(line for line in script.splitlines() if line.startswith("srun")))
    assert {"--container-image=/images/a.sqsh", "--container-mounts=/a b:/a b", "python"} < {*words}


def test_each_docker_container_has_its_own_gpus_and_our_user():
    shape = ("launch.nodes=2", "launch.procs_per_node=2", "launch.device=cuda", "launch.cpus=3")
    memory = ("launch.memory_gb=10", "launch.shared_memory_gb=2")
    text = preview(*DOCKER, *shape, *memory, mount("/nowhere"), store="/nowhere/stages")["train"]
    first, second = yaml.safe_load_all(text)
    gpus = [each["device_requests"][0]["DeviceIDs"] for each in (first, second)]
    assert gpus == [["0", "1"], ["2", "3"]]
    limits = [second[key] for key in ("nano_cpus", "mem_limit", "shm_size", "user")]
    assert limits == [3 * 10**9, "9537m", 2 * 10**9, f"{os.getuid()}:{os.getgid()}"]
    assert second["environment"]["TORCHX_RANK0_HOST"] == first["name"]
    assert not any(word.startswith("--parent") for word in second["command"])


def received(scheduler, text, folder):
    """The agent's arguments and variables, after all that the scheduler does to them."""
    if scheduler == "docker":
        container = yaml.safe_load(text)
        return container["command"], container["environment"]
    if scheduler == "kubernetes":
        pod = yaml.safe_load(text)["spec"]["tasks"][0]["template"]["spec"]
        (container,) = pod["containers"]
        env = {each["name"]: each["value"] for each in container["env"]}
        texts = [*container["command"], *env.values()]
        assert not any("$" in each.replace("$$", "") for each in texts)
        return container["command"], {key: each.replace("$$", "$") for key, each in env.items()}
    report = folder / "srun"
    report.write_text(
        f"#!{sys.executable}\nimport json, os, sys; print(json.dumps([sys.argv, {{**os.environ}}]))"
    )
    report.chmod(0o755)
    script = text if scheduler == "slurm" else text.replace(sys.executable, str(report))
    env = {"PATH": f"{folder}:{os.defpath}"}
    done = subprocess.run(["bash", "-c", script], cwd=folder, env=env, capture_output=True)
    assert [*folder.iterdir()] == [report]
    return json.loads(done.stdout.splitlines()[0])


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_odd_text_stays_text_and_secrets_stay_out(tmp_path, scheduler):
    settings = [f"launch.scheduler={scheduler}", f"launch.env.ODD={json.dumps(ODD)}"]
    secret = "clickmill-s3" if scheduler == "kubernetes" else "AWS_SECRET_ACCESS_KEY"
    settings.append(f'launch.secrets=["{secret}"]')
    if scheduler in ("docker", "kubernetes"):
        settings += ["launch.image=clickmill", mount("/nowhere")]
    for store in (f"/nowhere/{ODD}", f"s3://bucket/{ODD}"):
        text = preview(*settings, store=store)["train"]
        words, env = received(scheduler, text, tmp_path)
        spec = words[words.index("clickmill.operations.job.agent") + 1]
        assert (unpack(spec), env["ODD"]) == (f"{store}/train/KEY/ATTEMPT/spec.json", ODD)
        assert "$" not in spec
        assert "hunter2" not in text


@pytest.mark.parametrize("odd", ["a b", "a'b", 'a"b', "$(id)", "a\nb", "a\n"])
@pytest.mark.parametrize("key", ["name", *(f"launch.{key}" for key in NAMES)])
def test_an_odd_name_is_refused(key, odd):
    with pytest.raises(UserError, match=key.removesuffix(".comment")):
        load_recipe(settings=[f"{key}={json.dumps(odd)}"])


@pytest.mark.parametrize(
    ("settings", "store", "message"),
    [
        (["launch.scheduler=docker"], S3, "needs launch.image"),
        (KUBERNETES, "/work", "cannot write to the stage store.*CLICKMILL_STORE"),
        ((*DOCKER, mount("/data", more=", read_only=true")), "/data/a", "cannot write"),
        ((*DOCKER, mount("/work")), "/workshop", "cannot write"),
        ((*DOCKER, mount("/etc", "/usr")), "/usr/a", "cannot write"),
        ((*DOCKER, "train.resume_from=/old"), S3, "cannot read train.resume_from"),
        ((*DOCKER, "launch.env.AWS_ENDPOINT_URL=http://127.0.0.1:1"), S3, "loopback"),
        ((*DOCKER, mount("/a\nb")), S3, "cannot be mounted"),
        ((*KUBERNETES, 'launch.secrets=["AWS_KEY"]'), S3, "names Secrets"),
        (SLURM, "/100%", "Slurm cannot write logs"),
        ((*SLURM, mount("/a")), S3, "launch.mounts needs launch.image"),
        ((*SLURM, "launch.image=a", mount("/a,b")), S3, "no comma"),
        ((*SLURM, "launch.sbatch.nodes='3'"), S3, "cannot set --nodes"),
        (["launch.env.API_TOKEN=hunter2"], S3, "use launch.secrets"),
        (['launch.secrets=["KEY=hunter2"]'], S3, "names and no values"),
        (["launch.secrets=hunter2"], S3, "names and no values"),
    ],
)
def test_what_cannot_work_is_refused(settings, store, message):
    with pytest.raises(UserError, match=message) as refusal:
        preview(*settings, store=store)
    assert "hunter2" not in str(refusal.value)


def test_nothing_is_dropped_in_silence():
    launch = LaunchConfig(scheduler="slurm", shared_memory_gb=1, secrets=["NOT_SET_HERE"])
    unused, no_gpus = remarks(launch)
    assert "no use for launch.shared_memory_gb" in unused
    assert "asks for no GPUs" in no_gpus
    assert remarks(LaunchConfig()) == []
    with pytest.raises(UserError, match="NOT_SET_HERE is not a variable that is set here"):
        check_secrets(launch)
