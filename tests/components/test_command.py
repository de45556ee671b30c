"""``[launch]`` as a user meets it: on the command line, and in the Prefect form."""

from pathlib import Path

import pytest
import yaml

from clickmill.config.recipe import Recipe, parse_recipe
from clickmill.core.errors import UserError
from tests.commands import User

INFRA = Path(__file__).parents[2] / "infra"


def test_a_dry_run_prints_every_manifest_and_leaves_nothing(tmp_path):
    user = User(tmp_path, {"CLICKMILL_STORE": "s3://bucket/stages", "AWS_ENDPOINT_URL": ""})
    printed = user.run("run", INFRA / "kubernetes" / "recipe.toml", "--dry-run").stdout
    shapes = {
        job["metadata"]["name"]: job["spec"]["minAvailable"] for job in yaml.safe_load_all(printed)
    }
    stages = {"train": 4, "evaluate": 4, "quantize": 1, "export": 1}
    assert shapes == {f"clickmill-{stage}-dry-run": nodes for stage, nodes in stages.items()}
    jobs = user.json("run", INFRA / "slurm" / "recipe.toml", "--dry-run", "--until", "train")[
        "jobs"
    ]
    assert [(stage, script[:11]) for stage, script in jobs.items()] == [("train", "#!/bin/bash")]
    assert not user.workdir.exists()


def test_a_hopeless_launch_is_refused_before_preprocessing(tmp_path, clicks):
    user = User(tmp_path)
    refusal = user.run("run", "--data", clicks, "--set", "launch.scheduler=docker", status=2)
    assert "needs launch.image" in refusal.stderr
    assert not (user.workdir / "stages").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"scheduler": "slurm"},
        {"image": "other"},
        {"mounts": [{"source": "/", "target": "/host"}]},
        {"secrets": ["other"]},
        {"env": {"LD_PRELOAD": "other.so"}},
        {"sbatch": {"uid": "0"}},
        {"service_account": "other"},
        {"namespace": "other"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_form_may_resize_a_job_but_not_choose_its_code(change):
    from flows.admission import check_fixed

    check_fixed(parse_recipe({"launch": {"nodes": 2, "memory_gb": 8}}), Recipe())
    with pytest.raises(UserError, match=f"launch.{next(iter(change))} cannot be changed"):
        check_fixed(parse_recipe({"launch": change}), Recipe())
