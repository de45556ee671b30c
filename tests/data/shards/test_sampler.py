import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.data.shards.row_sets import SAMPLED, RowSet
from clickmill.data.shards.sampler import Sampler
from clickmill.operations.recipes import load_recipe
from tests.pipeline import each_batch, run_stages


@pytest.fixture(scope="module")
def numbered(tmp_path_factory, clicks):
    """Opens the training rows of a log whose first number is the row's position."""
    folder = tmp_path_factory.mktemp("numbered")
    rows = [line.split("\t", 2) for line in clicks.read_text().splitlines(keepends=True)]
    (folder / "log").write_text("".join(f"{r[0]}\t{n}\t{r[2]}" for n, r in enumerate(rows)))

    def open_rows(*settings):
        outputs = run_stages(folder / "store", folder / "log", *settings, until="features")
        return RowSet.open(outputs["preprocess"].path, outputs["features"].path, SAMPLED)

    return open_rows


def global_batches(order, start, stop, ranks):
    per_rank = [[*each_batch(order.rounds(start, stop, rank, ranks))] for rank in range(ranks)]
    steps = []
    for batches in zip(*per_rank, strict=True):
        assert len({len(batch.rows) for batch in batches}) == 1
        steps.append([int(n) for batch in batches for n in batch.rows.dense[: batch.real, 0]])
        assert {batch.real_on_all_ranks for batch in batches} == {len(steps[-1])}
    return steps


@settings(derandomize=True, max_examples=12, deadline=None)
@given(
    st.sampled_from([7, 250, 1999, 30_000]),
    st.integers(2, 9),
    st.sampled_from([400, 8192]),
    st.sampled_from(["data.split=time", "data.split=random", "train.keep_negatives=0.3"]),
    st.floats(0, 1),
)
def test_any_ranks_from_any_step_see_each_row_once_an_epoch(
    numbered, size, ranks, window, setting, place
):
    rows = numbered(setting)
    order = Sampler(rows, size, seed=1, window_rows=window)
    epoch = order.steps_per_epoch
    alone = global_batches(order, 0, 2 * epoch, 1)
    every = [int(n) for batch in rows.batches(999) for n in batch.dense[:, 0]]
    first, second = ([n for step in half for n in step] for half in (alone[:epoch], alone[epoch:]))
    assert sorted(first) == sorted(second) == every
    assert first != second
    start = int(place * (2 * epoch - 1))
    assert global_batches(order, start, 2 * epoch, ranks) == alone[start:]


def test_a_batch_mixes_the_whole_log_and_the_seed_changes_it(numbered):
    first, other = (global_batches(Sampler(numbered(), 256, seed), 0, 1, 1)[0] for seed in (0, 1))
    assert np.histogram(first, 4, (0, 16_000))[0].min() > 40
    assert len(set(first) & set(other)) < 20


@pytest.mark.parametrize(
    ("settings", "rows"),
    [((), 16_000), (("train.drop_last=true",), 15_900), (("train.max_steps_per_epoch=3",), 900)],
)
def test_an_epoch_can_be_unshuffled_and_cut_short(numbered, settings, rows):
    for shuffle in ("true", "false"):
        recipe = load_recipe(settings=[f"train.shuffle={shuffle}", *settings])
        order = Sampler.of(numbered(), 300, recipe)
        steps = global_batches(order, order.steps_per_epoch, 2 * order.steps_per_epoch, 2)
        seen = [n for step in steps for n in step]
        assert len(set(seen)) == len(seen) == order.rows_before(order.steps_per_epoch) == rows
        assert (seen == [*range(rows)]) == (shuffle == "false")


def test_a_rank_reads_only_its_share(numbered, monkeypatch):
    rows, read = numbered(), []
    original = RowSet.scatter
    monkeypatch.setattr(RowSet, "scatter", lambda *call: read.extend(call[1]) or original(*call))
    order = Sampler(rows, 256, 0)
    list(order.rounds(0, order.steps_per_epoch, 1, 4))
    assert sum(stop - start for _, start, stop in read) == pytest.approx(4000, abs=64)


def test_downsampling_keeps_every_click(numbered):
    def labels(*settings):
        return np.concatenate([batch.labels for batch in numbered(*settings).batches(4096)])

    whole, sampled = labels(), labels("train.keep_negatives=0.3")
    assert sampled.sum() == whole.sum()
    assert (sampled == 0).sum() / (whole == 0).sum() == pytest.approx(0.3, abs=0.02)
