"""This rank's device and process group, and the work that all ranks do together."""

import glob
import os
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from clickmill.config.launch import LaunchConfig
from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.resources import bf16_instructions
from clickmill.modeling.training.ranks.gpu_faults import check_locked_memory, keep_nccl_log

T = TypeVar("T")
#: Even one core keeps a few files in flight. Each thread may hold a chunk in memory.
_MIN_THREADS, _MAX_THREADS = 3, 16
_REPORT_SECONDS = 1


def choose_device(launch: LaunchConfig, ranks_here: int) -> str:
    """Choose ``"cuda"`` or ``"cpu"``. Unusable GPUs are an error, never a silent fallback."""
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


def set_cuda_arithmetic(config: TrainConfig) -> None:
    """Set TF32 and determinism for this process. Call this before its first matrix product."""
    # After the newer ``fp32_precision``, Inductor's ``get_float32_matmul_precision`` raises.
    torch.backends.cuda.matmul.allow_tf32 = config.tf32
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # FBGEMM reads this too. Otherwise it adds a frequent index's gradients in any order.
        torch.use_deterministic_algorithms(True)


class Streams(NamedTuple):
    """A GPU's side streams, created once and before NCCL creates its own.

    Torch hands out pooled streams round-robin, so a stream created later might be NCCL's.
    """

    #: For copying batches to the GPU.
    upload: torch.cuda.Stream
    #: For copying tables to and from checkpoints.
    chunks: torch.cuda.Stream
    #: For capturing the step as a CUDA graph.
    graph: torch.cuda.Stream


@dataclass(frozen=True)
class World:
    """A rank's view of the distributed job. Every rank must make the same collective calls."""

    rank: int
    size: int
    ranks_per_node: int
    #: Differs from ``ranks_per_node`` when the local scheduler puts several nodes on one machine.
    ranks_per_machine: int
    device: torch.device
    #: The number of CPU cores that this rank may use.
    cores: int = 1
    streams: Streams | None = None
    nccl_log: Path | None = None

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def backend(self) -> str:
        return "nccl" if self.cuda else "gloo"

    def select_device(self) -> None:
        """Select this rank's GPU. Each thread that uses CUDA must call this, or it gets GPU 0."""
        if self.cuda:
            torch.cuda.set_device(self.device)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is set on any rank."""
        return [count > 0 for count in self.sum(*flags)]

    def sum(self, *counts: int) -> list[int]:
        """Each count's sum over the ranks. A single rank does not wait for its device."""
        if self.size == 1:
            return [*counts]
        totals = torch.tensor(counts, dtype=torch.int64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """All-gather a picklable value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.any(False)


def ranks_per_machine(launch: LaunchConfig) -> int:
    """How many ranks share a machine. The local scheduler puts all nodes on one."""
    return launch.world_size if launch.scheduler == "local" else launch.procs_per_node


def join(launch: LaunchConfig, nccl_log: Path | None = None) -> World:
    """Join the process group that torchrun's variables describe. A single rank has none."""
    rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    size, local_size = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    on_gpu = choose_device(launch, local_size) == "cuda"
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    on_machine = max(ranks_per_machine(launch), local_size)
    streams, log = None, None
    if on_gpu:
        torch.cuda.set_device(device)
        streams = Streams(*(torch.cuda.Stream() for _ in Streams._fields))
    if on_gpu and size > 1:
        if size > on_machine:
            check_locked_memory()
        log = nccl_log and keep_nccl_log(nccl_log)
    world = World(rank, size, local_size, on_machine, device, torch.get_num_threads(), streams, log)
    if size > 1:
        timeout = timedelta(seconds=launch.timeout_seconds)
        dist.init_process_group(world.backend, rank=rank, world_size=size, timeout=timeout)
    return world


class ChunkTasks(Generic[T]):
    """Runs this rank's work on chunks in threads. Every rank must create one, and wait for it."""

    def __init__(self, world: World, calls: Iterable[Callable[[], T]]) -> None:
        self._world = world
        if world.cuda:
            torch.cuda.synchronize(world.device)
        threads = min(max(world.cores, _MIN_THREADS), _MAX_THREADS)
        pool = futures.ThreadPoolExecutor(threads)
        self._futures = [pool.submit(self._call, call) for call in calls]
        pool.shutdown(wait=False)

    @property
    def done(self) -> bool:
        """Whether this rank's calls have finished. The last to start are checked first."""
        return all(future.done() for future in reversed(self._futures))

    def wait(self, label: str, events: Events) -> list[T]:
        """Wait until every rank has finished, and return this rank's results in order.

        The ranks synchronise every second, so none times out on a slower one. Progress is reported
        only when it advances, so the launcher still detects stuck work as a hang.
        """
        waiting, reported = set(self._futures), 0
        while True:
            ended, waiting = futures.wait(waiting, _REPORT_SECONDS, futures.FIRST_EXCEPTION)
            if error := next(filter(None, (future.exception() for future in ended)), None):
                for future in waiting:
                    future.cancel()
                raise error
            left, total = self._world.sum(len(waiting), len(self._futures))
            if total - left > reported and (left or reported):
                events.progress(label, reported := total - left, total, "chunks")
            if not left:
                return [future.result() for future in self._futures]

    def _call(self, call: Callable[[], T]) -> T:
        if not (streams := self._world.streams):
            return call()
        self._world.select_device()
        # On the default stream, each copy would wait for one step and delay the next.
        with torch.cuda.stream(streams.chunks):
            result = call()
        streams.chunks.synchronize()
        return result
