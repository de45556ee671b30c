"""What a rank does before it touches a GPU, which needs none to test."""

import os
from types import SimpleNamespace

import pytest
import torch

from clickmill import fbgemm
from clickmill.config.launch import LaunchConfig
from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.training import world
from clickmill.training.stage import set_cuda_arithmetic


def test_a_job_refuses_a_gpu_that_fbgemm_has_no_code_for(monkeypatch):
    known = {(7, 5): False, (8, 0): True, (8, 9): True, (9, 0): True, (10, 0): True, (12, 0): False}
    assert {gpu: fbgemm.unsupported_gpu("GPU", *gpu) is None for gpu in known} == known
    place = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    monkeypatch.setattr(os, "environ", os.environ | place)
    monkeypatch.setattr(world, "choose_device", lambda launch, ranks: "cuda")
    gpu = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    with pytest.raises(UserError, match=r"no code for the Tesla T4.*launch\.device=cpu"):
        world.join(LaunchConfig())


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
