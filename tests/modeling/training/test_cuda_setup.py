"""What a rank does before it touches a GPU, which needs none to test."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from clickmill.config.launch import LaunchConfig
from clickmill.config.train import TrainConfig
from clickmill.core.events import Events
from clickmill.modeling.training.ranks import world
from clickmill.modeling.training.ranks.gpu_faults import keep_nccl_log, report_transport
from clickmill.modeling.training.ranks.world import (
    ChunkTasks,
    set_cuda_arithmetic,
)


def test_a_rank_makes_its_streams_once_and_before_nccl_does(monkeypatch):
    place = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    monkeypatch.setattr(os, "environ", os.environ | place)
    monkeypatch.setattr(world, "choose_device", lambda launch, ranks: "cuda")
    calls = mock.MagicMock()
    monkeypatch.setattr(torch, "cuda", calls.cuda)
    monkeypatch.setattr(world.dist, "init_process_group", calls.nccl)
    joined = replace(world.join(LaunchConfig()), size=1)
    assert ChunkTasks(joined, [lambda: 1] * 40).wait("", Events()) == [1] * 40
    made = [name for name, _, _ in calls.mock_calls if name in ("cuda.Stream", "nccl")]
    assert made == ["cuda.Stream"] * 3 + ["nccl"]
    assert calls.cuda.stream.call_args == mock.call(joined.streams.chunks)


def test_tf32_stays_readable_for_the_compiler_and_determinism_is_switched_on(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    try:
        set_cuda_arithmetic(TrainConfig(tf32=True))
        assert torch.get_float32_matmul_precision() == "high"
        assert not torch.are_deterministic_algorithms_enabled()
        set_cuda_arithmetic(TrainConfig(deterministic=True))
        assert torch.get_float32_matmul_precision() == "highest"
        assert torch.are_deterministic_algorithms_enabled()
        assert dict(os.environ)["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.use_deterministic_algorithms(False)


def test_nccl_logs_to_our_file_unless_the_user_reads_its_log(monkeypatch, tmp_path):
    log = tmp_path / "nccl" / "rank-0.log"
    for theirs in ({}, {"NCCL_DEBUG": "VERSION"}, {"NCCL_DEBUG": "WARN"}):
        monkeypatch.setattr(os, "environ", theirs)
        assert str(keep_nccl_log(log)) == str(log) == theirs["NCCL_DEBUG_FILE"]
        assert theirs["NCCL_DEBUG"] == "INFO"
    for theirs in ({"NCCL_DEBUG": "info"}, {"NCCL_DEBUG_FILE": "nccl.%h.log"}):
        monkeypatch.setattr(os, "environ", dict(theirs))
        assert keep_nccl_log(log) is None
        assert os.environ == theirs


@pytest.mark.parametrize(
    ("between_nodes", "named", "warns"),
    [
        ("[send] via NET/IB/0/GDRDMA", "InfiniBand or RoCE with GPUDirect", False),
        ("[send] via NET/AWS Libfabric/1(9)/GDRDMA/Shared", "NET/AWS Libfabric with GPU", False),
        ("[receive] via NET/Socket/0", "TCP", True),
        ("via P2P/MNNVL", "NVLink", False),
    ],
)
def test_the_log_names_every_ranks_transport_and_warns_of_tcp(
    tmp_path, between_nodes, named, warns
):
    """The lines follow the format strings in NCCL's library."""
    start = "node:71:71 [0] NCCL INFO"
    log, heard, theirs = tmp_path / "log", [], []
    log.write_text(f"{start} Channel 00/0 : 7[7] -> 8[0] {between_nodes}\n")
    report_transport(log, lambda own: theirs.append(own) or theirs, Events())
    log.write_text(
        f"{start} Using network Socket\n{start} Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
    )
    report_transport(log, lambda own: [own, *theirs], Events(listener=heard.append))
    assert named in heard[0]["message"]
    assert "NVLink or PCIe" in heard[0]["message"]
    assert [event["level"] for event in heard] == ["info"] + ["warning"] * warns


def test_an_unknown_transport_is_not_passed_over():
    heard = []
    report_transport(None, lambda own: [own], Events(listener=heard.append))
    assert "transport is not known" in heard[0]["message"]


def test_the_torch_only_gpu_tests_import_without_the_services():
    absent = ["torchrec", "fbgemm_gpu", "torchx", "prefect", "mlflow", "boto3", "dask"]
    code = f"import sys; sys.modules |= dict.fromkeys({absent}); import tests.gpu.test_parts"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True)
