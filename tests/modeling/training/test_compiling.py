from types import SimpleNamespace

import pytest
import torch

from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.modeling.training.plan import choose_compile


def choose(setting, steps, ranks=1, heard=None, tables="local", cuda=False, batch_size=2048):
    world = SimpleNamespace(cuda=cuda, size=ranks, any=lambda *flags: flags)
    events = Events(listener=([] if heard is None else heard).append)
    config = TrainConfig(compile=setting)
    return choose_compile(config, steps, steps * batch_size, tables, world, events)


def test_only_a_long_run_compiles_by_itself(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    assert [choose("auto", steps) for steps in (1950, 1960)] == [False, True]
    assert [choose("auto", steps, tables="torchrec") for steps in (600, 625)] == [False, True]
    assert not choose("auto", 1000, ranks=2, tables="torchrec")
    on_gpu = [(19_000, 2048), (20_000, 2048), (1500, 65_536), (1600, 65_536)]
    assert [choose("auto", n, cuda=True, batch_size=size) for n, size in on_gpu] == [
        False,
        True,
    ] * 2
    assert not choose("never", 10**6)
    assert choose("always", 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (6, 0))
    assert not choose("auto", 10**6, cuda=True)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    heard = []
    assert not choose("auto", 10**6, heard=heard)
    assert "needs no-such-compiler" in heard[0]["message"]
    with pytest.raises(UserError, match=r"train\.compile=never"):
        choose("always", 1)
