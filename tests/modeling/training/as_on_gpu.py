"""The GPU's local step on CPU tensors, with a stand-in for CUDA graphs that is as strict.

Like a real graph, the stand-in runs nothing while it records, refuses to read a value back, and
then repeats the same operations with the same Python numbers on the same memory.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from clickmill.modeling.training.local.gpu import GpuBackend
from clickmill.modeling.training.loop import Losses
from clickmill.modeling.training.ranks.world import Streams
from tests.modeling.training.host_work import HostWork


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self._calls, self._overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        named = dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | kwargs
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self._overwritten.append((named[argument.name].data, named[argument.name].clone()))
        result = operator(*args, **kwargs)
        self._calls.append((operator, args, kwargs, result))
        return result

    def undo(self):
        for tensor, earlier in reversed(self._overwritten):
            tensor.copy_(earlier)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operator, args, kwargs, recorded in self._calls:
            if not operator.is_view:
                pairs = zip(*map(tree_leaves, (recorded, operator(*args, **kwargs))), strict=True)
                for old, new in pairs:
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


@contextmanager
def _recording(graph, **options):
    random = torch.get_rng_state()
    with HostWork() as work, graph:
        yield
    assert not work.calls, work.calls
    graph.undo()
    torch.set_rng_state(random)


@contextmanager
def as_on_gpu(graphs=True):
    """Within this, one CPU rank takes the GPU's step, and reads its losses as late."""

    def backend(*arguments):
        *others, world = arguments
        streams = Streams(*[mock.Mock()] * 3) if graphs else None
        return GpuBackend(*others, replace(world, streams=streams))

    late = Losses(SimpleNamespace(size=1, cuda=True))
    with ExitStack() as patches:
        for name, stand_in in {
            "clickmill.modeling.training.learner.CpuBackend": backend,
            "clickmill.modeling.training.stage.Losses": lambda world: late,
            "torch.cuda.CUDAGraph": Graph,
            "torch.cuda.graph": _recording,
            "torch.cuda.stream": nullcontext,
            "torch.cuda.current_stream": mock.Mock,
            "torch.cuda.Event": mock.Mock,
        }.items():
            patches.enter_context(mock.patch(name, stand_in))
        yield
