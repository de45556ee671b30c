"""Recording a function's work on a GPU once, as a CUDA graph, and replaying it."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from clickmill.modeling.training.batches import Batch

T = TypeVar("T")
#: Calls that run as usual first. They compile, tune and allocate, which a recording may not.
WARM_UP_CALLS = 3


class Replay(Generic[T]):
    """Calls ``work``, which must queue the same operations each time, and never wait for them.

    Each call overwrites the tensors that the last one returned.
    """

    def __init__(self, work: Callable[[Sequence[Batch]], T], stream: torch.cuda.Stream) -> None:
        self._work, self._stream, self._calls = work, stream, 0
        self._inputs: list[Batch] = []
        self._recorded: tuple[torch.cuda.CUDAGraph, T] | None = None

    def __call__(self, batches: Sequence[Batch]) -> T:
        # A graph reads the addresses that it was recorded with.
        self._inputs = self._inputs or [batch.map(_like) for batch in batches]
        for held, batch in zip(self._inputs, batches, strict=True):
            for target, source in zip(held.tensors, batch.tensors, strict=True):
                target.copy_(source)
        self._calls += 1
        if self._calls <= WARM_UP_CALLS:
            return self._warm_up()
        graph, result = self._recorded = self._recorded or self._record()
        graph.replay()
        return result

    def _warm_up(self) -> T:
        """Run the work as usual, but on the recording's stream, for which cuBLAS must allocate."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            result = self._work(self._inputs)
        current.wait_stream(self._stream)
        return result

    def _record(self) -> tuple[torch.cuda.CUDAGraph, T]:
        """Record the work without running it. Other threads may use the GPU meanwhile."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            return graph, self._work(self._inputs)


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)
