"""Running an export's model on arrays, in torch or onnxruntime. Each is imported on demand."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from .integrity import verify_export

MODEL_FILE, ONNX_FILE = "model.pt", "model.onnx"
#: The value in the ONNX graph that holds the ids' embedding indices.
INDICES = "embedding_indices"
#: With ``INDICES`` after it, a serialized ONNX model whose graph (field 7) has only an output (12)
#: of that name (1). Protocol buffers merge when joined, so this adds the output to any model.
_OUTPUT_HEADER = bytes([58, len(INDICES) + 4, 98, len(INDICES) + 2, 10, len(INDICES)])
#: Looking up once what all rows have in common pays if it saves so many lookups.
_WORTH_SHARING = 2000


class TorchScriptRuntime:
    """Runs ``model.pt`` on any device."""

    has_look_up = True

    def __init__(self, folder: str, device: str, threads: int | None) -> None:
        import torch

        verify_export(folder, [MODEL_FILE])
        self._torch, self._device = torch, device
        if threads:
            torch.set_num_threads(threads)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*torch.jit.*")  # its deprecation notice
            self.model = torch.jit.load(os.path.join(folder, MODEL_FILE), map_location=device)
        self._rank = getattr(self.model, "rank", None)

    def score(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self._call(self.model.forward, dense, ids)

    def score_alike(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Score rows that may have many ids in common, as one user's candidates do."""
        if self._rank and ids.size >= _WORTH_SHARING:
            own = np.flatnonzero((ids != ids[0]).any(axis=0))
            if len(ids) * (ids.shape[1] - len(own)) >= _WORTH_SHARING:
                return self._call(self._rank, dense, ids, own)
        return self.score(dense, ids)

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        return self._call(self.model.encoder.ids, ids)

    def _call(self, method: Any, *arrays: np.ndarray) -> np.ndarray:
        torch = self._torch
        # The optimizing executor recompiles for new batch sizes, which costs more than it saves.
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            tensors = (torch.from_numpy(np.require(each, None, ["C", "W"])) for each in arrays)
            return method(*(each.to(self._device) for each in tensors)).cpu().numpy()


class OnnxRuntime:
    """Runs ``model.onnx`` on the CPU."""

    def __init__(self, folder: str, inputs: Mapping[str, Any], threads: int | None) -> None:
        import onnxruntime

        verify_export(folder, inputs["formats"]["onnx"]["files"])
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or len(os.sched_getaffinity(0))
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        with open(os.path.join(folder, ONNX_FILE), "rb") as file:
            graph = file.read()
        #: Whether the graph names the indices, without which unknown ids cannot be counted.
        self.has_look_up = INDICES.encode() in graph
        if self.has_look_up:
            graph += _OUTPUT_HEADER + INDICES.encode()
        self.model = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._dense_width = self.model.get_inputs()[0].shape[1]

    def score(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self.model.run(["probability"], {"dense": np.float32(dense), "ids": ids})[0]

    score_alike = score

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        dense = np.zeros((len(ids), self._dense_width), np.float32)
        return self.model.run([INDICES], {"dense": dense, "ids": ids})[0]
