"""Capturing a function's GPU work once as a CUDA graph, and replaying it."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from clickmill.modeling.training.batches import Batch

T = TypeVar("T")
#: Eager calls before the capture. They compile, tune and allocate, which a capture must not do.
WARM_UP_CALLS = 3


class Replay(Generic[T]):
    """Runs ``work`` as a CUDA graph. Each call overwrites the tensors that the last returned.

    ``work`` must queue the same operations each time, and never wait for the device.
    """

    def __init__(self, work: Callable[[Sequence[Batch]], T], stream: torch.cuda.Stream) -> None:
        self._work, self._stream, self._calls = work, stream, 0
        self._inputs: list[Batch] = []
        self._recorded: tuple[torch.cuda.CUDAGraph, T] | None = None

    def __call__(self, batches: Sequence[Batch]) -> T:
        # A graph reads the addresses that it was captured with, so copy the batches there.
        self._inputs = self._inputs or [batch.map(_empty_like) for batch in batches]
        for static, batch in zip(self._inputs, batches, strict=True):
            for target, source in zip(static.tensors, batch.tensors, strict=True):
                target.copy_(source)
        self._calls += 1
        if self._calls <= WARM_UP_CALLS:
            return self._warm_up()
        graph, result = self._recorded = self._recorded or self._record()
        graph.replay()
        return result

    def _warm_up(self) -> T:
        """Run the work eagerly on the capture's stream, so that cuBLAS allocates for it."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            result = self._work(self._inputs)
        current.wait_stream(self._stream)
        return result

    def _record(self) -> tuple[torch.cuda.CUDAGraph, T]:
        """Capture the work without running it. Other threads may use the GPU meanwhile."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            return graph, self._work(self._inputs)


def _empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)
