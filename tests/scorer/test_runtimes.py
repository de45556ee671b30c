"""A trained model in the places that a serving team would run it, none of which has clickmill."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.pipeline import run_stages

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

READ_ROWS = """
import sys
sys.modules.update(dict.fromkeys(["clickmill", *sys.argv[2:]]))
import numpy

rows = [line.rstrip("\\n").split("\\t") for line in sys.stdin]
dense = numpy.float32([[float(f or "nan") for f in row[1:14]] for row in rows])
ids = numpy.int64([[int(f, 16) if f else -1 for f in row[14:]] for row in rows])
"""
ONNXRUNTIME = """
import onnxruntime
onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx")
print(*session.run(["probability"], {"dense": dense, "ids": ids})[0])
"""
PT2 = """
import torch
model = torch.export.load(sys.argv[1] + "/model.pt2").module()
print(*model(torch.tensor(dense), torch.tensor(ids)).tolist())
"""


@pytest.fixture(scope="module")
def outputs(trained, trained_store, clicks):
    settings = ("quantize.precision=auto", 'export.formats=["onnx", "pt2"]')
    return run_stages(trained_store, clicks, *settings)


@pytest.fixture(scope="module")
def lines(clicks):
    return "".join(clicks.read_text().splitlines(keepends=True)[-500:])


def inputs(lines):
    rows = [line.split("\t") for line in lines.splitlines()]
    dense = torch.tensor([[float(field or "nan") for field in row[1:14]] for row in rows])
    return dense, torch.tensor([[int(f, 16) if f else -1 for f in row[14:]] for row in rows])


def scores_from(lines, *command, **environment):
    run = {"input": lines, "text": True, "env": os.environ | environment, "check": True}
    return np.float32(subprocess.run(command, stdout=subprocess.PIPE, **run).stdout.split())


def assert_same(scores, export, lines):
    gaps = np.abs(scores - torch.jit.load(f"{export}/model.pt")(*inputs(lines)).numpy())
    # int8 layers may round the other way for the odd row.
    assert gaps.max() < 0.01
    assert np.quantile(gaps, 0.95) < 1e-6


@pytest.mark.long
def test_cpp_prints_the_same_scores(outputs, trained, lines, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("there is no C++ compiler")
    root, program = Path(torch.__file__).parent, tmp_path / "score"
    source, libraries = Path(__file__).with_name("score.cpp"), ("-ltorch_cpu", "-lc10")
    places = (f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib")
    subprocess.run(["g++", "-std=c++20", source, *places, *libraries, "-o", program], check=True)
    for export in (trained["export"].path, outputs["export"].path):
        assert_same(scores_from(lines, program, f"{export}/model.pt"), export, lines)
    older = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert_same(scores_from(lines, program, f"{export}/model.pt", **older), export, lines)


@pytest.mark.parametrize(
    ("script", "absent"),
    [(ONNXRUNTIME, ["torch"]), (PT2, ["torchrec", "fbgemm_gpu"])],
    ids=["onnxruntime", "pt2"],
)
def test_a_bare_runtime_prints_the_same_scores(outputs, lines, script, absent):
    export = outputs["export"].path
    command = (sys.executable, "-I", "-c", READ_ROWS + script, export, *absent)
    assert_same(scores_from(lines, *command), export, lines)


def test_auto_takes_the_smallest_candidate_that_passes(outputs, trained):
    manifest = outputs["quantize"].manifest
    passing = [each for each in manifest["candidates"] if each["auc_loss"] <= 0.0008]
    assert min(passing, key=lambda each: each["weight_bytes"])["chosen"]
    assert passing[0]["auc_loss"] == pytest.approx(manifest["auc_loss"], abs=2e-5)
    assert manifest["dense_precision"] == "int8"
    assert manifest["table_bytes"] < trained["quantize"].manifest["table_bytes"]
