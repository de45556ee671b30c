import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.untrained import write_untrained
from clickmill import storage
from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import GateError
from clickmill.core.events import Events
from clickmill.modeling.checkpoints.tensors import from_int8, to_int8
from clickmill.modeling.quantization import quantized_model
from clickmill.modeling.quantization.packing import pack, row_bytes, unpacker
from clickmill.schema.columns import Schema
from clickmill.storage.store import Store
from tests.pipeline import run_stages


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 99), st.integers(1, 130), st.sampled_from([0, 1e-6, 0.01, 100]))
def test_int8_is_within_half_a_step(seed, dim, scale):
    weight = torch.randn(20, dim, generator=torch.Generator().manual_seed(seed)) * scale
    step = (weight.amax(1, keepdim=True) - weight.amin(1, keepdim=True)) / 255
    assert ((from_int8(**to_int8(weight)) - weight).abs() <= step * 0.5001).all()


@pytest.mark.parametrize(
    ("form", "digest"),
    [("compact", "ce7b4c4623f90807"), ("int8", "73485f7f52f02d58"), ("int4", "d112ac0a8945cc05")],
)
def test_packed_rows_have_the_bytes_of_release_0_1_0(form, digest):
    values = (np.arange(40 * 9) ** 3 % 1009 - 500).reshape(40, 9)
    scales = np.repeat([0, 1e-44, 1e-12, 1e-9, 1e-7, 1e-4, 1, 1e3], 5)[:, None]
    weight = torch.tensor(np.float32(np.vstack([values * scales, values * scales + 0.3])))
    packed = to_int8(weight) if form == "compact" else pack(weight, form)
    content = packed["codes"].numpy().tobytes() + packed["ranges"].numpy().tobytes()
    assert xxhash.xxh3_64_hexdigest(content) == digest


def test_int8_tables_are_small(trained):
    manifest = trained["quantize"].manifest
    assert manifest["table_bytes"] / manifest["fp32_table_bytes"] == 20 / 64


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-4)])
def test_another_precision_redoes_only_what_follows(
    trained, trained_store, clicks, precision, tolerance
):
    outputs = run_stages(trained_store, clicks, f"quantize.precision={precision}")
    assert [name for name, output in outputs.items() if not output.reused] == ["quantize", "export"]
    exact = trained["evaluate"].manifest["test"]["auc"]
    assert outputs["export"].manifest["test"]["auc"] == pytest.approx(exact, abs=tolerance)


def test_the_gate_stops_tables_that_lose_accuracy(trained, trained_store, clicks, monkeypatch):
    monkeypatch.setattr(quantized_model, "pack", lambda weight, form: pack(weight.roll(1, 0), form))
    before = len([*Store(str(trained_store)).outputs("quantize")])
    with pytest.raises(GateError, match=r"more than quantize.max_auc_loss = 0.001"):
        run_stages(trained_store, clicks, "quantize.max_auc_loss=0.001")
    assert len([*Store(str(trained_store)).outputs("quantize")]) == before


def round_trip(weight, precision):
    return unpacker(precision, pack(weight, precision), weight.shape[1])(torch.arange(len(weight)))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 99), st.integers(1, 130), st.sampled_from([0, 1e-6, 0.01, 100]))
def test_rows_of_any_width_come_back_close(seed, dim, scale):
    weight = torch.randn(20, dim, generator=torch.Generator().manual_seed(seed)) * scale
    span, largest = weight.amax(1) - weight.amin(1), weight.abs().amax(1)
    fp16 = largest * 2**-10 + 1e-6
    limits = {
        "fp32": 0,
        "fp16": fp16,
        "int8": span / 505 + fp16 / 250 + 1e-7,
        "int4": span / 6 + fp16,
    }
    for precision, limit in limits.items():
        assert ((round_trip(weight, precision) - weight).abs().amax(1) <= limit).all()
        packed = pack(weight, precision)
        assert sum(each.nbytes for each in packed.values()) == 20 * row_bytes(precision, dim)
        alone = pack(weight[3:4], precision)
        assert all(torch.equal(alone[name], packed[name][3:4]) for name in packed)


@pytest.mark.parametrize(("dim", "int8", "int4"), [(16, 0.38, 0.19), (128, 0.27, 0.14)])
def test_sizes_on_disk(tmp_path, dim, int8, int4):
    schema, recipe = (
        Schema.of("click", ("x",), ("a",)),
        parse_recipe({"model": {"embedding_dim": dim}}),
    )
    checkpoint = write_untrained(f"{tmp_path}/checkpoint", recipe, schema, {}, {"a": 5000})
    for precision, most in (("int8", int8), ("int4", int4)):
        plan = quantized_model.Precisions((precision,), "fp32")
        quantized_model.write_quantized(checkpoint, plan, {}, f"{tmp_path}/quantized", Events())
        assert storage.size(f"{tmp_path}/quantized") <= most * 5000 * dim * 4


@pytest.mark.parametrize(("dim", "most"), [(16, 0.88), (128, 0.93)])
def test_the_searched_range_beats_torch_s_4_bit_rows(dim, most):
    weight = torch.randn(2000, dim, generator=torch.Generator().manual_seed(0))
    operators = torch.ops.quantized
    theirs = operators.embedding_bag_4bit_unpack(operators.embedding_bag_4bit_prepack(weight))
    assert (round_trip(weight, "int4") - weight).norm() < most * (theirs - weight).norm()
