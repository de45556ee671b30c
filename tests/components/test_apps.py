"""The components, through the real ``torchx`` command."""

import json

import pytest

from components import apps
from tests.commands import User, finish


def torchx(user, *words, status=0):
    return finish(user.start("run", "-s", "local_cwd", *words, program="torchx"), status)


def test_help_explains_a_component_and_torchx_keeps_its_own(tmp_path):
    user = User(tmp_path)
    assert "--procs" in torchx(user, "clickmill.run", "--help").stdout
    assert "--rdzv_port" in torchx(user, "dist.ddp", "--help").stdout


@pytest.mark.long
def test_predict_runs_as_a_job_whatever_its_paths_hold(tmp_path, trained, clicks):
    words = [trained["export"].path, clicks, "--out", "a ${app_id} $b.csv"]
    torchx(User(tmp_path), f"{apps.__file__}:predict", "--", *words)
    assert len((tmp_path / words[-1]).read_text().splitlines()) == 20_001


def test_a_run_has_a_rank_for_each_gpu_unless_told_otherwise():
    def arguments(**options):
        return apps.run("kaggle", **options).roles[0].args

    assert arguments() == ["run", "kaggle"]
    assert arguments(gpu=8) == ["run", "--set=launch.procs_per_node=8", "kaggle"]
    assert arguments(gpu=8, procs=2)[1] == "--set=launch.procs_per_node=2"


@pytest.mark.long
def test_the_whole_pipeline_runs_as_a_job(tmp_path, clicks):
    user = User(tmp_path)
    words = ["--procs", 2, "--", "--data", clicks, "--set", "launch.device=cpu"]
    torchx(user, f"{apps.__file__}:run", *words)
    shown = json.loads(user.run("show", "criteo", "--json").stdout)
    assert (shown["version"], shown["recipe"]["launch"]["procs_per_node"]) == (1, 2)
