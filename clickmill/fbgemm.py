"""Importing FBGEMM, and so TorchRec, on a machine without an NVIDIA driver.

TorchRec requires FBGEMM's CUDA build, which runs on a CPU but links to the driver's
``libnvidia-ml.so.1``. Where that is absent we load a stand-in whose functions all answer "driver
not loaded", so that one installation serves GPU and CPU nodes.
"""

import ctypes
import functools
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path
from typing import Literal

from clickmill.core.errors import ClickmillError
from clickmill.core.resources import cache_folder

CUDA_BUILD, CPU_BUILD = "fbgemm-gpu", "fbgemm-gpu-cpu"

#: Major compute capabilities. FBGEMM's wheels have code for sm_80, 90 and 100, and no PTX.
_SUPPORTED_MAJORS = (8, 9, 10)
_SONAME = "libnvidia-ml.so.1"
_DRIVER_NOT_LOADED = 9
_SYMBOLS = (
    "nvmlInit_v2",
    "nvmlDeviceGetCount_v2",
    "nvmlDeviceGetHandleByIndex_v2",
    "nvmlDeviceGetPciInfo_v3",
    "nvmlDeviceGetNvLinkState",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
)


@functools.cache
def prepare() -> bool:
    """Make torchrec and fbgemm_gpu importable. Returns whether the stand-in was needed."""
    if CUDA_BUILD not in builds():
        return False
    try:
        ctypes.CDLL(_SONAME)
    except OSError:
        ctypes.CDLL(str(_stand_in()))
        return True
    return False


def builds() -> dict[str, str]:
    """The version of each installed FBGEMM build. Two builds overwrite each other's files."""
    return {
        name: found.version
        for name in (CUDA_BUILD, CPU_BUILD)
        for found in metadata.distributions(name=name)
    }


def unsupported_gpu(name: str, major: int, minor: int) -> str | None:
    """The reason why FBGEMM cannot run on a GPU of this compute capability, or None."""
    if major in _SUPPORTED_MAJORS:
        return None
    return (
        f"FBGEMM has no code for the {name} (compute capability {major}.{minor}), only for 8.x "
        "to 10.x, such as the A100, L4, H100 and B200."
    )


def pip(verb: Literal["install", "uninstall"]) -> str:
    """The pip command for this environment, or ``uv pip`` where the environment has no pip."""
    python = shlex.quote(sys.executable)
    if util.find_spec("pip") is None:
        return f"uv pip {verb} --python {python}"
    return f"{python} -m pip {verb}" + (" -y" if verb == "uninstall" else "")


def reinstall_command(*requirements: str) -> str:
    """A shell command that installs packages, after removing FBGEMM so that builds never mix."""
    removal = f"{pip('uninstall')} {' '.join(builds())} && " if builds() else ""
    return f"{removal}{pip('install')} {' '.join(requirements)}"


def compiler() -> str | None:
    """The C compiler that would build the stand-in."""
    return shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")


def _stand_in() -> Path:
    """The path of the stand-in library, which is compiled on first use."""
    # The environment comes first, so that an image built with a compiler can run without one.
    roots = (Path(sys.prefix, "share", "clickmill"), cache_folder())
    places = [root / "nvml-stand-in.so" for root in roots]
    for place in places:
        if place.exists():
            return place
    problem = "there is no C compiler"
    if program := compiler():
        for place in places:
            try:
                _compile(program, place)
                return place
            except OSError as error:
                problem = f"building one failed ({error})"
            except subprocess.CalledProcessError as error:
                reason = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                problem = f"{program} could not build one ({reason or 'it gave no reason'})"
    command = reinstall_command(f"{CPU_BUILD}=={builds()[CUDA_BUILD]}")
    raise ClickmillError(
        f"FBGEMM's CUDA build needs an NVIDIA driver or a small stand-in for it, and {problem}. "
        f"Switch to its CPU build:\n  {command}"
    )


def _compile(program: str, place: Path) -> None:
    source = "".join(f"int {name}(void) {{ return {_DRIVER_NOT_LOADED}; }}\n" for name in _SYMBOLS)
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place.parent) as folder:
        built = Path(folder) / place.name
        flags = ["-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{_SONAME}", "-x", "c", "-"]
        subprocess.run(
            [program, *flags, "-o", built], input=source.encode(), check=True, capture_output=True
        )
        built.replace(place)
