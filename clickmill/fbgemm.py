"""Importing FBGEMM, and so TorchRec, on a machine without an NVIDIA driver.

TorchRec requires FBGEMM's CUDA build, which runs on a CPU but links to the driver's
``libnvidia-ml.so.1``. Where that is absent we load a stand-in whose functions all answer "driver
not loaded", so that one installation serves GPU and CPU nodes.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from clickmill.errors import ClickmillError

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
    """Call before importing torchrec or fbgemm_gpu. Returns whether the stand-in was needed."""
    if any(metadata.distributions(name="fbgemm-gpu-cpu")):
        return False
    try:
        ctypes.CDLL(_SONAME)
    except OSError:
        ctypes.CDLL(str(_stand_in()))
        return True
    return False


def _stand_in() -> Path:
    # The environment comes first, so that an image built with a compiler can run without one.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    places = [
        root / "clickmill" / "nvml-stand-in.so" for root in (Path(sys.prefix) / "share", cache)
    ]
    for place in places:
        if place.exists():
            return place
    problem = "there is no C compiler"
    if compiler := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        for place in places:
            try:
                _compile(compiler, place)
                return place
            except (OSError, subprocess.CalledProcessError) as error:
                problem = f"building one failed ({error})"
    raise ClickmillError(
        f"FBGEMM's CUDA build needs an NVIDIA driver or a small stand-in for it, and {problem}. "
        f"Switch to its CPU build:\n  {sys.executable} -m pip install --force-reinstall --no-deps "
        f"fbgemm-gpu-cpu=={metadata.version('fbgemm-gpu')}"
    )


def _compile(compiler: str, place: Path) -> None:
    source = "".join(f"int {name}(void) {{ return {_DRIVER_NOT_LOADED}; }}\n" for name in _SYMBOLS)
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place.parent) as folder:
        built = Path(folder) / place.name
        flags = ["-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{_SONAME}", "-x", "c", "-"]
        subprocess.run(
            [compiler, *flags, "-o", built], input=source.encode(), check=True, capture_output=True
        )
        built.replace(place)
