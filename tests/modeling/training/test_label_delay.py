"""Clicks that arrive late make the newest rows look worse than they are."""

import numpy as np
import pyarrow as pa
import pytest

from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.trained import load_model
from clickmill.schema.rows import Rows
from tests.data.timed import COLUMNS, DAY, START, timed_rows, write


def test_waiting_for_labels_keeps_the_model_calibrated(train, tmp_path):
    rows = timed_rows(days=4, per_day=10_000)
    clicks = rows["click"].to_numpy()
    arrival = rows["at"].to_numpy() + np.random.default_rng(0).uniform(0, 2 * DAY, len(rows))
    known = pa.array(clicks * (arrival < START + 4 * DAY), pa.int8())
    logs = write(tmp_path / "logs", all=rows.set_column(3, "click", known))

    def calibration(*settings):
        run = train("1x1", *COLUMNS, "data.numbers=[]", *settings, data=logs)
        test = Rows.concatenate([*RowSet.of(run.spec.manifests, "test").batches(4096)])
        return scores_of(load_model(run.checkpoint))(test.dense, test.ids).mean() / clicks.mean()

    waiting, hasty = calibration("data.label_delay_hours=48"), calibration()
    print(f"Calibration: {waiting:.3f} with the delay, {hasty:.3f} without")
    assert waiting == pytest.approx(1, abs=0.05)
    assert hasty < 0.92
