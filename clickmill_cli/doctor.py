"""``clickmill doctor``: what is installed, what the machine has, and how to fix any problem."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

from clickmill import __version__, fbgemm
from clickmill.core import resources
from clickmill.core.errors import ClickmillError

_OTHER_PACKAGES = ("torchx", "prefect", "mlflow-skinny", "pyarrow", "duckdb")
_PCI = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
#: The oldest driver that runs each major release of CUDA.
_OLDEST_DRIVER = {"12": 525, "13": 580}
_OLDEST_TORCH = (2, 11)
_INSTALL_DRIVER = "on Ubuntu:\n  sudo ubuntu-drivers install"
_USE_CPU = "Fix that, or train on the CPU:\n  clickmill run --set launch.device=cpu --data PATH"


@dataclass(frozen=True)
class Diagnosis:
    """One line of the doctor's report."""

    name: str
    value: str
    #: What is wrong. Its last line is the command that fixes it.
    problem: str | None = None


@dataclass
class _Probe:
    """What a child process found when it imported torch and TorchRec."""

    cuda: str | None = None
    gpus: list[str] = field(default_factory=list)
    gpu_error: str | None = None
    unsupported: str | None = None
    stand_in: bool = False
    error: str | None = None
    #: Whether ``error`` already says how to fix the problem.
    advised: bool = False


def diagnose() -> list[Diagnosis]:
    """Run every check. This takes a few seconds, because it imports TorchRec."""
    probe = _probe_in_child()
    instructions = ", ".join(resources.bf16_instructions()) or "none, so the CPU trains in fp32"
    memory = map(resources.describe_bytes, (resources.total_memory(), resources.available_memory()))
    python = f"{platform.python_version()} on {platform.machine()}, {sys.executable}"
    return [
        Diagnosis("clickmill", __version__),
        Diagnosis("Python", python),
        *(_pinned_packages() if _has_torchrec() else _torch_without_torchrec()),
        *map(_package, _OTHER_PACKAGES),
        _import_check(probe),
        *_devices(probe),
        Diagnosis("BF16 instructions", instructions),
        Diagnosis("cores", str(resources.cores())),
        Diagnosis("memory", "{}, {} available".format(*memory)),
        Diagnosis("C compiler", fbgemm.compiler() or "none"),
    ]


def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _has_torchrec() -> bool:
    """Whether TorchRec or FBGEMM is installed. Without them, one rank trains in plain torch."""
    return bool(_version("torchrec") or fbgemm.builds())


def _pins() -> dict[str, str]:
    """The exact versions that the package asks for. A clone that is not installed has none."""
    lines = (each.requires or () for each in metadata.distributions(name="clickmill"))
    requirements = (line.partition(";")[0].split("==") for line in next(lines, ()))
    return {parts[0].strip(): parts[1].strip() for parts in requirements if len(parts) == 2}


def _repair_command(build: str | None = None) -> str:
    """A command that installs the pinned torch, FBGEMM (by default this build) and TorchRec."""
    if build is None:
        cpu_only = platform.machine() == "aarch64" or [*fbgemm.builds()] == [fbgemm.CPU_BUILD]
        build = fbgemm.CPU_BUILD if cpu_only else fbgemm.CUDA_BUILD
    pins = _pins()
    packages = f"torch=={pins['torch']}", f"{build}=={pins[fbgemm.CUDA_BUILD]}"
    command = fbgemm.reinstall_command(*packages)
    # TorchRec goes without its dependencies, which would bring the CUDA build back.
    return f"{command} && {fbgemm.pip('install')} --no-deps torchrec=={pins['torchrec']}"


def _pinned_packages() -> Iterator[Diagnosis]:
    pins, builds = _pins(), fbgemm.builds()
    for name in ("torch", "torchrec", *(builds or [fbgemm.CUDA_BUILD])):
        version = _version(name)
        pin = pins[fbgemm.CUDA_BUILD if name in builds else name]
        problem = None
        if version is None or version.partition("+")[0] != pin:
            problem = f"torch, TorchRec and FBGEMM only work as a set, which has {name} {pin}."
        elif name == fbgemm.CPU_BUILD and len(builds) > 1:
            problem = "Both builds of FBGEMM are installed, and they overwrite each other."
        fix = problem and f"{problem} Run:\n  {_repair_command()}"
        yield Diagnosis(name, version or "not installed", fix)


def _torch_without_torchrec() -> Iterator[Diagnosis]:
    version, problem = _version("torch"), None
    if version is None or tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        oldest = "{}.{}".format(*_OLDEST_TORCH)
        command = f"{fbgemm.pip('install')} 'torch>={oldest}'"
        problem = f"clickmill needs torch {oldest} or later. Run:\n  {command}"
    yield Diagnosis("torch", version or "not installed", problem)
    yield Diagnosis("torchrec", "not installed, so training has one rank")


def _package(name: str) -> Diagnosis:
    if version := _version(name):
        return Diagnosis(name, version)
    wanted = f"{name}=={pin}" if (pin := _pins().get(name)) else name
    fix = f"clickmill needs {name}. Run:\n  {fbgemm.pip('install')} {wanted}"
    return Diagnosis(name, "not installed", fix)


def _import_check(probe: _Probe) -> Diagnosis:
    if not _has_torchrec():
        fix = f"\nInstall it again:\n  {fbgemm.pip('install')} --force-reinstall torch"
        problem = probe.error and probe.error + fix
        return Diagnosis("torch import", "fails" if problem else "works", problem)
    if probe.error is None:
        how = ", with a stand-in for the NVIDIA driver" if probe.stand_in else ""
        return Diagnosis("TorchRec import", f"works{how}")
    fix = "" if probe.advised else f"\nReinstall the pinned set:\n  {_repair_command()}"
    return Diagnosis("TorchRec import", "fails", probe.error + fix)


def _devices(probe: _Probe) -> Iterator[Diagnosis]:
    driver = _driver()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    oldest = _OLDEST_DRIVER.get((probe.cuda or "").partition(".")[0], 0)
    problem = None
    if not hidden and not probe.gpus:
        if driver is None and _has_nvidia_card():
            problem = (
                "There is an NVIDIA GPU, but no driver answers. Start a container with --gpus all; "
                f"on a host install the driver, {_INSTALL_DRIVER}"
            )
        elif driver is not None and int(driver.partition(".")[0]) < oldest:
            problem = (
                f"torch is built for CUDA {probe.cuda}, which needs driver {oldest} or later. "
                f"Upgrade the driver, {_INSTALL_DRIVER}"
            )
    yield Diagnosis("NVIDIA driver", driver or "none", problem)

    # A bad driver or a failed import explains an unusable GPU, and is reported already.
    explained = problem is not None or probe.error is not None
    unusable = None if explained else _unusable_gpu(probe, driver, hidden)
    yield Diagnosis("devices", ", ".join(["CPU", *probe.gpus]), unusable)
    if probe.gpus and _has_torchrec():
        yield _gpu_tables(probe)


def _gpu_tables(probe: _Probe) -> Diagnosis:
    """The back end for tables on these GPUs: plain torch can use one, TorchRec several."""
    if probe.unsupported:
        return Diagnosis("GPU tables", f"plain torch, on one GPU. {probe.unsupported}")
    if fbgemm.CUDA_BUILD in fbgemm.builds():
        return Diagnosis("GPU tables", "TorchRec")
    problem = None
    if len(probe.gpus) > 1 and platform.machine() != "aarch64":
        command = _repair_command(fbgemm.CUDA_BUILD)
        problem = f"There are several GPUs, but this FBGEMM is a CPU build. Run:\n  {command}"
    return Diagnosis("GPU tables", "plain torch, on one GPU. FBGEMM is a CPU build.", problem)


def _unusable_gpu(probe: _Probe, driver: str | None, hidden: bool) -> str | None:
    if driver is None and not probe.gpus:
        return None
    if hidden:
        return "There is a GPU, but this shell hides it. Run:\n  unset CUDA_VISIBLE_DEVICES"
    if probe.cuda is None:
        pinned = _has_torchrec() and platform.machine() != "aarch64"
        again = _repair_command(fbgemm.CUDA_BUILD) if pinned else f"{fbgemm.pip('install')} torch"
        command = f"{fbgemm.pip('uninstall')} torch && {again}"
        return f"There is a GPU, but this torch is a CPU build. Run:\n  {command}"
    if not probe.gpus:
        return f"There is a GPU, but torch cannot use it: {probe.gpu_error}\n{_USE_CPU}"
    return None


def _driver() -> str | None:
    """The NVIDIA driver's version, or None if there is no driver or no GPU."""
    if program := shutil.which("nvidia-smi"):
        query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError):
            answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
            return next((word for word in answer.stdout.split() if word[0].isdigit()), None)
    return None


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI.glob("*/vendor")
    )


def _probe_in_child() -> _Probe:
    # Mismatched libraries can crash the process that loads them.
    command = [sys.executable, "-P", "-m", __name__]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if child.returncode == 0:
        return _Probe(**json.loads(child.stdout.splitlines()[-1]))
    reason = child.stderr.strip().rpartition("\n")[2]
    return _Probe(error=f"Importing it crashed Python, with status {child.returncode}. {reason}")


def _probe() -> _Probe:
    probe = _Probe()
    try:
        import torch

        probe.cuda = torch.version.cuda
        try:
            # A GPU that this build has no kernels for looks available until one is launched.
            torch.ones(1, device="cuda").sum().item()
            for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
                probe.gpus.append(f"{gpu.name} ({resources.describe_bytes(gpu.total_memory)})")
                unsupported = fbgemm.unsupported_gpu(gpu.name, gpu.major, gpu.minor)
                probe.unsupported = probe.unsupported or unsupported
        except Exception as error:
            probe.gpu_error = str(error).strip().partition("\n")[0]
        if _has_torchrec():
            probe.stand_in = fbgemm.prepare()
            import torchrec  # noqa: F401
    except ClickmillError as error:
        probe.error, probe.advised = str(error), True
    except Exception as error:
        probe.error = f"{type(error).__name__}: {error}"
    return probe


if __name__ == "__main__":
    print(json.dumps(asdict(_probe())))
