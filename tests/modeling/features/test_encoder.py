from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.features import counting
from clickmill.modeling.features.encoder import Encoder, load_encoder
from clickmill.modeling.features.vocabulary import Vocabulary, build_lookup, read_lookup
from clickmill.schema.rows import Rows
from tests.pipeline import run_stages

ids = st.one_of(st.integers(-1, 50), st.integers(0, 2**32 - 1), st.integers(0, 2**63 - 1))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sets(ids, max_size=60), min_size=1, max_size=3), st.lists(ids, max_size=20))
def test_lookup_matches_a_dictionary(vocabularies, others):
    columns = [sorted(vocabulary) for vocabulary in vocabularies]
    tensors = build_lookup(
        [Vocabulary(np.array(c, np.int64), np.arange(len(c)) + 1) for c in columns]
    )
    assert [each.ids.tolist() for each in read_lookup(tensors)] == columns
    numbers = {"mean": torch.zeros(1), "scale": torch.ones(1), "list_slots": torch.empty(0)}
    encoder = Encoder({name: torch.from_numpy(a) for name, a in tensors.items()} | numbers)
    asked = [-1, 0, *others, *(each for column in columns for each in column)]
    rows = encoder.ids(torch.tensor(asked).unsqueeze(1).expand(-1, len(columns)))
    for column, found in zip(columns, rows.T.tolist(), strict=True):
        known = {each: row for row, each in enumerate(column, 1)}
        assert found == [known.get(each, 0) for each in asked]


def fitted(store, clicks, *settings):
    outputs = run_stages(store, clicks, *settings, until="features")
    train = RowSet.open(outputs["preprocess"].path, outputs["features"].path, "train")
    rows = Rows.concatenate(list(train.batches(5000)))
    return load_encoder(outputs["features"].path), outputs["features"].manifest["tables"], rows


@pytest.mark.parametrize("split", ["time", "random"])
def test_vocabulary_holds_the_frequent_training_ids(tmp_path, clicks, monkeypatch, split):
    # Small limits, so that these few rows take several passes of merging.
    for limit, value in {"_BLOCKS_PER_RUN": 1, "_RUNS_PER_MERGE": 2, "_IDS_PER_BATCH": 50}.items():
        monkeypatch.setattr(counting, limit, value)
    encoder, tables, train = fitted(tmp_path, clicks, f"data.split={split}", "features.min_count=3")
    assert len(train) == pytest.approx(16_000, abs=200)
    rows = encoder.ids(torch.from_numpy(train.ids)).numpy()
    for column in range(26):
        counts = Counter(train.ids[:, column].tolist())
        frequent = {each for each, count in counts.items() if count >= 3}
        assert set(train.ids[rows[:, column] > 0, column].tolist()) == frequent
        assert len(set(rows[:, column]) - {0}) == len(frequent) == tables[f"C{column + 1}"] - 1
    assert not [*tmp_path.glob("features/*/*/counting")]


def test_a_cap_keeps_the_most_frequent_ids(tmp_path, clicks, monkeypatch):
    monkeypatch.setattr(counting, "_IDS_PER_BATCH", 50)
    caps = ("features.min_count=1", "features.max_ids=20", "features.max_ids_by_column.C3=100")
    encoder, _, train = fitted(tmp_path, clicks, *caps)
    rows = encoder.ids(torch.from_numpy(train.ids)).numpy()
    for column in range(26):
        counts = Counter(train.ids[:, column].tolist())
        best = sorted(counts, key=lambda each: (-counts[each], each))[: 100 if column == 2 else 20]
        assert set(train.ids[rows[:, column] > 0, column].tolist()) == set(best)


@pytest.mark.parametrize("mode", ["vocabulary", "hash"])
def test_any_raw_value_gives_finite_numbers_and_rows_inside_the_tables(tmp_path, clicks, mode):
    hashed = ["features.hash_rows=50", "features.hash_rows_by_column.C2=7"]
    encoder, tables, train = fitted(tmp_path, clicks, f"features.ids={mode}", *hashed)
    dense = torch.tensor([np.nan, -3, -1e38, 1e38, np.inf, 0]).unsqueeze(1).expand(-1, 13)
    raw = torch.tensor([-1, -7, 0, 2**31, 2**32 - 1, 2**63 - 1]).unsqueeze(1).expand(-1, 26)
    numbers, rows = encoder(dense, raw)
    assert numbers.isfinite().all()
    assert numbers[:, 13:].sum(dim=1).tolist() == [13, 0, 0, 0, 0, 0]
    assert ((rows >= 0) & (rows < torch.tensor([*tables.values()]))).all()
    assert (rows[0, 26:] == 0).all()
    assert (rows[1:, 26:] > 0).all()
    if mode == "hash":
        assert (tables["C1"], tables["C2"]) == (50, 7)

    present = encoder.numbers(torch.from_numpy(train.dense))[~np.isnan(train.dense[:, 0]), 0]
    assert (present.mean().item(), present.std().item()) == pytest.approx((0, 1), abs=1e-3)
