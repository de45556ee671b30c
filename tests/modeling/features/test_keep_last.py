"""Lists that use their last ids."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.config.operations import PromotionConfig
from clickmill.core.errors import UserError
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.features.encoder import load_encoder
from clickmill.operations.promotion.judging import interface_changes
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from clickmill.scorer.id_rules import to_hashed_ids
from clickmill.scorer.kinds.multi_hot import MAX_SLOTS, to_id_lists, to_slots
from clickmill.storage.store import Manifests
from tests.pipeline import run_stages

LAST = ("data.lists.seen=2", 'data.keep_last=["seen"]')


def hashed(values):
    return to_hashed_ids(pa.array(values, pa.int64())).tolist()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.none() | st.integers(0, 9)), min_size=1), st.integers(1, 5))
def test_the_slots_hold_the_last_ids_that_are_present(lists, slots):
    parsed = to_id_lists(pa.array([[7], *lists], pa.list_(pa.int64())), "|", last=True)[1:]
    kept = [hashed([item for item in each if item is not None][-slots:]) for each in lists]
    expected = [each + [-1] * (slots - len(each)) for each in kept]
    assert to_slots(parsed, slots, last=True).tolist() == expected


def test_the_end_of_a_very_long_list_is_parsed_counted_and_read(tmp_path):
    seen = [[*range(MAX_SLOTS + 50)], [], [5]] * 40
    pq.write_table(pa.table({"label": [0, 1] * 60, "seen": seen}), log := tmp_path / "log.parquet")
    first = Manifests.of(run_stages(tmp_path / "store", log, LAST[0], until="features"))
    last = Manifests.of(run_stages(tmp_path / "store", log, *LAST, until="features"))
    for manifests, kept in ((first, [0, 1]), (last, [MAX_SLOTS + 48, MAX_SLOTS + 49])):
        ids = Rows.concatenate([*RowSet.of(manifests, "train").batches(99)]).ids
        assert ids[:3].tolist() == [hashed(kept), [-1, -1], [*hashed([5]), -1]]
        assert manifests.features.tables == {"seen": 4}
        indices = load_encoder(manifests.folders["features"]).ids(torch.tensor(ids)).numpy()
        assert np.array_equal(indices > 0, ids >= 0)


def test_the_kept_end_is_stored_and_callers_must_know_of_a_change():
    first, last = (load_recipe(settings=each).columns for each in (LAST[:1], LAST))
    assert Schema.from_json(last.to_json()) == last != first
    assert "keep_last" not in first.to_json()
    for pair in ((last, first), (first, last)):
        (hold,) = interface_changes(*pair, PromotionConfig())
        assert hold.evidence == "It takes the other end of lists (seen)."


def test_only_a_list_has_an_end():
    with pytest.raises(UserError, match="keep_last has 'seen', which is not in lists"):
        load_recipe(settings=['data.categories=["seen"]', LAST[1]])
