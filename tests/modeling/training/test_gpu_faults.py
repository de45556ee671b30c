"""A GPU job's error names its real cause. The messages follow torch's and NCCL's format strings."""

import resource
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import DistBackendError

from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError, Exhausted
from clickmill.modeling.training.ranks import gpu_faults
from clickmill.operations.job.worker import read_failures, record_exception
from components.jobs import _explain

START = "NCCL error in: ProcessGroupNCCL.cpp:3690, unhandled system error, NCCL version 2.28.9\n"
START += "ncclSystemError: System call (e.g. socket, malloc) or external library call failed. \n"
LOCKING = "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
SEGMENT = "Error while creating shared memory segment /dev/shm/nccl-Ab12Cd (size 9637888)"


def explain(folder, error, warning="", log_folder=None):
    """What the launcher makes of a rank's exception, and where the job keeps NCCL's log."""
    log = (log_folder or folder) / "nccl" / "rank-1.log"
    log.parent.mkdir()
    log.write_text("node:7:7 [1] NCCL INFO Init\n" + warning)
    record_exception(str(folder), "rank 1", error, log)
    job = SimpleNamespace(folder=str(folder), launch=LaunchConfig(nodes=2))
    return _explain(read_failures(str(folder)), job, "Training")


@pytest.mark.parametrize(
    ("last_error", "remedy"),
    [
        (LOCKING, "memlock limit.*LimitMEMLOCK"),
        (f"{SEGMENT}, error: No space left on device (28)", "/dev/shm.*launch.shared_memory_gb"),
        (SEGMENT, "/dev/shm.*launch.shared_memory_gb"),
        ("Cuda failure 2 'out of memory'", "GPU is out of memory.*train.batch_size"),
        ("Failed to CUDA calloc async 608 bytes", "GPU is out of memory.*train.batch_size"),
    ],
)
def test_what_has_run_out_is_named_and_not_retried(tmp_path, last_error, remedy):
    with pytest.raises(ClickmillError, match=remedy) as raised:
        explain(tmp_path, DistBackendError(f"{START}Last error:\n{last_error}"))
    assert last_error in str(raised.value)
    assert f"{tmp_path}/nccl/rank-1.log" in str(raised.value)


def test_the_log_gives_a_cause_that_the_error_lacks_and_is_kept_with_the_job(tmp_path):
    (job := tmp_path / "job").mkdir()
    warning = f"node:7:9 [1] misc/ibvwrap.cc:252 NCCL WARN {LOCKING}\n"
    with pytest.raises(ClickmillError, match="memlock limit"):
        explain(job, DistBackendError(f"{START}Last error:\n"), warning, log_folder=tmp_path)
    assert warning in (job / "nccl" / "rank-1.log").read_text()


def test_a_lost_connection_is_retried_with_nccls_words(tmp_path):
    lost = "socketProgress: Connection closed by remote peer node-2<41234>"
    cause = explain(tmp_path, DistBackendError(f"{START}Last error:\n{lost}"))
    assert cause.startswith(f"rank 1 lost its connection to the others (NCCL says: {lost}; ")


def test_torchs_own_lack_of_gpu_memory_gets_the_remedy(tmp_path):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")
    with pytest.raises(ClickmillError, match=r"allocate 2.00 GiB\). Lower train.batch_size"):
        explain(tmp_path, error)


@pytest.mark.parametrize(
    ("limit", "rdma", "disabled", "capabilities", "refused"),
    [
        (2**23, True, "0", "0", True),
        (2**23, False, "0", "0", False),
        (2**23, True, "1", "0", False),
        (2**23, True, "0", "4000", False),
        (2**34, True, "0", "0", False),
        (resource.RLIM_INFINITY, True, "0", "0", False),
    ],
)
def test_a_memlock_limit_too_low_for_rdma_is_refused(
    tmp_path, monkeypatch, limit, rdma, disabled, capabilities, refused
):
    (tmp_path / "status").write_text(f"CapPrm:\tffff\nCapEff:\t{capabilities}\n")
    (tmp_path / ("uverbs0" if rdma else "other")).touch()
    limits = [(2**16, limit)]
    monkeypatch.setattr(gpu_faults, "_STATUS", tmp_path / "status")
    monkeypatch.setattr(gpu_faults, "_RDMA_DEVICES", f"{tmp_path}/uverbs*")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda kind, both: limits.append(both))
    monkeypatch.setenv("NCCL_IB_DISABLE", disabled)
    if refused:
        with pytest.raises(Exhausted, match=r"ulimit -l\) is 8.4 MB.*LimitMEMLOCK"):
            gpu_faults.check_locked_memory()
    else:
        gpu_faults.check_locked_memory()
    assert limits[-1][0] == (limit if rdma and disabled == "0" else 2**16)
