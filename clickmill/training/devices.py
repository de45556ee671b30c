"""Choosing the device and the arithmetic."""

import glob

import torch

from clickmill.doctor import bf16_instructions
from clickmill.errors import UserError
from clickmill.training.launch import LaunchConfig


def choose_device(launch: LaunchConfig, ranks_here: int) -> str:
    """``"cuda"`` or ``"cpu"``. GPUs that cannot be used are an error, never a quiet fallback."""
    if launch.device == "cpu":
        return "cpu"
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus >= ranks_here:
        return "cuda"
    on_cpu = "or set launch.device=cpu to train without them"
    if gpus:
        raise UserError(
            f"{ranks_here} ranks are to run on this machine, which has {gpus} GPU(s). "
            f"Lower launch.procs_per_node or launch.nodes, {on_cpu}."
        )
    if launch.device == "cuda" or glob.glob("/dev/nvidia[0-9]*"):
        raise UserError(
            f"Training is meant to use GPUs here, but torch finds none that it can use. Run "
            f"`clickmill doctor` and check CUDA_VISIBLE_DEVICES, {on_cpu}."
        )
    return "cpu"


def has_bf16(device: str) -> bool:
    """Whether the hardware computes in bf16. Emulating it is slower than fp32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(bf16_instructions())
