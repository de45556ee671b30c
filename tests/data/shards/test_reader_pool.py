"""Reader processes give the rows that the rank's own thread would."""

import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from clickmill.core.errors import DamagedError
from clickmill.data.shards.reader_pool import pooled_rounds
from clickmill.data.shards.row_sets import SAMPLED, RowSet
from clickmill.data.shards.sampler import Sampler
from clickmill.operations.job.worker import read_failures, record_exception
from tests.histories import COLUMNS, write_histories
from tests.pipeline import each_batch, run_stages


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    """An epoch has four windows, and its last batch is short."""
    folder = tmp_path_factory.mktemp("pool")
    log, settings = (
        write_histories(folder / "log.parquet", 12_000),
        ('data.other_labels=["liked"]',),
    )
    outputs = run_stages(folder / "store", log, *COLUMNS, *settings, until="features")
    rows = RowSet.open(outputs["preprocess"].path, outputs["features"].path, SAMPLED)
    return Sampler(rows, 515, seed=1, window_rows=200)


def readers():
    children = psutil.Process().children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


def contents(rounds):
    return [
        (b.real, b.real_on_all_ranks, [np.array(each).tobytes() for each in arrays])
        for b in each_batch(rounds)
        for arrays in [(b.rows.labels, b.rows.dense, b.rows.ids, *b.rows.extras.values())]
    ]


@pytest.mark.parametrize(("start", "rank", "ranks", "processes"), [(0, 0, 1, 3), (7, 2, 3, 2)])
def test_the_same_batches_padding_included(sampler, start, rank, ranks, processes):
    stop, before = 2 * sampler.steps_per_epoch, readers()
    expected = contents(sampler.rounds(start, stop, rank, ranks))
    assert len(expected) == stop - start
    assert contents(pooled_rounds(sampler, start, stop, rank, ranks, processes)) == expected
    assert readers() == before


def test_a_reader_outlives_sigterm_and_its_death_restarts_the_job(sampler, tmp_path):
    before, rounds = readers(), pooled_rounds(sampler, 0, 10**6, 0, 1, 1)
    next(rounds)
    (reader,) = {*readers()} - {*before}
    os.kill(reader.pid, signal.SIGTERM)
    assert all(len(next(rounds)) for _ in range(5))
    reader.kill()
    with pytest.raises(ChildProcessError) as raised:
        contents(rounds)
    record_exception(str(tmp_path), "rank 0", raised.value)
    (failure,) = read_failures(str(tmp_path))
    assert (failure.is_transient, failure.message) == (
        True,
        "a reader process ended with status -9",
    )


def test_damage_that_a_reader_finds_keeps_its_place(sampler, tmp_path):
    shards = sampler.rows.shards
    root = Path(shards.folder).parents[2]
    copy = shutil.copytree(root, tmp_path / "store")
    moved = replace(shards, folder=str(copy / os.path.relpath(shards.folder, root)))
    shard = Path(moved.folder, moved.shard_of[0].path)
    shard.write_bytes(shard.read_bytes()[:1000])
    damaged = replace(sampler, rows=replace(sampler.rows, shards=moved))
    with pytest.raises(DamagedError) as raised:
        next(pooled_rounds(damaged, 0, 5, 0, 1, 1))
    assert os.path.samefile(raised.value.location, shard)
