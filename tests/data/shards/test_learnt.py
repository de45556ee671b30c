"""Which rows may measure a model, once its files have been rewritten."""

from clickmill.data.shards.learnt import perhaps_learnt
from clickmill.data.shards.row_sets import RowSet
from clickmill.storage.store import Manifests
from tests.data.timed import COLUMNS, numbers_of, shuffled, timed_rows, write
from tests.pipeline import run_stages


def test_learnt_rows_that_were_exported_again_are_not_unseen(tmp_path):
    rows = timed_rows(days=7, per_day=400)

    def split(table, *settings):
        logs = write(tmp_path / "logs", all=table)
        outputs = run_stages(tmp_path / "store", logs, *COLUMNS, *settings, until="features")
        return Manifests.of(outputs)

    learnt = split(rows[:2400], "data.val_days=1", "data.test_days=1").features.trained_on
    later = split(shuffled(rows), "data.test_days=4")
    unseen = RowSet.of(later, "test").without(perhaps_learnt(later, learnt))
    assert numbers_of(unseen) == [*range(1600, 2800)]
