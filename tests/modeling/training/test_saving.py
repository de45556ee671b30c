"""Saves of any speed: training does not wait for them, and the result does not depend on them."""

import itertools
import threading
from functools import partial
from unittest import mock

import pytest
import safetensors.torch
import torch

from clickmill import storage
from clickmill.core.errors import DivergedError, Preempted
from clickmill.core.events import Events
from clickmill.modeling.checkpoints import tensors
from clickmill.modeling.checkpoints.tensors import TablePart, write_chunk
from clickmill.storage.event_log import EventReader
from tests.modeling.training import ranks
from tests.modeling.training.conftest import Run
from tests.pipeline import weights

OVERFIT = ("features.min_count=1", "train.epochs=9", "train.keep_checkpoints=1")
OVERFIT += ("train.batch_size=2000", "train.validate_every=2", "train.patience=3")


def saved_steps(folder):
    return [e["step"] for e in EventReader(str(folder)).poll() if e["kind"] == "checkpoint"]


def assert_same_result(run, expected):
    assert run.result["result_step"] == expected.result["result_step"] < run.result["steps"]
    assert run.checkpoint.index == expected.checkpoint.index


def with_storage_stuck_until_the_end(world, spec):
    from clickmill.modeling.training.checkpointing import saving

    ended, finish = threading.Event(), saving.Saver.finish

    def write(*arguments):
        assert ended.wait(60), "training waits for a save"
        return write_chunk(*arguments)

    with (
        mock.patch.object(saving, "write_chunk", write),
        mock.patch.object(saving.Saver, "finish", lambda *given: (ended.set(), finish(*given))),
    ):
        return ranks.train(world, spec)


def test_better_models_wait_for_no_save(train):
    spec = train.spec("1x2", *OVERFIT)
    slow = Run(spec, train.ranks("1x2").call(with_storage_stuck_until_the_end, spec))
    assert_same_result(slow, train.undisturbed("1x2", *OVERFIT))
    assert slow.result["result_step"] > 4
    assert saved_steps(spec.folder) == [2, slow.result["result_step"]]


def with_large_tables_in_many_chunks(world, spec, stop_at):
    with (
        mock.patch("clickmill.modeling.training.checkpointing.saving._CHEAP_BYTES", 0),
        mock.patch.object(tensors, "CHUNK_BYTES", 2**17),
    ):
        return ranks.train(world, spec, stop_at)


@pytest.mark.long
def test_a_best_model_in_memory_alone_outlives_sigterm(train, tmp_path):
    whole = train.undisturbed("1x2", *OVERFIT)
    best, spec = whole.result["result_step"], train.spec("1x2", *OVERFIT, folder=tmp_path)
    with pytest.raises(Preempted):
        train.ranks("1x2").call(with_large_tables_in_many_chunks, spec, best + 2)
    assert saved_steps(tmp_path) == [best, best + 2]
    resumed = train("1x2", *OVERFIT, folder=tmp_path)
    assert (resumed.losses, resumed.result["result_step"]) == (whole.losses, best)
    assert len(resumed.checkpoint.index.chunks) > len(whole.checkpoint.index.chunks)
    assert torch.equal(weights(resumed.checkpoint), weights(whole.checkpoint))


def wait_for_a_slow_rank(world):
    """The last rank's chunks end one at a time, each after three meetings of the ranks."""
    from clickmill.modeling.training.ranks.world import ChunkTasks

    gates, heard = [threading.Event() for _ in range(3 * world.rank)], []
    meetings, all_reduce = itertools.count(1), torch.distributed.all_reduce

    def meet(counts):
        all_reduce(counts)
        done, within = divmod(next(meetings), 3)
        if not within and done <= len(gates):
            gates[done - 1].set()
            tasks._futures[done - 1].result()

    tasks = ChunkTasks(world, [partial(gate.wait, 60) for gate in gates])
    with (
        mock.patch("clickmill.modeling.training.ranks.world._REPORT_SECONDS", 0.01),
        mock.patch.object(torch.distributed, "all_reduce", meet),
    ):
        tasks.wait("save", Events(heard.append, progress_seconds=0))
    return [(event["done"], event["total"]) for event in heard]


def test_another_ranks_progress_is_reported_and_standing_still_is_not(train):
    assert train.ranks("1x2").call(wait_for_a_slow_rank) == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize("state", [None, torch.rand(7), torch.rand(7, 8)[:, :5]])
def test_a_chunk_has_the_bytes_that_safetensors_gives(tmp_path, state):
    part = TablePart("a", 0, 3, 0, torch.randn(7, 8)[:, :5], state, torch.randn(7, 5))
    chunk = write_chunk(str(tmp_path), part)
    packed = {name: tensor.contiguous() for name, tensor in part.tensors.items()}
    assert (tmp_path / chunk.file).read_bytes() == safetensors.torch.save(packed)
    assert chunk.checksum == storage.digest(str(tmp_path / chunk.file))
    for value in (torch.nan, torch.inf, -torch.inf):
        part.weight[4, 2] = value
        with pytest.raises(DivergedError):
            write_chunk(str(tmp_path), part)
