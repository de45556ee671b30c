import gzip
import re
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from clickmill.core.errors import UserError
from clickmill.data.sources import synthetic
from clickmill.data.sources.synthetic import CARDINALITIES, INTERACTIONS, write_criteo


def generate(path, rows, **choice):
    write_criteo(path, rows, **choice)
    return [line.split("\t") for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("synthetic") / "day_0", 16_000)


def test_every_line_is_in_criteo_format(rows):
    line = re.compile(r"[01](\t(0|-?[1-9][0-9]*)?){13}(\t([0-9a-f]{8})?){26}")
    assert len(rows) == 16_000
    assert all(line.fullmatch("\t".join(row)) for row in rows)


def test_values_are_as_awkward_as_real_ones(rows):
    numbers = [value for row in rows for value in row[1:14]]
    ids = [value for row in rows for value in row[14:]]
    assert np.mean([row[0] == "1" for row in rows]) == pytest.approx(0.25, abs=0.015)
    assert 0.1 < numbers.count("") / len(numbers) < 0.3
    assert 0.05 < ids.count("") / len(ids) < 0.2
    assert min(int(value) for value in numbers if value) < -2
    assert 0.3 < np.mean([int(value, 16) >= 2**31 for value in ids if value]) < 0.7


def test_ids_are_skewed_within_their_cardinalities(rows):
    for column, cardinality in enumerate(CARDINALITIES, 14):
        counts = Counter(row[column] for row in rows if row[column])
        assert min(cardinality, 100) <= len(counts) <= cardinality
        if cardinality > 1e6:
            assert max(counts.values()) > 400
            assert list(counts.values()).count(1) > 5000


@pytest.mark.parametrize("name", ["day", "day.gz"])
def test_seed_and_day_alone_decide_the_bytes(tmp_path, name):
    def content(prefix, **choice):
        write_criteo(tmp_path / f"{prefix}{name}", 500, **choice)
        return (tmp_path / f"{prefix}{name}").read_bytes()

    assert content("a") == content("b")
    assert len({content("a"), content("a", seed=1), content("a", day=1)}) == 3


def test_gzip_holds_the_same_rows_and_no_time(tmp_path):
    write_criteo(tmp_path / "day", 5000)
    write_criteo(tmp_path / "day.gz", 5000)
    packed = (tmp_path / "day.gz").read_bytes()
    assert gzip.decompress(packed) == (tmp_path / "day").read_bytes()
    assert packed[4:8] == bytes(4)


def test_a_short_file_is_the_start_of_a_long_one(tmp_path, rows):
    assert generate(tmp_path / "short", 4100) == rows[:4100]
    assert generate(tmp_path / "empty", 0) == []


@pytest.mark.long
def test_one_day_teaches_another_and_pairs_add_to_it(tmp_path, rows):
    later = generate(tmp_path / "day_5", 8000, seed=3, day=5)

    def describe(row, pairs):
        numbers = {f"I{i}": np.arcsinh(int(x)) / 2 for i, x in enumerate(row[1:14]) if x}
        ids = {f"C{i}={x}": 1 for i, x in enumerate(row[14:])}
        return numbers | ids | {f"{a}:{row[14 + a]}:{row[14 + b]}": 1 for a, b in pairs}

    def auc(pairs):
        columns = DictVectorizer()
        inputs = columns.fit_transform([describe(row, pairs) for row in rows])
        model = LogisticRegression(C=0.1, max_iter=500).fit(inputs, [row[0] for row in rows])
        scores = model.decision_function(columns.transform([describe(r, pairs) for r in later]))
        return roc_auc_score([row[0] for row in later], scores)

    alone = auc(())
    assert alone > 0.75
    assert auc(INTERACTIONS) > alone + 0.01


@pytest.mark.long
def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        tracemalloc.start()
        try:
            write_criteo(tmp_path / "day", count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200_000) < 1.2 * peak(20_000)


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupted(*_):
        yield b"1\t"
        raise KeyboardInterrupt

    before = generate(tmp_path / "day", 10)
    monkeypatch.setattr(synthetic, "_blocks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_criteo(tmp_path / "day", 20)
    assert [path.name for path in tmp_path.iterdir()] == ["day"]
    assert (tmp_path / "day").read_text().splitlines() == ["\t".join(row) for row in before]


def test_a_negative_count_is_refused(tmp_path):
    with pytest.raises(UserError, match="rows=-1"):
        write_criteo(tmp_path / "day", -1)
