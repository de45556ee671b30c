"""Finding, on a CPU, the calls at which the host would wait for a GPU, and counting operations.

Three kinds are recorded, each under the function that made the call: a ``read`` of a tensor's
values, also to learn a result's shape; an ``upload`` of Python values to a device; and a tensor
made on the ``host``, which could only be used by copying it.
"""

import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}
_FROM_PYTHON = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full, torch.arange, torch.linspace}
_FACTORIES |= {torch.rand, torch.randn, torch.randint, torch.randperm, torch.eye}
_INDEXING = {"index", "index_put", "index_put_"}
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TORCH = Path(torch.__file__).parent


class HostWork(ExitStack):
    """Watches the calling thread, and backward passes that it starts."""

    def __init__(self):
        super().__init__()
        self.calls, self.operations, self.collectives = Counter(), 0, 0

    def __enter__(self):
        self.enter_context(_Functions(self))
        self.enter_context(_Operators(self))
        return self

    def record(self, kind):
        frame = sys._getframe()
        while _is_plumbing(Path(frame.f_code.co_filename)):
            frame = frame.f_back
        self.calls[f"{kind} in {frame.f_code.co_qualname.split('.<locals>')[0]}"] += 1


def _is_plumbing(path):
    return path == Path(__file__) or (_TORCH in path.parents and path.parent != _TORCH / "optim")


class _Functions(TorchFunctionMode):
    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (Tensor.backward, torch.autograd.backward):
            with self:
                return redispatch_function(function, types, args, kwargs)
        # The ranks' own device is a torch.device, so the word means the host.
        to_host = any(isinstance(a, str) and a == "cpu" for a in (*args, *kwargs.values()))
        placed = function is Tensor.new_tensor or (kwargs.get("device") and not to_host)
        downloads = function is Tensor.to and to_host and not kwargs.get("non_blocking")
        if function in _READS or downloads:
            self._work.record("read")
        elif function in _FROM_PYTHON | _FACTORIES and not placed:
            self._work.record("host")
        elif function in _FROM_PYTHON:
            self._work.record("upload")
        return function(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self._work.operations += operator.namespace != "profiler"
        self._work.collectives += operator.namespace == "c10d"
        if operator.overloadpacket.__name__ in _INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = _WAITING.intersection(operator.tags)
        if waits:
            self._work.record("read")
        with torch._C.DisableTorchFunction():
            return operator(*args, **(kwargs or {}))
