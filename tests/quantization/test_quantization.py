import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.errors import GateError
from clickmill.quantization import tables
from clickmill.quantization.packing import pack
from clickmill.quantization.rowwise import from_int8, to_int8
from clickmill.store import Store
from tests.pipeline import run_stages


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 99), st.integers(1, 130), st.sampled_from([0, 1e-6, 0.01, 100]))
def test_int8_is_within_half_a_step(seed, dim, scale):
    weight = torch.randn(20, dim, generator=torch.Generator().manual_seed(seed)) * scale
    step = (weight.amax(1, keepdim=True) - weight.amin(1, keepdim=True)) / 255
    assert ((from_int8(*to_int8(weight)) - weight).abs() <= step * 0.5001).all()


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
    monkeypatch.setattr(tables, "pack", lambda weight, form: pack(weight.roll(1, 0), form))
    before = len([*Store(str(trained_store)).outputs("quantize")])
    with pytest.raises(GateError, match=r"more than quantize.max_auc_loss = 0.001"):
        run_stages(trained_store, clicks, "quantize.max_auc_loss=0.001")
    assert len([*Store(str(trained_store)).outputs("quantize")]) == before
