"""Installing as a user would: into a new environment, and running from another folder."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import tomllib
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[1]
USERS_FILES = ("tasks.py", "flows/__init__.py", "flows/pipeline.py", "components.py")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture
def scratch():
    # Not tmp_path, which pytest keeps: an environment takes 10 GB.
    with tempfile.TemporaryDirectory(prefix="clickmill-install-") as folder:
        yield Path(folder)


def check_demo(environment, folder):
    """Run the demo beside files that are named like ours, and that tell if they are imported."""
    sprung = folder / "sprung"
    for name in USERS_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(
            f"open({str(sprung)!r}, 'a').write({name!r})\nraise SystemExit(3)"
        )
    # The environment is not activated, and nothing leads back to the checkout.
    variables = {"PATH": os.defpath, "HOME": str(folder.parent)}
    where = "import clickmill, flows; print(clickmill.__file__); print(flows.__file__)"
    found = run(environment / "bin" / "python", "-P", "-c", where, cwd=folder, env=variables)
    assert [Path(file).is_relative_to(environment) for file in found.splitlines()] == [True, True]

    two_ranks = "--set=launch.procs_per_node=2"  # With that, TorchRec has to work too.
    run(environment / "bin" / "clickmill", "demo", two_ranks, cwd=folder, env=variables)

    assert not sprung.exists(), sprung.read_text()
    with closing(sqlite3.connect(folder / ".clickmill" / "mlflow.db")) as registry:
        aliases = registry.execute("select name, alias, version from registered_model_aliases")
        assert aliases.fetchall() == [("clickmill-demo", "champion", 1)]


@pytest.mark.long
def test_the_wheel_runs_the_demo(scratch):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
    assert uv, "This test needs uv, which `make test-long` installs."
    run(uv, "build", "--wheel", "--out-dir", scratch / "dist", CHECKOUT)
    (wheel,) = (scratch / "dist").glob("*.whl")
    environment = scratch / "environment"
    run(uv, "venv", "--python", sys.executable, environment, cwd=scratch)
    run(uv, "pip", "install", "--compile-bytecode", "--python", environment, wheel, cwd=scratch)
    check_demo(environment, scratch / "project")


@pytest.mark.long
def test_pip_install_of_the_last_commit_runs_the_demo(scratch):
    environment = scratch / "environment"
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin" / "pip", "install", f"git+{CHECKOUT.as_uri()}", cwd=scratch)
    check_demo(environment, scratch / "project")


@pytest.mark.long
def test_the_lowest_versions_that_we_admit_run_the_demo(scratch):
    uv, environment = shutil.which("uv", path=Path(sys.executable).parent), scratch / "environment"
    run(uv, "venv", "--python", sys.executable, environment, cwd=scratch)
    lowest = ("--resolution", "lowest-direct", "--compile-bytecode", "--python", environment)
    extras = (f"--extra={name}" for name in ("dask", "delta", "kubernetes", "onnx", "s3"))
    run(uv, "pip", "install", *lowest, *extras, "-r", CHECKOUT / "pyproject.toml", cwd=scratch)
    run(uv, "pip", "install", "--no-deps", "--python", environment, CHECKOUT, cwd=scratch)
    check_demo(environment, scratch / "project")


@pytest.mark.long
def test_the_gpus_five_minutes_pass_on_the_oldest_torch_and_the_short_list(scratch):
    uv, environment = shutil.which("uv", path=Path(sys.executable).parent), scratch / "environment"
    run(uv, "venv", "--python", sys.executable, environment, cwd=scratch)
    wanted = ("torch==2.11.0", "-r", CHECKOUT / "requirements-own-torch.txt")
    run(uv, "pip", "install", "--compile-bytecode", "--python", environment, *wanted, cwd=scratch)
    options = ("OWN_TORCH=1", f"PYTHON={environment}/bin/python", f"ARGS=--basetemp={scratch}/t")
    variables = {"PATH": os.defpath, "HOME": str(scratch), "TEST_DEVICE": "cpu"}
    assert "4 passed" in run("make", "test-gpu", *options, cwd=CHECKOUT, env=variables)


def test_the_short_list_brings_every_requirement_but_torch_and_torchrec():
    lines = (CHECKOUT / "requirements-own-torch.txt").read_text().splitlines()
    wanted_lines = (line for line in lines if not line.startswith("#"))
    listed = {each.name: each.specifier for each in map(Requirement, wanted_lines)}
    brought = {
        canonicalize_name(each.name)
        for name in listed
        for each in map(Requirement, metadata.requires(name) or ())
        if not each.marker or each.marker.evaluate({"extra": ""})
    }
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, project["dependencies"]):
        name = "mlflow-skinny" if wanted.name == "mlflow" else wanted.name
        if name in listed:
            assert {*wanted.specifier} <= {*listed[name]}, wanted
        else:
            assert name in brought or name.startswith(("fbgemm", "torch")), wanted


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_lock_file_has_one_plain_pin_for_each_requirement(python, machine):
    place = {"python_version": python, "python_full_version": f"{python}.5"}

    def applying(lines):
        return [
            requirement
            for requirement in map(Requirement, lines)
            if not requirement.marker
            or requirement.marker.evaluate(place | {"platform_machine": machine})
        ]

    pins = {}
    for pin in applying((CHECKOUT / "requirements.lock").read_text().splitlines()):
        assert [specifier.operator for specifier in pin.specifier] == ["=="], pin
        assert pin.name not in pins
        pins[pin.name] = next(iter(pin.specifier)).version
    assert len(pins.keys() & {"fbgemm-gpu", "fbgemm-gpu-cpu"}) == 1

    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    for wanted in applying(project["dependencies"] + project["optional-dependencies"]["dev"]):
        version = pins.get(canonicalize_name(wanted.name))
        assert wanted.name == project["name"] or (version and version in wanted.specifier), (
            f"requirements.lock does not satisfy {wanted}: run `make lock`"
        )
