"""What a step asks of the host, on two ranks. docs/training.md gives the reason for each wait."""

from collections import Counter
from unittest import mock

import pytest
import torch

from clickmill.core.events import Events
from tests.modeling.training import ranks
from tests.modeling.training.host_work import HostWork
from tests.modeling.training.test_lists import table  # noqa: F401

STEPS = 10
#: FBGEMM keeps its step count, learning rate and widths on the host, where a read does not wait.
ON_THE_HOST = (
    "read in SplitTableBatchedEmbeddingBagsCodegen.forward",
    "read in SplitTableBatchedEmbeddingBagsCodegen._generate_vbe_metadata",
    "read in invoke",
)
#: Once in ten steps, the stop flags go to the device and come back with the losses.
LOOP = {"host in Losses.add": 1, "read in Losses.add": 1}
#: How many indices fall into each rank's rows, or fill a multi-hot list, depends on the data.
EXCHANGE, LISTS = {"read in Exchange.forward": STEPS}, {"read in Inputs.forward": STEPS}
TABLE_WISE = 'train.sharding={"*"="table_wise"}'
MIXED = 'train.sharding={"*"="table_wise", C1="row_wise", C2="row_wise"}'
SHORT = ("train.batch_size=200", "train.max_steps_per_epoch=23", "train.checkpoint_minutes=99")
#: The eight probes of a default run are validations, whose waits have their own test.
SHORT += ("train.validate_every=1000",)


def summary(world, work):
    """The most of any rank."""
    calls, operations, collectives = Counter(), 0, 0
    for theirs in world.gather((work.calls, work.operations, work.collectives)):
        calls |= theirs[0]
        operations, collectives = max(operations, theirs[1]), max(collectives, theirs[2])
    waits = {call: count for call, count in calls.items() if call not in ON_THE_HOST}
    return waits, operations / STEPS, collectives / STEPS


def watch_steps(world, spec, kind="one thread"):
    """Ten steps of the real stage with what lies between them."""
    from clickmill.modeling.training.learner import Learner

    original, work = Learner.step, HostWork()

    def step(self, batches, number):
        if number == STEPS:
            work.__enter__()
        elif number == 2 * STEPS:
            work.close()
        return original(self, batches, number)

    with mock.patch.object(Learner, "step", step):
        try:
            ranks.train(world, spec, step=kind)
        finally:
            work.close()
    return summary(world, work)


@pytest.mark.parametrize(
    ("sharding", "allowed", "most_operations", "most_collectives"),
    [(TABLE_WISE, LOOP, 300, 4.1), (MIXED, LOOP | EXCHANGE, 345, 8.1)],
    ids=["table-wise", "with row-wise"],
)
def test_a_step_waits_only_where_it_must_and_keeps_its_budget(
    train, sharding, allowed, most_operations, most_collectives
):
    spec = train.spec("1x2", *SHORT, sharding)
    waits, operations, collectives = train.ranks("1x2").call(watch_steps, spec)
    assert waits == allowed
    assert operations <= most_operations
    assert collectives <= most_collectives


def test_lists_of_varying_length_wait_twice(train, table):  # noqa: F811
    columns = ("data.label=clicked", 'data.categories=["site"]', "data.lists.tags=4")
    spec = train.spec("1x2", *SHORT, *columns, TABLE_WISE, data=table)
    assert train.ranks("1x2").call(watch_steps, spec)[0] == LOOP | EXCHANGE | LISTS


def test_one_gpu_never_waits_even_with_lists(train, table):  # noqa: F811
    columns = ("data.label=clicked", 'data.categories=["site"]', "data.lists.tags=4")
    spec = train.spec("1x1", *SHORT, *columns, data=table)
    waits, _, collectives = train.ranks("1x1").call(watch_steps, spec, "gpu without graphs")
    # The losses that it reads are those of ten steps before, which it has copied since.
    assert (waits, collectives) == ({"read in Losses.take": 1}, 0)


def watch_validation(world, spec, least_batch):
    from clickmill.modeling.training.validation import Validator

    learner = ranks.learner_of(world, spec)
    learner.initialise_tables(Events())
    with mock.patch("clickmill.modeling.training.validation._LEAST_BATCH", least_batch):
        validator = Validator(spec, learner, Events())
    validator.validate(1)
    with HostWork() as work:
        validator.validate(2)
    return summary(world, work)


def test_validation_waits_no_more_for_ten_batches_than_for_one(train):
    spec = train.spec("1x2", *SHORT, TABLE_WISE)
    one, ten = (train.ranks("1x2").call(watch_validation, spec, size) for size in (1000, 100))
    assert ten[1] > 3 * one[1]
    assert ten[0] == one[0]


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda t: t.sum().item(), "read"),
        (lambda t: bool(t.any()), "read"),
        (lambda t: t.tolist(), "read"),
        (lambda t: t.to("cpu"), "read"),
        (lambda t: t[t > 0], "read"),
        (lambda t: t.unique(), "read"),
        (lambda t: torch.tensor([1.0], device=t.device), "upload"),
        (lambda t: t + torch.ones(3), "host"),
    ],
)
def test_each_kind_of_mistake_is_found_also_in_backward(mistake, kind):
    values = torch.ones(3, requires_grad=True)
    values.register_hook(lambda gradient: (mistake(gradient), None)[1])
    with HostWork() as work:
        mistake(values.detach())
        values.sum().backward()
    assert [(call.split()[0], count) for call, count in work.calls.items()] == [(kind, 2)]
