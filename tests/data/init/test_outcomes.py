"""Reading other labels, weights, groups and segments."""

import pytest
import torch

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.init.draft import draft_recipe
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.features.encoder import load_encoder
from clickmill.operations.recipes import load_recipe
from clickmill.schema.rows import Rows
from clickmill.storage.store import Manifests
from tests import feed
from tests.pipeline import run_stages

ALL = (*feed.FEATURES, feed.LABELS, *feed.MEASURED)


@pytest.fixture
def frame():
    frame = feed.feed(4000)
    return frame.assign(seen=["|".join(map(str, each)) for each in frame.seen])


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("w", -1, "cannot be negative"),
        ("w", None, "weight is missing"),
        ("w", float("inf"), "not a number"),
        ("long", -1, "must be 0, 1 or missing"),
        ("bought", 2, "must be 0, 1 or missing"),
    ],
)
def test_a_bad_value_is_a_bad_row(tmp_path, frame, column, value, reason):
    frame.loc[7, column] = value
    frame.to_csv(log := tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match=f"line 9, column {column}: .*{reason}"):
        run_stages(tmp_path / "store", log, *ALL, until="preprocess")


@pytest.mark.parametrize("column", ["long", "w", "user"])
def test_an_absent_column_must_be_optional(tmp_path, frame, column):
    frame.drop(columns=column).to_csv(log := tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match=f"column {column}: the file has no such column"):
        run_stages(tmp_path / "store", log, *ALL, until="preprocess")
    optional = f'data.optional_columns=["{column}"]'
    outputs = run_stages(tmp_path / "store", log, *ALL, optional, until="preprocess")
    assert outputs["preprocess"].manifest["rows"] == len(frame)


def test_every_form_gives_the_same_rows_and_a_shared_table_the_same_indices(tmp_path, frame):
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "log.parquet")
    found = []
    for log in sorted(tmp_path.glob("log.*")):
        outputs = run_stages(tmp_path / "store", log, *ALL, *feed.SHARED, until="features")
        manifests = Manifests.of(outputs)
        rows = Rows.concatenate([*RowSet.of(manifests, "train").batches(999)])
        extras = {name: values.tolist() for name, values in rows.extras.items()}
        found.append((extras, manifests.features.schema.segment_values))
    assert found[0] == found[1] == found[2]
    assert found[0][0]["bought"] == frame.bought.fillna(-1)[:3200].tolist()
    # The ids from 40 on are only in histories. The others have one index wherever they stand.
    assert manifests.features.tables["item"] == 51
    indices = load_encoder(outputs["features"].path).ids(torch.tensor(rows.ids)).numpy()
    items, seen = (dict(zip(rows.ids[:, n], indices[:, n], strict=True)) for n in (0, 2))
    assert items.items() < seen.items()


@pytest.mark.parametrize(("kind", "power"), [("mean", 1), ("sqrt", 0.5)])
def test_a_list_is_divided_by_its_length(tmp_path, frame, kind, power):
    frame.to_csv(log := tmp_path / "log.csv", index=False)
    pooling = f'features.pooling={{seen="{kind}"}}'
    outputs = run_stages(tmp_path / "store", log, *feed.FEATURES, pooling, until="features")
    ids = torch.tensor([[5, 5, 1, 2, 3, -1], [5, 5, -1, -1, -1, -1]])
    pooled = load_encoder(outputs["features"].path).averaging(torch.ones(2, 4, 1), ids)
    assert pooled.flatten().tolist() == pytest.approx([1, 1, 3**-power, 1, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('data.other_labels=["item"]', "'item' is named twice"),
        ("data.weight=click", "'click' is named twice"),
        ("data.group=seen", "one value to a row"),
        ("train.label_weights.lng=2", "not in data.other_labels"),
        ("features.pooling.item=mean", "not in data.lists"),
        ("features.shared_tables.seen=age", "names 'age'"),
        ("features.shared_tables.seen=seen", "none of its own"),
        ("model.params.width=3", "model of your own"),
    ],
)
def test_a_wrong_name_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe(settings=[*feed.FEATURES, setting])


def test_init_suggests_labels_the_group_and_segments(tmp_path, frame):
    frame = frame.rename(columns={"long": "is_like", "user": "user_id"})
    frame.to_csv(log := tmp_path / "log.csv", index=False)
    text = draft_recipe(str(log), str(tmp_path), DataConfig()).text
    for key in ("other_labels", "group", "segments"):
        text = text.replace(f"# {key} = ", f"{key} = ")
    (recipe := tmp_path / "recipe.toml").write_text(text)
    data = load_recipe(str(recipe)).data
    assert (data.other_labels, data.group) == (["is_like", "bought"], "user_id")
    assert data.segments == ["tab"]
