"""The Dockerfile, built for real, and the docker launcher on Podman's Docker API."""

import json
import os

import docker
import pytest
import torch
from packaging.utils import canonicalize_name

from clickmill import __version__
from tests.cluster.daemons import daemon, need, own_network
from tests.cluster.images import CHECKOUT, IMAGE, Images
from tests.components.faults import ODD, at_checkpoints, crash_after_submitting
from tests.pipeline import checkpoint_of, messages, overall, run_stages, weights
from tests.processes import worker, workers

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    need("buildah", "debootstrap")
    images = Images(tmp_path_factory.mktemp("images"))
    try:
        assert "Loaded libibverbs and the stack, and took one compiled step" in images.build()
        yield images
    finally:
        images.remove()


@pytest.fixture(scope="module")
def inside(images):
    container = images.buildah("from", "--pull-never", IMAGE)

    def run(*words):
        with own_network():
            return images.buildah("run", container, "--", *words)

    return run


def test_the_demo_runs_in_the_image(inside):
    result = json.loads(inside("clickmill", "demo", "--set=launch.procs_per_node=2", "--json"))
    assert result["model_uri"] == "models:/clickmill-demo/1"
    assert result["exported_test"]["auc"] > 0.7


def test_the_image_has_the_locked_versions_no_tools_and_no_root(inside):
    assert inside("id", "-u") == "10001"
    listing = "import importlib.metadata as m\nfor d in m.distributions(): print(d.name, d.version)"
    found = map(str.split, inside("python", "-c", listing).splitlines())
    installed = {f"{canonicalize_name(name)}=={version}" for name, version in found}
    locked = {line.split()[0] for line in (CHECKOUT / "requirements.lock").read_text().splitlines()}
    assert len(installed) > 100
    assert installed - locked == {f"clickmill=={__version__}"}
    found = inside("sh", "-c", "for x in uv pytest torchrun; do command -v $x || :; done")
    assert found == "/opt/clickmill/bin/torchrun"


@pytest.fixture
def engine(images, monkeypatch):
    need("podman", "runc")
    # Docker's own runtime, and limits that any host allows.
    (images.folder / "containers.conf").write_text(
        '[engine]\nruntime = "runc"\n'
        '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\n'
    )
    monkeypatch.setenv("CONTAINERS_CONF", str(images.folder / "containers.conf"))
    address = f"unix://{images.folder}/engine"
    monkeypatch.setenv("DOCKER_HOST", address)
    podman = ("podman", *images.options, "--cgroup-manager=cgroupfs", "--events-backend=none")
    serve = (*podman, "--network-backend=netavark", "system", "service", "--time=0", address)
    ready = ("podman", f"--url={address}", "version")
    with own_network(), daemon(images.folder / "podman.log", *serve, ready=ready):
        client = docker.from_env()
        try:
            yield client
        finally:
            for container in client.containers.list(all=True):
                container.remove(force=True)


def test_two_containers_train_through_a_fault_and_are_cleared_away(
    tmp_path, clicks, engine, monkeypatch
):
    base = ("launch.device=cpu", "launch.nodes=2", "train.precision=fp32", "train.epochs=2")
    settings = (
        *(*base, "launch.scheduler=docker", "train.checkpoint_every=20", "launch.memory_gb=4"),
        # By its id, so that TorchX does not try to pull it.
        f"launch.image={engine.images.get(IMAGE).id}",
        f'launch.mounts=[{{source="{tmp_path}", target="{tmp_path}"}}]',
        *('launch.secrets=["HANDED_ON"]', f"launch.env.ODD={json.dumps(ODD)}"),
        'launch.jobs=["evaluate"]',
    )
    monkeypatch.setenv("HANDED_ON", "hunter2")
    seen = {}

    def kill_a_rank():
        rank = worker(tmp_path, 1)
        seen.update(rank.environ(), pids=os.readlink(f"/proc/{rank.pid}/ns/pid"))
        rank.kill()

    outputs = run_stages(
        tmp_path / ODD, clicks, *settings, until="evaluate", listener=at_checkpoints(kill_a_rank)
    )
    assert (seen["ODD"], seen["HANDED_ON"]) == (ODD, "hunter2")
    assert seen["pids"] != os.readlink("/proc/self/ns/pid")
    assert "rank 1 was killed by SIGKILL" in "\n".join(messages(outputs["train"].path))
    assert len([*tmp_path.glob("*/train/*/*/jobs/*/logs/*/combined.log")]) == 4
    here = run_stages(tmp_path / "here", clicks, *base, until="evaluate")
    assert torch.equal(*(weights(checkpoint_of(each["train"])) for each in (outputs, here)))
    theirs, ours = (overall(run["evaluate"].manifest["test"]) for run in (outputs, here))
    assert theirs == pytest.approx(ours)
    assert engine.containers.list(all=True) == []


def test_containers_are_found_again_after_a_crash_and_cancelled(tmp_path, clicks, engine):
    settings = (
        *("launch.device=cpu", "launch.scheduler=docker", "train.epochs=999"),
        f"launch.image={engine.images.get(IMAGE).id}",
        f'launch.mounts=[{{source="{tmp_path}", target="{tmp_path}"}}]',
    )
    crash_after_submitting("docker", tmp_path, clicks, *settings)
    (left,) = engine.containers.list()
    said = []

    def interrupt(event):
        said.append(event.get("message", ""))
        if event["kind"] == "progress" and any("Re-attached" in line for line in said):
            assert engine.containers.list() == [left]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_stages(tmp_path, clicks, *settings, listener=interrupt)
    assert (engine.containers.list(all=True), workers(tmp_path)) == ([], [])
