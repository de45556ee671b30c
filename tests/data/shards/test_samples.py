import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.data.shards.blocks import BLOCK_ROWS, Shards, write_shard
from clickmill.data.shards.row_sets import RowSet, Selection
from clickmill.formats.manifests import Shard
from clickmill.schema.columns import Schema
from clickmill.schema.rules import RowRule

ROWS = 10 * BLOCK_ROWS
SCHEMA = Schema.of("y", ["n"], id_rule="fnv1a-63")
EVERY_ROW = RowRule({"log": [[0, ROWS]]})


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Opens the rows of a rule. Each row's dense value is its position."""
    folder, positions = tmp_path_factory.mktemp("numbered"), np.arange(ROWS)
    columns = {"y": np.zeros(ROWS, np.int8), "n": positions.astype(np.float32)}
    write_shard(str(folder / "shard"), pa.record_batch(columns))
    shard_of = np.array([Shard("shard", ROWS, "log", 0)] * 10)
    shards = Shards(str(folder), SCHEMA, shard_of, np.arange(10), np.full(10, BLOCK_ROWS))
    return lambda rule: RowSet(
        shards, Selection(rule), rule.contains("log", positions).reshape(10, -1).sum(axis=1)
    )


def positions_in(rows, within=None):
    return np.concatenate([batch.dense[:, 0] for batch in rows.batches(999, within)]).astype(int)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 30_000), st.integers(0, 20_000), st.sampled_from([(0.0, 1.0), (0.5, 0.6)]))
def test_a_sample_has_its_size_in_distinct_rows_of_the_set(numbered, size, seen, hashes):
    rule, learnt = RowRule({"log": [[700, ROWS - 9]]}, hashes), RowRule({"log": [[0, seen]]})
    every = np.flatnonzero(rule.contains("log", np.arange(ROWS)))
    left = every[every >= seen]
    sample = numbered(rule).without(learnt).sample(size)
    drawn = positions_in(sample)
    assert len(drawn) == sample.rows == min(size, len(left))
    assert (np.diff(drawn) > 0).all()
    assert np.isin(drawn, left).all()
    assert sample.drawn_from == (len(left) if size < len(left) else None)


def test_a_sample_is_spread_evenly_and_never_changes(numbered):
    sample = numbered(EVERY_ROW).sample(4000)
    drawn = positions_in(sample)
    assert np.bincount(drawn // BLOCK_ROWS) == pytest.approx([400] * 10, abs=32)
    assert np.bincount(drawn % BLOCK_ROWS // 1024) == pytest.approx([1000] * 4, abs=90)
    by_rank = [positions_in(sample, sample.share(rank, 3)) for rank in range(3)]
    assert (np.concatenate(by_rank) == drawn).all()
    assert drawn.sum() == 82_023_892


def test_a_sample_of_a_huge_split_reads_few_blocks_from_all_over_it():
    sample = RowSet(None, Selection(EVERY_ROW), np.full(10**6, BLOCK_ROWS)).sample(2**18)
    blocks = np.flatnonzero(sample.counts)
    assert sample.rows == 2**18
    assert 1024 <= len(blocks) < 1200
    assert np.diff([0, *blocks, 10**6]).max() < 2000
