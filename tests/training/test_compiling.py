from types import SimpleNamespace

import pytest

from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.training.plan import choose_compile


def choose(setting, steps, ranks=1, heard=None):
    world = SimpleNamespace(cuda=False, size=ranks, any=lambda *flags: flags)
    events = Events(listener=([] if heard is None else heard).append)
    return choose_compile(TrainConfig(compile=setting), steps, 2048, world, events)


def test_only_a_long_run_compiles_by_itself():
    assert [choose("auto", steps) for steps in (600, 625)] == [False, True]
    assert not choose("auto", 1000, ranks=2)
    assert not choose("never", 10**6)
    assert choose("always", 1)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    heard = []
    assert not choose("auto", 10**6, heard=heard)
    assert "needs no-such-compiler" in heard[0]["message"]
    with pytest.raises(UserError, match=r"train\.compile=never"):
        choose("always", 1)
