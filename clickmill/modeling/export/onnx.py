"""ONNX, in standard operators."""

import logging

import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor

from clickmill.core.resources import cores
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import Score
from clickmill.modeling.export.model_files import Format, capture
from clickmill.modeling.quantization.dense_layers import Int8Linear
from clickmill.modeling.quantization.quantized_model import load_quantized
from clickmill.scorer.runtimes import INDICES, ONNX_FILE

OPSET = 18
#: Larger weights go in ``model.onnx.data``. One file can hold 2 GB, but is copied as it is read.
MOST_INLINE_BYTES = 2**26
_SCOPES = "pkg.torch.onnx.name_scopes"

onnxruntime.disable_telemetry_events()
# It warns of every operator of torchvision that it cannot offer.
logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)


def _write(checkpoint: Checkpoint, quantized: str, path: str) -> None:
    model = load_quantized(checkpoint, quantized, _OnnxInt8Linear)
    program = torch.onnx.export(
        capture(model), output_names=["probability"], opset_version=OPSET, verbose=False
    )
    assert program is not None
    graph = program.model.graph
    for value in (*graph.inputs, *graph.outputs):
        value.shape = ir.Shape(["batch", *[*(value.shape or ())][1:]])
    look_up = [n for n in graph if "'encoder.ids'" in n.metadata_props.get(_SCOPES, "")]
    if look_up:
        look_up[-1].outputs[0].name = INDICES
    for node in graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
        if node.op_type == "Gather" and {*map(_rank, node.inputs)} == {1}:
            node.op_type = "GatherElements"  # The same on vectors, and far faster in onnxruntime.
        if node.op_type == "Squeeze" and _rank(node.inputs[0]) == _rank(node.outputs[0]) != -1:
            # torch leaves an axis alone that is longer than 1, such as one of labels. ONNX fails.
            node.op_type = "Identity"
            node.resize_inputs(1)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    program.save(path, external_data=size > MOST_INLINE_BYTES)


def load(path: str, threads: int | None = None) -> Score:
    """An onnxruntime session on the CPU. Default: a thread for each core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or cores()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda dense, ids: session.run(None, {"dense": dense, "ids": ids})[0]


def _rank(value: ir.Value | None) -> int:
    return -1 if value is None or value.shape is None else len(value.shape)


class _OnnxInt8Linear(Int8Linear):
    """The pattern that onnxruntime runs as one integer kernel, on x86 and on Arm."""

    def forward(self, inputs: Tensor) -> Tensor:
        one, middle = torch.tensor(1.0), torch.tensor(128, dtype=torch.uint8)
        levels = torch.onnx.ops.symbolic(
            "QuantizeLinear",
            (inputs * self.scale, one, middle),
            dtype=torch.uint8,
            shape=inputs.shape,
        )
        shape = (*inputs.shape[:-1], self.out_features)
        sums = torch.onnx.ops.symbolic(
            "MatMulInteger", (levels, self.codes, middle), dtype=torch.int32, shape=shape
        )
        return sums.float() * self.step + self.bias


ONNX = Format(ONNX_FILE, ("onnxruntime",), _write, load)
