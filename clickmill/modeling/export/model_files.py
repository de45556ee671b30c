"""The formats of an export's model files, and the two that need only torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import Score, scores_of
from clickmill.modeling.networks.network import Predictor
from clickmill.modeling.quantization.quantized_model import load_quantized
from clickmill.scorer.runtimes import MODEL_FILE


@dataclass(frozen=True)
class Format:
    """A model file, and the packages that it takes to run it."""

    file: str
    packages: tuple[str, ...]
    #: Takes the checkpoint, the quantize stage's folder, and the path to write.
    write: Callable[[Checkpoint, str, str], None]
    load: Callable[[str], Score]


class Ranker(Predictor):
    """A model with a second method, for one request's candidates.

    It looks up and pools once the ids that all rows share, such as a user's history.
    """

    @torch.jit.export
    def rank(self, dense: Tensor, ids: Tensor, own: Tensor) -> Tensor:
        """As ``forward``, for rows whose ``ids`` differ only in the slots ``own``."""
        for _, start, stop in self.encoder.attended:
            if bool(((own >= start) & (own < stop)).any()):
                return self.forward(dense, ids)
        dense, varying = dense.float(), ids.index_select(1, own)
        indices = self.encoder.ids.of_slots(varying, own)
        indices = indices.masked_fill(self.encoder.in_list[own] & (varying < 0), -1)
        if self.encoder.buckets is not None:
            indices = torch.cat([indices, self.encoder.buckets(dense)], dim=1)
            buckets = torch.arange(self.id_columns, self.pooling.shape[1], device=own.device)
            own = torch.cat([own, buckets])
        first = self.encoder(dense[:1], ids[:1])[1].index_fill(1, own, -1)
        shared = self.tables(first.clamp(min=0)) * (first >= 0).unsqueeze(2)
        found = self.tables.of_slots(indices.clamp(min=0), own)  # type: ignore[attr-defined]
        embeddings = self.pooling.index_select(1, own) @ (found * (indices >= 0).unsqueeze(2))
        embeddings += self.pooling @ shared
        inputs = self.encoder.network_inputs(self.encoder.numbers(dense), embeddings, dense, ids)
        items = [shared[0, start:stop] for _, start, stop in self.encoder.attended]
        self.encoder.add_items(inputs, items, ids[:1])
        return self.network.outputs(self.network(inputs))


def _write_torchscript(checkpoint: Checkpoint, quantized: str, path: str) -> None:
    model = load_quantized(checkpoint, quantized)
    if model.has_lists and model.encoder.multi_hot is None:  # Other lookups are too cheap to share.
        model = Ranker(model.encoder, model.tables, model.network)
    # Given a path, torch streams the tensors. Given a file, it first copies them all.
    torch.jit.script(model).save(path)


def _load_torchscript(path: str) -> Score:
    # The optimizing executor recompiles for new batch sizes, which costs more than it saves.
    unoptimized = torch.jit.optimized_execution(False)
    return unoptimized(scores_of(torch.jit.load(path, map_location="cpu")))


def _write_pt2(checkpoint: Checkpoint, quantized: str, path: str) -> None:
    torch.export.save(capture(load_quantized(checkpoint, quantized)), path)


def _load_pt2(path: str) -> Score:
    return scores_of(torch.export.load(path).module())


def capture(model: Predictor) -> torch.export.ExportedProgram:
    """The model as a graph for any batch size."""
    # torch would take an example's batch size of 0 or 1 for a constant.
    dense = torch.zeros(7, model.dense_columns)
    ids = torch.zeros(7, model.id_columns, dtype=torch.int64)
    batch = {0: torch.export.Dim("batch", min=0)}
    return torch.export.export(model, (dense, ids), dynamic_shapes=(batch, batch))


TORCHSCRIPT = Format(MODEL_FILE, ("torch",), _write_torchscript, _load_torchscript)
PT2 = Format("model.pt2", ("torch",), _write_pt2, _load_pt2)
