"""The stand-in for the NVIDIA driver. Each check that loads it runs in its own process."""

import ctypes
import ctypes.util
import subprocess
import sys

import pytest

from clickmill import fbgemm
from clickmill.core.errors import ClickmillError

needs_the_stand_in = pytest.mark.skipif(
    fbgemm.CUDA_BUILD not in fbgemm.builds() or ctypes.util.find_library("nvidia-ml") is not None,
    reason="this machine has an NVIDIA driver, or FBGEMM's CPU build",
)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.fixture
def nothing_built(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "environment"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fbgemm, "builds", lambda: {fbgemm.CUDA_BUILD: "1.9.0"})


@needs_the_stand_in
def test_the_stand_in_is_still_needed():
    child = python("import fbgemm_gpu")
    assert child.returncode != 0, "FBGEMM imports without a driver: remove the stand-in"
    assert "libnvidia-ml.so.1" in child.stderr


@needs_the_stand_in
def test_fbgemm_computes_with_the_stand_in():
    child = python(
        "from clickmill import fbgemm; used = fbgemm.prepare(); import fbgemm_gpu, torch\n"
        "sums = torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([2, 3]))\n"
        "print(used, sums.tolist(), torch.cuda.is_available(), torch.cuda.device_count())"
    )
    assert child.stdout == "True [0, 2, 5] False 0\n", child.stderr


@pytest.mark.usefixtures("nothing_built")
def test_once_built_it_needs_no_compiler(tmp_path, monkeypatch):
    built = fbgemm._stand_in()
    assert built.is_relative_to(tmp_path / "environment")
    child = python(f"import ctypes; print(ctypes.CDLL({str(built)!r}).nvmlInit_v2())")
    assert child.stdout == "9\n"
    monkeypatch.setenv("PATH", "")
    assert fbgemm._stand_in() == built


@pytest.mark.usefixtures("nothing_built")
def test_an_environment_that_cannot_be_written_leaves_the_users_cache(tmp_path):
    (tmp_path / "environment").touch()
    assert fbgemm._stand_in().is_relative_to(tmp_path / "cache")


@pytest.mark.usefixtures("nothing_built")
@pytest.mark.parametrize(
    ("has_pip", "remove", "install"),
    [
        (True, "{} -m pip uninstall -y", "{} -m pip install"),
        (False, "uv pip uninstall --python {}", "uv pip install --python {}"),
    ],
)
def test_without_a_compiler_one_command_swaps_the_builds(monkeypatch, has_pip, remove, install):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(fbgemm.util, "find_spec", lambda name: has_pip or None)
    with pytest.raises(ClickmillError, match="no C compiler") as caught:
        fbgemm._stand_in()
    expected = f"  {remove} fbgemm-gpu && {install} fbgemm-gpu-cpu==1.9.0"
    assert str(caught.value).splitlines()[-1] == expected.replace("{}", "'/my env/python'")


@pytest.mark.usefixtures("nothing_built")
def test_a_broken_compiler_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "cc").write_text("#!/bin/sh\necho 'cannot find ld' >&2; exit 1")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ClickmillError, match=r"(?s)cannot find ld.*fbgemm-gpu-cpu=="):
        fbgemm._stand_in()


def test_the_cpu_build_needs_nothing(monkeypatch):
    monkeypatch.setattr(fbgemm, "builds", lambda: {fbgemm.CPU_BUILD: "1.9.0"})
    monkeypatch.setattr(ctypes, "CDLL", lambda name: pytest.fail(f"loaded {name}"))
    assert fbgemm.prepare.__wrapped__() is False


def test_builds_are_found_by_their_metadata(tmp_path, monkeypatch):
    folder = tmp_path / "fbgemm_gpu_cpu-0.1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: fbgemm-gpu-cpu\nVersion: 0.1\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert fbgemm.builds() == {fbgemm.CPU_BUILD: "0.1"}
