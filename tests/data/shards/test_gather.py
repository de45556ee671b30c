import numpy as np
import pyarrow as pa
import pytest

from clickmill.data.shards.gather import gather


@pytest.mark.parametrize("seed", range(12))
def test_gathering_equals_indexing_lists(seed):
    random = np.random.default_rng(seed)
    kinds = [[np.float32], [np.uint32], [np.int64], [np.uint32, np.int64]][seed % 4] * 3
    length, skipped = random.integers(1, 200), random.integers(0, 20)
    columns = [
        pa.array(
            random.integers(2**31, 2**32, length + skipped).astype(kind),
            mask=random.random(length + skipped) < random.choice([0, 0.3, 1]),
        )[skipped:]
        for kind in kinds
    ]
    missing = np.float32(np.nan) if kinds[0] is np.float32 else np.int64(-1)
    picks, targets = random.integers(0, length, 50), random.permutation(70)[:50] - 10
    into = np.zeros((60, len(columns) + 1), missing.dtype)
    expected = into.copy()
    for pick, target in zip(picks[targets >= 0], targets[targets >= 0], strict=True):
        values = [column[pick].as_py() for column in columns]
        expected[target, :-1] = [missing if value is None else value for value in values]
    batch = pa.record_batch(columns, [*"abcdef"[: len(columns)]]).take(np.arange(length))
    gather(batch, (*batch.schema.names,), picks, into, targets)
    np.testing.assert_array_equal(into, expected)


@pytest.mark.parametrize(("pick", "target"), [(3, 0), (-1, 0), (0, 2)])
def test_a_row_out_of_range_is_refused(pick, target):
    batch = pa.record_batch({"a": [1, 2, 3]})
    with pytest.raises(IndexError):
        gather(batch, ("a",), np.array([pick]), np.zeros((2, 1), int), np.array([target]))
