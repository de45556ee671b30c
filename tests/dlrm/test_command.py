import json
import os
import re
import subprocess
import tomllib

import pytest

from clickmill.core.resources import total_memory
from tests.commands import PROGRAMS, User, finish

SIZES = [
    *(40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590152, 12973, 108, 36),
]


def reported(most):
    """The flags of a public report, whose author could not export the model."""
    return [
        *("--batch_size", 2048, "--learning_rate", 0.5, "--dataset_name", "criteo_kaggle"),
        *("--num_embeddings_per_feature", ",".join(str(min(size, most)) for size in SIZES)),
        *("--embedding_dim", 128, "--over_arch_layer_sizes", "1024,1024,512,256,1"),
        *("--dense_arch_layer_sizes", "512,256,128", "--epochs", 1),
        *("--validation_freq_within_epoch", 12802, "--set", "launch.device=cpu"),
    ]


def test_tables_that_do_not_fit_are_refused_before_any_work(tmp_path, clicks):
    if total_memory() > 104e9:
        pytest.skip("the tables would fit on this machine")
    user = User(tmp_path)
    done = user.run("dlrm", *reported(max(SIZES)), "--data", clicks, status=2)
    assert "104.5 GB" in done.stderr
    assert tomllib.loads(done.stdout)["model"]["embedding_dim"] == 128
    assert not (user.workdir / "stages").exists()


def test_the_module_takes_the_number_of_ranks_from_torchrun(tmp_path):
    def start(status=0, *flags, **variables):
        user = User(tmp_path, {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"} | variables)
        words = ("-m", "clickmill.dlrm", "--random_data", "--dry-run", *flags)
        return finish(user.start(*words, program="python"), status)

    recipe = tomllib.loads(start(RANK="0").stdout)
    assert (recipe["launch"]["procs_per_node"], recipe["train"]["batch_size"]) == (4, 4 * 32)
    assert all(map(os.path.exists, recipe["data"]["paths"]))
    assert json.loads(start(0, "--json").stdout)["recipe"]["name"] == recipe["name"]
    assert start(RANK="3").stdout == ""
    assert "launch.nodes=2" in start(2, RANK="0", WORLD_SIZE="8").stderr


@pytest.mark.long
def test_the_reported_command_ends_in_a_quantized_script_under_dist_ddp(tmp_path, clicks):
    import torch

    # The rendezvous of dist.ddp listens on every interface, so it gets a network with no other.
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    user = User(tmp_path)
    torchx = [PROGRAMS / "torchx", "run", "-s", "local_cwd", "dist.ddp", "-j", "1x2"]
    flags = [*reported(100_000), "--in_memory_binary_criteo_path", clicks, "--json"]
    done = subprocess.run(
        [*alone, *map(str, [*torchx, "-m", "clickmill.dlrm", "--", *flags])],
        cwd=tmp_path,
        env=user.env | {"PATH": f"{PROGRAMS}:{user.env['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert re.search(r"Training on 2 CPU rank.* of 4,096 rows", done.stdout)
    (manifest,) = user.workdir.glob("stages/quantize/*/*/manifest.json")
    assert json.loads(manifest.read_text())["precision"] == "int8"
    (script,) = user.workdir.glob("stages/export/*/*/model.pt")
    assert 0 < torch.jit.load(script)(torch.ones(1, 13), torch.ones(1, 26).long()) < 1
