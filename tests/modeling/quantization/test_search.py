"""A model that int4 really damages: one table holds its signal beside a far larger constant."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.untrained import write_tables, write_untrained
from clickmill.config.export import QuantizeConfig
from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import GateError, UserError
from clickmill.core.events import Events
from clickmill.modeling.checkpoints.index import write_index
from clickmill.modeling.checkpoints.tensors import Checkpoint, TablePart
from clickmill.modeling.evaluation.measuring import LabelledRows, scores_of
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.quantization import stage
from clickmill.modeling.quantization.gate import list_mixtures
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

SIZES = {"delicate": 200, "sturdy": 2000}
SUM = """
from torch import Tensor, nn

class Sum(nn.Module):
    def __init__(self, config, numbers: int, tables: int) -> None:
        super().__init__()

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        return embeddings[:, 0, 0] + 0.2 * embeddings[:, 1, 0] - 1
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("delicate"))
    model = {"import_path": "sum.py:Sum", "source_code": SUM, "embedding_dim": 16}
    encoder = {"hash_moduli": np.array([*SIZES.values()]) - 1, "list_slots": np.empty(0, np.int64)}
    encoder |= dict.fromkeys(("mean", "scale"), np.ones(1, np.float32))
    schema = Schema.of("click", ("x",), (*SIZES,))
    index = write_untrained(folder, parse_recipe({"model": model}), schema, encoder, SIZES).index
    weights = [torch.randn(size, 16) for size in SIZES.values()]
    weights[0][:, -1] = 40
    parts = [TablePart(name, n, 0, 0, weights[n], None) for n, name in enumerate(SIZES)]
    write_index(folder, replace(index, chunks=tuple(write_tables(folder, parts))))
    return Checkpoint.open(folder)


@pytest.fixture(scope="module")
def val(checkpoint):
    random = np.random.default_rng(0)
    dense, ids = np.zeros((20_000, 1), np.float32), random.integers(10**6, size=(20_000, 2))
    labels = random.random(len(ids)) < scores_of(load_model(checkpoint))(dense, ids)
    return LabelledRows(lambda: [Rows(labels.astype(np.int8), dense, ids)])


@pytest.fixture
def quantize(checkpoint, val, tmp_path):
    def run(val=val, **settings):
        config = QuantizeConfig(**settings)
        return stage.quantize_checkpoint(checkpoint, config, str(tmp_path), val, Events())

    return run


def test_the_gate_stops_int4(quantize):
    with pytest.raises(GateError, match=r"int4 tables.*costs 0\.0\d+ of validation AUC"):
        quantize(precision="int4")
    with pytest.raises(GateError, match=r"more than quantize\.max_calibration_shift = 0\.0001"):
        quantize(precision="int4", max_auc_loss=1, max_calibration_shift=1e-4)


def test_auto_spends_bytes_only_where_they_matter(quantize):
    result = quantize(precision="auto")
    assert result.precision == "mixed"
    assert result.tables == {"delicate": "int8", "sturdy": "int4"}
    assert result.auc_loss <= 0.0008
    assert quantize(precision="auto", max_auc_loss=1, max_calibration_shift=1).precision == "int4"
    strict = quantize(precision="auto", max_auc_loss=1, max_calibration_shift=1e-5)
    assert abs(strict.calibration_shift) <= 1e-5
    assert strict.table_bytes > result.table_bytes


def test_the_gate_overrules_a_sample_that_misleads(quantize, monkeypatch, val):
    # In these first rows each table reads one row throughout, so int4 costs no AUC.
    (rows,) = val.batches()
    first = Rows(rows.labels[:2000], rows.dense[:2000], rows.ids[:2000] * 0)
    monkeypatch.setattr(stage, "SAMPLE_ROWS", len(first))
    result = quantize(
        LabelledRows(lambda: [first, rows]), precision="auto", max_calibration_shift=9
    )
    smallest = result.candidates[0]
    assert (smallest["tables"], smallest["passes"]) == ("int4", False)
    assert smallest["auc_loss"] <= 0.0008
    assert result.auc_loss <= 0.0008


def test_a_few_clicks_neither_fail_the_gate_nor_choose_the_smallest_tables(quantize, val):
    (rows,) = val.batches()
    few = LabelledRows(lambda: [rows[(rows.labels == 0) | (np.cumsum(rows.labels) <= 5)]])
    assert quantize(few, precision="int4", max_calibration_shift=1).auc_loss != 0
    assert quantize(few, precision="auto", max_calibration_shift=1).precision == "int8"
    with pytest.raises(GateError, match="max_calibration_shift"):
        quantize(few, precision="int4", max_calibration_shift=1e-4)


def test_without_rows_there_is_no_gate_and_no_search(quantize):
    assert quantize(None, precision="int4").auc_loss is None
    with pytest.raises(UserError, match="needs labelled rows"):
        quantize(None, precision="auto")


@pytest.mark.parametrize("asked", ["int8", "bf16"])
def test_dense_layers_that_stay_fp32_are_said_to(checkpoint, val, tmp_path, asked):
    heard, config = [], QuantizeConfig(dense_precision=asked)
    events = Events(listener=heard.append)
    result = stage.quantize_checkpoint(checkpoint, config, str(tmp_path), val, events)
    assert result.dense_precision == "fp32"
    assert any("stay fp32" in event.get("message", "") for event in heard)


def test_mixtures_buy_the_most_for_their_bytes():
    sensitivity = np.array([[8.0, 0.1, 0], [8, 0.1, 0], [1, 0.9, 0]])
    costs = np.array([[1, 2, 8], [100, 200, 800], [5, 6, 4]])
    assert list_mixtures(sensitivity, costs)[:3] == [(0, 0, 2), (1, 1, 2), (2, 1, 2)]
