"""Every kind of model, in every precision and format, on small models with random weights."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.untrained import write_untrained
from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import GateError, UserError
from clickmill.core.events import Events
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.trained import CheckpointSample, load_model
from clickmill.modeling.export import onnx, stage
from clickmill.modeling.export.model_files import TORCHSCRIPT
from clickmill.modeling.export.parity import TOLERANCES, synthetic_rows
from clickmill.modeling.export.stage import export_checkpoint, get_format
from clickmill.modeling.features.vocabulary import Vocabulary, build_lookup
from clickmill.modeling.networks import MODELS
from clickmill.modeling.quantization.dense_layers import Int8Linear, calibrate
from clickmill.modeling.quantization.packing import PRECISIONS
from clickmill.modeling.quantization.quantized_model import Precisions, write_quantized
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import Schema, TableSpec
from clickmill.scorer.scorer import Scorer

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

SCHEMA = Schema.of("click", ("x", "y", "z"), ("a", "b", "c", "d"), (("tags", 3),))
DIM, IDS = 9, 40
MIXED = (*PRECISIONS, *reversed(PRECISIONS))
CUSTOM = """
import torch
from torch import Tensor, nn

class Mine(nn.Module):
    def __init__(self, config, numbers: int, tables: int) -> None:
        super().__init__()
        self.widen = nn.Linear(config.embedding_dim, 64)
        self.each_token = nn.Linear(64, 64, bias=False)
        self.never_called = nn.Linear(64, 32)
        self.last = nn.Linear(32 + numbers, 1)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        hidden = self.each_token(self.widen(embeddings)).relu().sum(1) @ self.each_token.weight
        hidden = nn.functional.linear(hidden, self.never_called.weight, self.never_called.bias)
        return self.last(torch.cat([dense, hidden], dim=1)).squeeze(1)
"""


def untrained(folder, kind, source=CUSTOM, multi_hot=True):
    model = {"kind": kind, "embedding_dim": DIM, "top_layers": [64, 32], "transformer_layers": 1}
    model |= dict.fromkeys(("projection_layers_1", "projection_layers_2"), (4 * DIM,))
    if kind == "custom":
        model |= {"import_path": "mine.py:Mine", "source_code": source}
    random = np.random.default_rng(0)
    known = [np.sort(random.integers(2**63, size=IDS)) for _ in SCHEMA.slots]
    encoder = build_lookup([Vocabulary(ids, np.arange(1, IDS + 1)) for ids in known]) | {
        "list_slots": np.array([3]),
        "mean": np.ones(3, np.float32),
        "scale": np.ones(3, np.float32),
        "boundaries": np.float32([[0, 2, 9]] * 3),
        "multi_hot_rows": np.full(5, IDS + 1),
        "multi_hot_sizes": np.array([1, 3, 1, 2]),
        "multi_hot_pareto": np.array([True]),
    }
    encoder = {k: v for k, v in encoder.items() if multi_hot or not k.startswith("multi_hot")}
    tables = dict.fromkeys(SCHEMA.slots, IDS + 1) | dict.fromkeys(SCHEMA.dense, 5)
    recipe = parse_recipe({"model": model})
    return write_untrained(f"{folder}/checkpoint", recipe, SCHEMA, encoder, tables, spread=0.4)


def export(folder, checkpoint, plan, *formats):
    sample = CheckpointSample.read(checkpoint, synthetic_rows(checkpoint, 2000))
    peaks = calibrate(sample.model.network, sample.scores)
    write_quantized(checkpoint, plan, peaks, f"{folder}/quantized", Events())
    recipe = parse_recipe({"export": {"formats": formats}})
    out = f"{folder}/export"
    return export_checkpoint(checkpoint, f"{folder}/quantized", recipe, out, None, Events())


def cases():
    quick = {(kind, "int8" if kind == "custom" else "fp32") for kind in MODELS} | {("dcn", "bf16")}
    for kind in MODELS:
        for dense in TOLERANCES:
            marks = () if (kind, dense) in quick else pytest.mark.long
            yield pytest.param(
                kind, Precisions(MIXED, dense), marks=marks, id=f"{kind}-mixed-{dense}"
            )
    for each in PRECISIONS:
        plan = Precisions((each,) * len(MIXED), "fp32")
        yield pytest.param("dlrm", plan, marks=pytest.mark.long, id=f"dlrm-{each}-fp32")


@pytest.mark.parametrize(("kind", "plan"), [*cases()])
def test_each_format_agrees_with_torchscript(tmp_path, kind, plan):
    checkpoint = untrained(tmp_path, kind)
    formats = ["pt2", "torchrec"] + ["onnx"] * (plan.dense != "bf16")
    export(tmp_path, checkpoint, plan, *formats)
    rows = synthetic_rows(checkpoint, 5000)
    rows.dense[1], rows.ids[1], rows.ids[2], rows.dense[3] = np.nan, -1, 2**63 - 1, (-1, 0, 3e38)
    expected = TORCHSCRIPT.load(f"{tmp_path}/export/model.pt")(rows.dense, rows.ids)

    exact = scores_of(load_model(checkpoint))(rows.dense, rows.ids)
    assert np.abs(expected - exact).mean() < 0.1 * exact.std()
    for name in ("torchscript", *formats):
        form = get_format(name)
        score = form.load(f"{tmp_path}/export/{form.file}")
        for size in (0, 1, 5000):
            scores = score(rows.dense[:size], rows.ids[:size])
            assert (scores.shape, scores.dtype) == ((size,), np.float32)
            assert np.abs(scores - expected[:size]).max(initial=0) <= TOLERANCES[plan.dense][0]
        assert np.abs(scores - expected).mean() <= TOLERANCES[plan.dense][1]


@pytest.mark.parametrize("shape", [(500, 432), (20, 7, 64), (0, 64)])
def test_an_int8_layer_gives_the_bits_of_the_integer_product(shape):
    torch.manual_seed(0)
    inputs = torch.randn(shape)
    layer = Int8Linear(torch.nn.Linear(shape[-1], 32), torch.full(shape[-1:], 2.0))
    levels = (inputs * layer.scale).round().clamp(-128, 127).long()
    expected = (levels @ layer.codes.long()).float() * layer.step + layer.bias
    assert torch.equal(layer(inputs), expected)
    assert torch.equal(torch.jit.script(layer)(inputs), expected)


@pytest.mark.parametrize("dense", TOLERANCES)
def test_torchscript_leaves_no_tensor_behind_on_another_device(tmp_path, dense):
    export(tmp_path, untrained(tmp_path, "dcn"), Precisions(MIXED, dense), "torchscript")
    model = torch.jit.load(f"{tmp_path}/export/model.pt")
    # What .to() moves. It takes a scripted model's parameters to CUDA, but not to this device.
    for module in model.modules():
        for name, tensor in (*module.named_buffers("", False), *module.named_parameters("", False)):
            setattr(module, name, tensor.to("meta"))
    scores = model(torch.empty(5, 3, device="meta"), torch.empty(5, 7, device="meta").long())
    assert (scores.shape, scores.is_meta) == ((5,), True)


def test_a_checkpoint_describes_its_columns_and_tables(tmp_path):
    checkpoint = untrained(tmp_path, "dcn")
    assert checkpoint.schema == SCHEMA
    assert checkpoint.tables[4:6] == (
        TableSpec("tags", IDS + 1, DIM, ("tags",), lookups=3),
        TableSpec("x", 5, DIM, ("x",)),
    )


def test_the_folder_s_examples_hold(tmp_path):
    result = export(tmp_path, untrained(tmp_path, "dcn"), Precisions(MIXED, "fp32"), "torchscript")
    folder = tmp_path / "export"
    assert sorted(str(p.relative_to(folder)) for p in folder.rglob("*.*")) == sorted(result.files)
    inputs = json.loads((folder / "inputs.json").read_text())
    assert inputs["formats"]["torchscript"]["checked_with"]["torch"] in torch.__version__
    assert inputs["ids"]["lists"] == [{"name": "tags", "first_slot": 4, "slots": 3}]
    examples = json.loads((folder / "examples.json").read_text())["examples"]
    raw, dense, ids, expected = zip(*(each.values() for each in examples), strict=True)
    scorer = Scorer(folder)
    assert scorer.predict(pa.Table.from_pylist(raw)) == pytest.approx(expected, abs=1e-6)
    assert scorer.score(np.float32(dense), np.int64(ids)) == pytest.approx(expected, abs=1e-6)

    hashed = 0xCBF29CE484222325
    for byte in raw[0]["a"].encode():
        hashed = (hashed ^ byte) * 0x100000001B3 % 2**64
    assert ids[0][0] == hashed % 2**63


def test_a_file_that_fails_parity_is_not_published(tmp_path, monkeypatch):
    wrong = replace(TORCHSCRIPT, load=lambda path: lambda dense, ids: np.zeros(len(ids)))
    monkeypatch.setattr(stage, "TORCHSCRIPT", wrong)
    with pytest.raises(GateError, match="Nothing was published"):
        export(tmp_path, untrained(tmp_path, "dcn"), Precisions(MIXED, "fp32"), "torchscript")
    assert [*(tmp_path / "export").iterdir()] == []


def test_a_custom_model_that_a_format_cannot_hold_is_named(tmp_path):
    branch = (
        "if bool(dense.sum() > 1e9):\n            dense = dense * 1.0\n        return self.last"
    )
    checkpoint = untrained(tmp_path, "custom", CUSTOM.replace("return self.last", branch))
    with pytest.raises(UserError, match=r"mine\.py:Mine cannot be exported as pt2"):
        export(tmp_path, checkpoint, Precisions(MIXED, "fp32"), "pt2")


def test_a_large_onnx_model_uses_external_data(tmp_path, monkeypatch):
    checkpoint = untrained(tmp_path, "custom")
    monkeypatch.setattr(onnx, "MOST_INLINE_BYTES", 1000)
    result = export(tmp_path, checkpoint, Precisions(("int8",) * len(MIXED), "fp32"), "onnx")
    assert result.formats["onnx"]["files"] == ["model.onnx", "model.onnx.data"]
    moved, rows = (
        Path(shutil.move(tmp_path / "export", tmp_path / "moved")),
        synthetic_rows(checkpoint, 9),
    )
    expected = Scorer(moved).score(rows.dense, rows.ids)
    assert onnx.load(f"{moved}/model.onnx")(rows.dense, rows.ids) == pytest.approx(
        expected, abs=1e-5
    )


def test_the_recipe_refuses_what_cannot_be_exported(monkeypatch):
    with pytest.raises(UserError, match=r"onnxruntime cannot run quantize\.dense_precision = bf16"):
        load_recipe(settings=['export.formats=["onnx"]', "quantize.dense_precision=bf16"])
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match=r"needs the package onnxscript.*onnx extra"):
        load_recipe(settings=['export.formats=["onnx"]'])
