"""The doctor, on this machine and on made-up ones."""

import platform
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from clickmill import fbgemm
from clickmill.core import resources
from clickmill_cli import doctor

PINS = doctor._pins()
GPU = "H100 (85.0 GB)"


@dataclass
class Machine:
    folder: Path
    versions: dict
    probe: doctor._Probe = field(default_factory=lambda: doctor._Probe(cuda="13.0"))

    def plug_in_gpu(self, driver):
        (self.folder / "card").mkdir()
        (self.folder / "card" / "vendor").write_text("0x10de\n")
        (self.folder / "card" / "class").write_text("0x030200\n")
        answer = f"echo {driver}" if driver else "echo cannot reach the driver; exit 9"
        (self.folder / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
        (self.folder / "nvidia-smi").chmod(0o755)

    def use_cpu_build(self):
        self.versions[fbgemm.CPU_BUILD] = self.versions.pop(fbgemm.CUDA_BUILD)

    def builds(self):
        return {name: version for name, version in self.versions.items() if "fbgemm" in name}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A healthy x86 machine without a GPU or a compiler."""
    versions = {name: PINS[name] for name in ("torch", "torchrec", fbgemm.CUDA_BUILD)}
    machine = Machine(tmp_path, versions | dict.fromkeys(doctor._OTHER_PACKAGES, "1.0"))
    monkeypatch.setattr(doctor, "_version", machine.versions.get)
    monkeypatch.setattr(doctor, "_probe_in_child", lambda: machine.probe)
    monkeypatch.setattr(doctor, "_PCI", tmp_path)
    monkeypatch.setattr(fbgemm, "builds", machine.builds)
    monkeypatch.setattr(fbgemm, "pip", lambda verb: f"pip {verb}")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return machine


def values():
    return {finding.name: finding.value for finding in doctor.diagnose()}


def problems():
    return {finding.name: finding.problem for finding in doctor.diagnose() if finding.problem}


def command(problem):
    return problem.splitlines()[-1].strip()


def repair(remove, build):
    return (
        f"pip uninstall {remove} && "
        f"pip install torch=={PINS['torch']} {build}=={PINS['fbgemm-gpu']} && "
        f"pip install --no-deps torchrec=={PINS['torchrec']}"
    )


def test_this_installation_is_healthy_even_beside_a_users_torch_py(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('the wrong torch')")
    monkeypatch.chdir(tmp_path)
    findings = {finding.name: finding for finding in doctor.diagnose()}
    assert [finding for finding in findings.values() if finding.problem] == []
    assert findings["TorchRec import"].value.startswith("works")
    assert findings["torchrec"].value == PINS["torchrec"]
    assert {"Python", "prefect", "mlflow-skinny", "devices", "cores", "memory"} < findings.keys()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("raise OSError('undefined symbol: _ZN3c10')", "OSError: undefined symbol: _ZN3c10"),
        ("import os; os.kill(os.getpid(), 9)", "crashed Python, with status -9"),
    ],
)
def test_a_broken_library_is_reported_and_does_not_crash_the_doctor(
    tmp_path, monkeypatch, code, expected
):
    (tmp_path / "torch.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    problem = problems()["TorchRec import"]
    assert expected in problem
    assert f"torch=={PINS['torch']}" in command(problem)


def test_no_gpu_no_compiler_and_a_local_version_are_no_problem(machine):
    machine.versions["torch"] += "+cpu"
    assert problems() == {}
    assert (values()["devices"], values()["C compiler"]) == ("CPU", "none")


@pytest.mark.parametrize("name", ["torch", "torchrec", "fbgemm-gpu"])
def test_a_mismatch_in_the_trio(machine, name):
    machine.versions[name] = "0.1.0"
    assert problems().keys() == {name}
    assert command(problems()[name]) == repair("fbgemm-gpu", "fbgemm-gpu")


def test_a_repair_keeps_the_cpu_build(machine):
    machine.use_cpu_build()
    del machine.versions["torch"]
    assert command(problems()["torch"]) == repair("fbgemm-gpu-cpu", "fbgemm-gpu-cpu")


def test_both_builds_of_fbgemm(machine):
    machine.versions[fbgemm.CPU_BUILD] = machine.versions[fbgemm.CUDA_BUILD]
    (problem,) = problems().values()
    assert command(problem) == repair("fbgemm-gpu fbgemm-gpu-cpu", "fbgemm-gpu")


def test_arm_is_given_the_cpu_build(machine, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    del machine.versions[fbgemm.CUDA_BUILD]
    (problem,) = problems().values()
    assert command(problem).startswith(f"pip install torch=={PINS['torch']} fbgemm-gpu-cpu==")


def test_a_missing_package(machine):
    del machine.versions["torchx"]
    assert command(problems()["torchx"]) == f"pip install torchx=={PINS['torchx']}"


def test_an_error_with_its_own_advice_gets_no_other(machine):
    machine.probe = doctor._Probe(error="No compiler. Run:\n  this", advised=True)
    assert problems() == {"TorchRec import": "No compiler. Run:\n  this"}


def test_a_gpu_that_fbgemm_has_no_code_for(machine):
    machine.plug_in_gpu("580.65.06")
    machine.probe.gpus, machine.probe.unsupported = [GPU], fbgemm.unsupported_gpu("T4", 7, 5)
    assert problems() == {}
    assert values()["GPU tables"].startswith(
        "plain torch, on one GPU. FBGEMM has no code for the T4"
    )


def test_a_machine_with_its_own_torch_and_no_torchrec(machine):
    machine.plug_in_gpu("580.65.06")
    machine.probe.gpus, machine.versions["torch"] = [GPU], "2.11.0+cu130"
    del machine.versions["torchrec"], machine.versions[fbgemm.CUDA_BUILD]
    assert problems() == {}
    machine.versions["torch"] = "2.9.1"
    assert command(problems()["torch"]) == "pip install 'torch>=2.11'"


def test_a_working_gpu(machine):
    machine.plug_in_gpu("580.65.06")
    machine.probe.gpus = [GPU]
    assert problems() == {}
    assert (values()["NVIDIA driver"], values()["devices"]) == ("580.65.06", f"CPU, {GPU}")


@pytest.mark.parametrize(
    ("driver", "cuda", "name", "cause"),
    [
        (None, "13.0", "NVIDIA driver", "no driver answers"),
        ("535.104.05", "13.0", "NVIDIA driver", "needs driver 580"),
        ("580.65.06", None, "devices", "torch is a CPU build"),
        ("580.65.06", "13.0", "devices", "no kernel image"),
    ],
)
def test_a_gpu_that_torch_cannot_use(machine, driver, cuda, name, cause):
    machine.plug_in_gpu(driver)
    machine.probe = doctor._Probe(cuda=cuda, gpu_error="no kernel image is available")
    assert problems().keys() == {name}
    assert cause in problems()[name]


def test_a_hidden_gpu(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert problems() == {}
    machine.plug_in_gpu("580.65.06")
    assert command(problems()["devices"]) == "unset CUDA_VISIBLE_DEVICES"


def test_a_gpu_that_fbgemm_cannot_use(machine, monkeypatch):
    machine.plug_in_gpu("580.65.06")
    machine.probe.gpus = [GPU]
    machine.use_cpu_build()
    assert problems() == {}
    machine.probe.gpus = [GPU, GPU]
    assert command(problems()["GPU tables"]) == repair("fbgemm-gpu-cpu", "fbgemm-gpu")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert problems() == {}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("flags : avx2 f16c", []),
        ("flags : avx512_bf16 amx_bf16 amx_tile", ["avx512_bf16", "amx_bf16"]),
        ("Features : asimd svebf16 bf16", ["bf16"]),
    ],
)
def test_bf16_instructions(tmp_path, monkeypatch, line, expected):
    (tmp_path / "cpuinfo").write_text(line)
    monkeypatch.setattr(resources, "_CPUINFO", tmp_path / "cpuinfo")
    assert resources.bf16_instructions() == expected
