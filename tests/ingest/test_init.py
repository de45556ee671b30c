import tomllib
import zipfile

import numpy as np
import pandas as pd
import pytest

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.core.schema import CRITEO, Schema
from clickmill.ingest.init import draft_recipe
from clickmill.runtime.recipes import load_recipe
from tests.ingest.logs import read
from tests.ingest.shop import as_csv, shop_rows

SHOP = Schema.of("clicked", ("цена",), ("都市", "shop.id"), (("étiquettes", 4),))


@pytest.fixture(scope="module")
def frame():
    return shop_rows(600)[0]


def drafted(path, **given):
    draft = draft_recipe(str(path), str(path.parent), DataConfig(**given))
    (path.parent / "recipe.toml").write_text(draft.text)
    return load_recipe(str(path.parent / "recipe.toml")).data, draft.warnings


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, path: path.write_text(as_csv(frame)),
        lambda frame, path: path.write_text("Shop\n\n" + as_csv(frame, ",", sep="\t"), "utf-16"),
        lambda frame, path: path.write_text(as_csv(frame, sep=";", decimal=",", float_format="%g")),
        lambda frame, path: frame.to_csv(path, index=False, compression="gzip"),
    ],
    ids=["csv", "tsv", "european", "brackets"],
)
def test_any_form_gives_a_recipe_that_reads_the_same_rows(tmp_path, frame, write):
    frame.to_parquet(tmp_path / "parquet")
    write(frame, tmp_path / "text")
    rows = []
    for path in (tmp_path / "parquet", tmp_path / "text"):
        config, warnings = drafted(path)
        assert (config.columns, config.id_column, config.paths) == (SHOP, "request", [str(path)])
        assert "seconds on page alone gives the label away" in warnings[-1]
        rows.append(read(path, **config.model_dump()))
    assert rows[0] == rows[1]


def test_leaks_are_flagged_and_strong_or_unique_columns_are_not(tmp_path):
    frame, logits = shop_rows(2000)
    clicked, noise = frame["clicked"], np.random.default_rng(1).random(2000)
    table = {
        "click": clicked,
        "strong": logits,
        "user": [f"u{number // 2}" for number in range(2000)],
        "cost": noise - clicked,
        "outcome": np.where(clicked, "bought", "left"),
        "order": [f"o{number}" if click else "" for number, click in enumerate(clicked)],
    }
    pd.DataFrame(table).to_csv(tmp_path / "day", index=False)
    config, warnings = drafted(tmp_path / "day")
    assert [warning.split()[1] for warning in warnings] == ["cost", "outcome", "order"]
    assert (config.numbers, config.categories) == (["strong"], ["user"])


def test_criteo_s_columns_need_no_list(tmp_path, clicks):
    with zipfile.ZipFile(tmp_path / "day", "w") as archive:
        archive.writestr("test.txt", "")
        archive.writestr("train.txt", "".join(clicks.read_text().splitlines(True)[:500]))
    config, warnings = drafted(tmp_path / "day")
    assert (config.columns, warnings) == (CRITEO, [])


def test_an_unclear_label_is_asked_for_and_a_missing_header_made_up(tmp_path):
    (path := tmp_path / "day").write_text("1,0,a,2.5\n0,1,b,3\n")
    with pytest.raises(UserError, match="Choose one with --label: column_1, column_2"):
        drafted(path)
    config, _ = drafted(path, label="column_2")
    assert [row[:3] for row in read(path, **config.model_dump())] == [[0, 1, 2.5], [1, 0, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,a,click\nx,y,1\n", "columns 1 and 2 are both 'a'"),
        ("Shop,of,the,week\nclick,a,b,c,d\n0,1,2,3,4\n1,1,2,3,4\n", "data.skip_lines = 1"),
        ("click\n0\n1\n", "has only one column"),
    ],
)
def test_a_layout_that_a_run_would_refuse_gets_no_recipe(tmp_path, text, message):
    (tmp_path / "day").write_text(text)
    with pytest.raises(UserError, match=message):
        drafted(tmp_path / "day")


def test_names_stay_text(tmp_path):
    names = ['a"] # \\', "b\n[launch]\nnodes = 9", "c\nseed = 1"]
    table = {"label": [0, 1], names[0]: [1.5, 2], names[1]: [["x"], []], names[2]: [None, None]}
    pd.DataFrame(table).to_parquet(path := tmp_path / "x\nseed = 2")
    config, _ = drafted(path)
    assert (config.numbers, [*config.lists], config.paths) == ([names[0]], [names[1]], [str(path)])
    assert not {"launch", "seed"} & {*tomllib.loads((tmp_path / "recipe.toml").read_text())}
