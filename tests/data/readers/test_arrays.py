import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.readers import columnar
from clickmill.data.readers.reader import open_log
from clickmill.data.shards.blocks import to_rows
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import CRITEO
from clickmill.scorer.scorer import Scorer
from clickmill.serving.predict import predict_files
from tests.data.converted import MULTI_HOT_SIZES, convert
from tests.data.logs import preprocess, table_of
from tests.pipeline import run_stages

pytestmark = pytest.mark.filterwarnings("ignore:Local function is not supported")
DAYS = (3000, 1001)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return convert(tmp_path_factory.mktemp("converted"), DAYS)


@pytest.fixture
def npy(converted, tmp_path):
    return shutil.copytree(converted / "npy", tmp_path / "npy")


def stacked(folder, suffix):
    return np.concatenate([np.load(folder / f"day_{day}_{suffix}.npy") for day in range(len(DAYS))])


def read_back(store, folder):
    (batch,) = table_of(preprocess(store, folder)).combine_chunks().to_batches()
    return to_rows(batch, load_recipe(None, [str(folder)]).data.columns, np.arange(len(batch)))


@pytest.mark.parametrize(("kind", "ids"), [("npy", "sparse"), ("contiguous", "sparse_contig_freq")])
def test_shards_hold_the_values_of_the_files(tmp_path, converted, kind, ids):
    rows = read_back(tmp_path, converted / kind)
    np.testing.assert_array_equal(rows.labels, stacked(converted / kind, "labels")[:, 0])
    np.testing.assert_array_equal(rows.dense, stacked(converted / kind, "dense"))
    np.testing.assert_array_equal(rows.ids, stacked(converted / kind, ids))


def test_ids_that_an_older_converter_wrapped_to_int32_are_the_same_ids(tmp_path, npy):
    ids = stacked(npy, "sparse")
    assert ids.max() >= 2**31
    for file in npy.glob("*_sparse.npy"):
        np.save(file, np.load(file).astype(">i4"))
    np.testing.assert_array_equal(read_back(tmp_path / "store", npy).ids, ids)


def test_any_of_a_days_files_names_the_day_and_each_is_part_of_its_content(tmp_path, npy):
    def parsed(data):
        return [file["parsed"] for file in preprocess(tmp_path / "store", data).manifest["files"]]

    assert parsed(npy / "day_1_dense.npy") == [True]
    assert parsed(npy / "*") == [True, False]
    np.save(npy / "day_1_labels.npy", 1 - np.load(npy / "day_1_labels.npy"))
    assert parsed(npy) == [False, True]


def test_pieces_join_up(converted, monkeypatch):
    monkeypatch.setattr(columnar, "PIECE_ROWS", 70)
    path = str(converted / "multi_hot" / "day_1_sparse_multi_hot.npz")
    config = load_recipe(None, [path]).data
    with open_log(path, path, config, config.columns, training=True) as log:
        pieces = [piece for piece, _ in log.pieces]
    assert len(pieces) > 1
    assert pa.Table.from_batches(pieces)["C4"].to_pylist() == np.load(path)["3"].tolist()


def resave(change):
    return lambda file: np.save(file, change(np.load(file)))


def put(value):
    def change(values):
        values[4, -1] = value
        return values

    return resave(change)


@pytest.mark.parametrize(
    ("part", "spoil", "message"),
    [
        ("labels", lambda file: file.unlink(), "needs day_1_labels.npy beside it"),
        ("sparse", lambda file: file.unlink(), "day_1_sparse.npy is gone"),
        ("dense", resave(lambda values: values[1:]), "has 1,000 rows and .* has 1,001"),
        ("dense", resave(lambda values: values[:, 1:]), "write 13 floats to a row"),
        ("sparse", resave(lambda values: values.astype(object)), "holds object"),
        ("sparse", resave(np.asfortranarray), "in Fortran order"),
        ("dense", lambda file: file.write_bytes(file.read_bytes()[:-4]), "cut-off or damaged"),
        ("dense", lambda file: file.write_text("1,2,3"), "cut-off or damaged"),
        ("dense", put(-np.inf), "row 5, column I13: a value is infinite"),
        ("sparse", put(2**32), "row 5, column C26: an id has more than 32 bits"),
        ("labels", resave(lambda values: values * 0 - 1), "day_1_sparse.npy has no labels"),
        ("labels", lambda file: shutil.copy(file, file.with_name("all.npy")), "is a NumPy file"),
        ("labels", put(-1), "row 5, column label"),
        ("labels", lambda file: file.with_name("day_2").write_text("1\t2\n"), "Give the raw logs"),
    ],
)
def test_bad_files_are_named(tmp_path, npy, part, spoil, message):
    spoil(npy / f"day_1_{part}.npy")
    with pytest.raises(UserError, match=message):
        preprocess(tmp_path / "store", npy)


@pytest.mark.long
def test_the_export_takes_the_values_of_the_files_and_refuses_raw_logs(tmp_path, converted):
    import torch

    folder, out = converted / "multi_hot", tmp_path / "scores.csv"
    settings = ("data.split=last_day", "launch.device=cpu", "quantize.precision=fp32")
    outputs = run_stages(tmp_path / "store", folder, *settings)
    assert outputs["features"].manifest["rows"] == {"train": 3000, "val": 501, "test": 500}
    export = outputs["export"].path
    with open(f"{export}/inputs.json") as file:
        inputs = json.load(file)
    assert (inputs["ids"]["hash"], [each["slots"] for each in inputs["ids"]["lists"]]) == (
        "torchrec",
        MULTI_HOT_SIZES,
    )

    dense, bags = (
        np.load(folder / "day_1_dense.npy"),
        np.load(folder / "day_1_sparse_multi_hot.npz"),
    )
    bags = [bags[str(column)] for column in range(26)]
    model = torch.jit.load(f"{export}/model.pt")
    expected = model(torch.tensor(dense), torch.tensor(np.hstack(bags)).long()).detach().numpy()
    predict_files(export, [str(folder / "day_1*")], str(out), Events())
    np.testing.assert_allclose(np.loadtxt(out, skiprows=1), expected, atol=1e-6)
    table = pa.table([*dense.T, *(bag.tolist() for bag in bags)], names=CRITEO.features)
    np.testing.assert_allclose(Scorer(export).predict(table), expected, atol=1e-6)

    for other, message in (("raw", "not one of TorchRec's NumPy files"), ("npy", "is one-hot")):
        with pytest.raises(UserError, match=message):
            predict_files(export, [str(converted / other)], str(out), Events())
