"""Two nodes, each in a network namespace of its own, joined by one cable."""

import os
import subprocess
import threading
from dataclasses import replace

import pytest
import torch

from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Spec
from components.app import stage_app
from components.jobs import run_job
from tests.pipeline import checkpoint_of, messages, run_stages, weights

pytestmark = pytest.mark.long
SETTINGS = ("launch.nodes=2", "launch.device=cpu", "train.checkpoint_every=20")
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    names = [f"clickmill-{os.getpid()}-{node}" for node in range(2)]
    for name in names:
        ip("netns", "add", name)
    try:
        ip(
            "link",
            "add",
            "eth0",
            "netns",
            names[0],
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            names[1],
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            ip("netns", "delete", name)


def test_a_node_that_is_cut_off_and_comes_back_changes_nothing(
    tmp_path, clicks, hosts, monkeypatch
):
    outputs = run_stages(tmp_path, clicks, *SETTINGS, until="train")
    recipe = load_recipe(None, [str(clicks)], [*SETTINGS, "launch.timeout_seconds=15"])
    inputs = {name: outputs[name].path for name in ("preprocess", "features")}
    spec = Spec("train", recipe, str(tmp_path), str(tmp_path / "apart"), inputs)
    spec.write()

    def app_in_namespaces(spec, job):
        app = stage_app(spec, job)
        (role,) = app.roles
        roles = [
            replace(
                role,
                name=f"node{node}",
                num_replicas=1,
                entrypoint="ip",
                args=[
                    *("netns", "exec", host, role.entrypoint, *role.args),
                    *(f"--node={node}", f"--host={ADDRESSES[0]}"),
                ],
                env=role.env | {"GLOO_SOCKET_IFNAME": "eth0"},
            )
            for node, host in enumerate(hosts)
        ]
        return replace(app, roles=roles)

    # The cable stays out for longer than the time-out, and into the first restart.
    mend = threading.Timer(40, ip, ["-n", hosts[1], "link", "set", "eth0", "up"])

    def cut(event):
        if event["kind"] == "checkpoint" and mend.ident is None:
            ip("-n", hosts[1], "link", "set", "eth0", "down")
            mend.start()

    monkeypatch.setattr("components.launch.stage_app", app_in_namespaces)
    result = run_job(spec, cut)
    assert "hung or was cut off" in "\n".join(messages(spec.folder))
    assert result["restarts"] >= 1
    assert result["resumed_from_step"] >= 20
    apart = Checkpoint.open(spec.path(result["checkpoint"]))
    assert torch.equal(weights(apart), weights(checkpoint_of(outputs["train"])))
