"""The encoder runs ahead of the input exchange, and that renames nothing (torchrec#2503)."""

import torch

from clickmill.core.events import Events
from tests.modeling.training.ranks import learner_of


def names(model):
    return {
        "modules": [name for name, _ in model.named_modules()],
        "parameters": [name for name, _ in model.named_parameters()],
        "buffers": [name for name, _ in model.named_buffers()],
        "state": [*model.state_dict()],
    }


def observe(world, spec, load=True):
    from clickmill.modeling.training.batches import training_batches

    piped, plain = (learner_of(world, spec) for _ in range(2))
    piped.initialise_tables(Events())
    calls = []
    piped.backend.model.module.inputs.encoder.register_forward_hook(
        lambda *_: calls.append("encoder")
    )
    piped.network.register_forward_hook(lambda *_: calls.append("network"))
    sampler = piped.plan.sampler
    with torch.no_grad():  # TorchRec adds a buffer in the first forward, pipelined or not.
        plain.backend.model(next(training_batches(sampler, 0, 1, world)))
    before, batches = names(plain.backend.model), training_batches(sampler, 0, 3, world)
    for step in range(3):
        piped.step(batches, step)
    if not load:
        return before, names(piped.backend.model)

    def same():
        pairs = zip(piped.table_parts(), plain.table_parts(), strict=True)
        dense = zip(piped.network.parameters(), plain.network.parameters(), strict=True)
        vocabularies = (
            each.backend.model.state_dict()["inputs.encoder.ids.slot_ids"]
            for each in (piped, plain)
        )
        return (
            all(torch.equal(a.weight, b.weight) for a, b in pairs)
            and all(torch.equal(a, b) for a, b in dense)
            and torch.equal(*vocabularies)
        )

    equal = [same()]
    plain.backend.model.load_state_dict(piped.backend.model.state_dict())
    equal.append(same())
    with torch.no_grad():
        for tensor in (*plain.network.parameters(), *(part.weight for part in plain.table_parts())):
            tensor += 1
    equal.append(same())
    piped.backend.model.load_state_dict(plain.backend.model.state_dict())
    equal.append(same())
    return before, names(piped.backend.model), calls, equal


def test_pipelining_runs_ahead_renames_nothing_and_loads_both_ways(train):
    before, after, calls, equal = train.ranks("1x2").call(observe, train.spec("1x2"))
    assert calls == ["encoder", "encoder", "network", "encoder", "network", "network"]
    assert "inputs.encoder.ids.slot_ids" in before["state"]
    assert after == before
    assert equal == [False, True, False, True]


def observe_unguarded(world, spec):
    from unittest import mock

    from torch import nn

    from clickmill.modeling.training.sharded.sharded_model import ShardedModel

    with mock.patch.object(ShardedModel, "__setattr__", nn.Module.__setattr__):
        return observe(world, spec, load=False)


def test_torchrec_still_renames_buffers_by_itself(train):
    """When this fails, ``ShardedModel.__setattr__`` can go."""
    before, after = train.ranks("1x1").call(
        observe_unguarded, train.spec("1x1", "train.tables=torchrec")
    )
    assert after != before
