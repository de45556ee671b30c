"""Each day's model starts from the day before's."""

import re

import numpy as np
import pandas as pd
import pytest
import torch

from clickmill.core.errors import NothingNew, UserError
from clickmill.data.shards.row_sets import RowSet
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.features import ENCODER_FILE
from clickmill.modeling.features.vocabulary import read_lookup
from clickmill.schema.columns import CRITEO
from clickmill.schema.rows import Rows
from clickmill.storage.store import read_manifest
from tests.pipeline import measure, messages, run_stages

HELD_OUT = ("data.val_fraction=0.1", "data.test_fraction=0.1")
STILL = ("train.table_lr=1e-12", "train.dense_lr=1e-12")


@pytest.fixture
def logs(tmp_path):
    write_criteo(tmp_path / "day_0", 5000, day=0)
    return tmp_path


def starting_from(run):
    return f"train.warm_start={run.checkpoint.folder}"


def rows_of(run, split):
    rows = RowSet.open(run.spec.inputs["preprocess"], run.spec.inputs["features"], split)
    return Rows.concatenate([*rows.batches(4096)])


def column(checkpoint, number):
    """A column's row by id, and its table's weights and optimizer state."""
    arrays = {name: each.numpy() for name, each in checkpoint.file(ENCODER_FILE).items()}
    vocabulary, name = read_lookup(arrays)[number], f"C{number + 1}"
    size = checkpoint.index.tables[name]
    part = TablePart(name, number, 0, 0, torch.empty(size, 16), torch.empty(size))
    checkpoint.fill(part, with_state=True)
    return dict(zip(vocabulary.ids.tolist(), vocabulary.indices.tolist(), strict=True)), part


def test_only_new_rows_are_learnt_and_known_ids_keep_their_rows(train, logs):
    first = train("1x1", *HELD_OUT, data=logs)
    with pytest.raises(NothingNew):
        train("1x1", *HELD_OUT, starting_from(first), data=logs)

    write_criteo(logs / "day_1", 5000, day=1)
    row_wise = 'train.sharding={"*"="row_wise"}'
    second = train("1x2", *HELD_OUT, *STILL, row_wise, starting_from(first), data=logs)
    assert second.result["rows_trained"] == 8000 - 4000
    held_out = Rows.concatenate([rows_of(first, "val"), rows_of(first, "test")])
    assert (rows_of(second, "train").ids[:1000] == held_out.ids).all()
    covered = second.checkpoint.index.trained_on["ranges"].values()
    assert [sum(b - a for a, b in ranges) for ranges in covered] == [5000, 3000]

    (old_rows, old), (new_rows, new) = (column(run.checkpoint, 1) for run in (first, second))
    assert old_rows.items() < new_rows.items()
    kept = [*old_rows.values()]
    assert torch.allclose(new.weight[kept], old.weight[kept], atol=1e-8)
    assert (new.state[kept] >= old.state[kept]).all()
    # Nothing was learnt, so the new rows and the inherited scaling must change no score.
    before, after = (scores_of(load_model(run.checkpoint)) for run in (first, second))
    test = rows_of(second, "test")
    assert after(test.dense, test.ids) == pytest.approx(before(test.dense, test.ids), abs=1e-6)


def test_stale_ids_give_their_rows_to_new_ones(train, logs):
    first = train("1x1", "features.min_count=2", data=logs)
    (logs / "day_0").unlink()
    write_criteo(logs / "day_1", 5000, day=1)
    settings = ("features.min_count=2", "features.drop_stale_ids=true", *STILL)
    second = train("1x1", *settings, starting_from(first), data=logs)
    (old_rows, old), (new_rows, new) = (column(run.checkpoint, 2) for run in (first, second))
    seen = set(rows_of(second, "train").ids[:, 2].tolist())
    assert {i: row for i, row in old_rows.items() if i in seen}.items() <= new_rows.items()
    assert new_rows.keys() <= seen
    assert len(set(new_rows.values())) == len(new_rows)
    reused = [row for i, row in new_rows.items() if i not in old_rows and row < len(old.weight)]
    assert reused
    assert torch.allclose(new.weight[reused], old.weight[0], atol=1e-8)


def test_a_corrected_file_means_a_start_from_scratch(train, logs):
    first = train("1x1", data=logs)
    write_criteo(logs / "day_0", 5000, seed=1)
    second = train("1x1", starting_from(first), data=logs)
    assert "day_0 has been corrected" in messages(second.spec.inputs["features"])[0]
    assert read_manifest(second.spec.inputs["features"])["warm_start"] is None
    assert second.losses == train("1x1", data=logs).losses


def test_rows_of_an_unfinished_epoch_are_not_skipped(train, logs):
    first = train("1x1", "train.validate_every=2", "train.target_auc=0.01", data=logs)
    assert train("1x1", starting_from(first), data=logs).result["rows_trained"] == 4000


@pytest.mark.parametrize(
    ("label", "first", "same", "other", "shown"),
    [
        ("stars", ">= 4", ">=4.0", "> 4", '">= 4"'),
        ("action", '["cart", "buy"]', '["Buy", "cart", "buy"]', '["buy"]', '["cart", "buy"]'),
        ("click", None, None, "[0]", "not set"),
        ("click", "[0]", "[0.0]", None, '["0"]'),
    ],
)
def test_other_positive_values_are_refused(train, tmp_path, label, first, same, other, shown):
    random = np.random.default_rng(0)
    values = {"stars": range(1, 6), "action": ["view", "cart", "buy"], "click": [0, 1]}
    table = {"user": random.integers(9, size=1000), label: random.choice(values[label], 1000)}
    pd.DataFrame(table).to_csv(logs := tmp_path / "logs.csv", index=False)

    def run(positive, *settings):
        settings += (f"data.positive={positive}",) if positive else ()
        return train("1x1", f"data.label={label}", 'data.categories=["user"]', *settings, data=logs)

    warm = (starting_from(run(first)), "train.only_new_rows=false")
    with pytest.raises(UserError, match=re.escape(f"another data.positive ({shown}). Change")):
        run(other, *warm)
    assert "Starting from the weights" in run(same, *warm).messages


def test_another_label_beside_criteo_s_columns_is_refused(train, logs):
    table = pd.read_csv(logs / "day_0", sep="\t", names=CRITEO.names, dtype=str)
    table.assign(bought=table.label.to_numpy()[::-1]).to_csv(logs / "day_0", index=False)
    warm = (starting_from(train("1x1", data=logs)), "train.only_new_rows=false")
    with pytest.raises(UserError, match=r"another data\.label \(label\)\. Change"):
        train("1x1", *warm, "data.label=bought", data=logs)


def drifting_day(path, day, rows):
    """Each day, a tenth of the ids of every other column are replaced by new ones."""
    write_criteo(path, rows, day=day)
    lines = [line.split("\t") for line in path.read_text().splitlines()]
    for fields in lines:
        for place in range(14, 40, 2):
            if fields[place]:
                value = int(fields[place], 16)
                fields[place] = f"{value ^ ((day + value % 10) // 10 << 20):08x}"
    path.write_text("".join("\t".join(fields) + "\n" for fields in lines))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_a_week_of_warm_starts_is_as_good_as_a_fresh_start_at_a_fraction_of_the_steps(
    train, tmp_path, seed
):
    logs, run = tmp_path / "logs", None
    logs.mkdir()
    settings = ("data.val_fraction=0.01", "data.test_fraction=0.01", "train.batch_size=512")
    settings += (f"seed={seed}",)
    for day in range(7):
        drifting_day(logs / f"day_{day}", day, 60_000)
        start = [starting_from(run)] if run else []
        run = train("1x1", *settings, *start, data=logs)
    scratch = train("1x1", *settings, data=logs)

    drifting_day(tmp_path / "day_7", 7, 100_000)
    outputs = run_stages(
        tmp_path / "store", tmp_path / "day_7", "features.ids=hash", until="features"
    )
    eighth = RowSet.open(outputs["preprocess"].path, outputs["features"].path, "train")
    warm, fresh = (
        measure(scores_of(load_model(each.checkpoint)), eighth.batches(4096)).metrics()["auc"]
        for each in (run, scratch)
    )
    steps = run.result["steps"], scratch.result["steps"]
    print(f"AUC on day 8: warm {warm:.4f}, from scratch {fresh:.4f}; steps {steps}")
    assert warm >= fresh - 0.002
    assert steps[0] <= 0.25 * steps[1]
