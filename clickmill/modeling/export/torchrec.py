"""TorchScript around TorchRec's quantized tables, which run on FBGEMM's kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from clickmill import fbgemm
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.export.model_files import TORCHSCRIPT, Format
from clickmill.modeling.quantization.quantized_model import (
    Precisions,
    first_rows,
    load_quantized,
    map_tables,
)
from clickmill.modeling.training.sharded.rec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
)
from clickmill.schema.columns import TableSpec

# These two come after ``sharded.rec``, which prepares FBGEMM.
# isort: split
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_inference_model

_DTYPES = {"int4": torch.quint4x2, "int8": torch.int8, "fp16": torch.float16, "fp32": torch.float32}
#: FBGEMM's kernels want widths that this divides.
_ALIGNMENT = 8
_BLOCK_ROWS = 2**16
_KERNEL = "IntNBitTableBatchedEmbeddingBagsCodegen"


def _write(checkpoint: Checkpoint, quantized: str, path: str) -> None:
    model, precisions = load_quantized(checkpoint, quantized), Precisions.read(quantized).tables
    tables, dim = checkpoint.tables, checkpoint.config.embedding_dim
    slot_tables = model.encoder.slot_tables()
    lookup = _Lookup(tables, slot_tables.numpy(), dim + -dim % _ALIGNMENT)
    dtypes = {f"table{number}": _DTYPES[each] for number, each in enumerate(precisions)}
    quantize_inference_model(lookup, per_table_weight_dtype=dtypes)
    lookup.bags._table_name_to_quantized_weights = None  # A second copy of every table.
    _fill(lookup.bags.tbes[0], quantized, tables, precisions)
    traced = symbolic_trace(lookup, leaf_modules=[_KERNEL])
    model.tables = _Tables(traced, slot_tables, lookup.width, dim)
    torch.jit.script(model).save(path)


def _fill(
    kernel: nn.Module, quantized: str, tables: Sequence[TableSpec], precisions: Sequence[str]
) -> None:
    """Put in the rows that passed the gate. TorchRec's own rounding would give another model."""
    packed = map_tables(quantized, precisions)
    held = kernel.split_embedding_weights(split_scale_shifts=True)  # type: ignore[operator]
    starts = first_rows(tables, precisions)
    for (weights, ranges), start, precision in zip(held, starts, precisions, strict=True):
        for first in range(0, len(weights), _BLOCK_ROWS):
            target = slice(first, min(first + _BLOCK_ROWS, len(weights)))
            rows = {name: array[start:][target] for name, array in packed[precision].items()}
            content = rows["values"].view(torch.uint8) if "values" in rows else rows["codes"]
            if precision == "int4":  # FBGEMM pairs neighbours in a byte.
                codes = torch.cat([content & 15, content >> 4], dim=1)
                content = codes[:, 0::2] + 16 * codes[:, 1::2]
            weights[target, : content.shape[1]] = content
            if "ranges" in rows:
                ranges[target] = rows["ranges"].view(torch.uint8)


class _Lookup(nn.Module):
    """TorchRec's tables behind plain tensors. Each slot is a feature, with one index in a bag."""

    def __init__(self, tables: Sequence[TableSpec], slot_tables: np.ndarray, width: int) -> None:
        super().__init__()
        self.keys, self.width = [f"slot{slot}" for slot in range(len(slot_tables))], width
        configs = [
            EmbeddingBagConfig(
                name=f"table{number}",
                num_embeddings=table.rows,
                embedding_dim=width,
                feature_names=[self.keys[slot] for slot in np.flatnonzero(slot_tables == number)],
            )
            for number, table in enumerate(tables)
        ]
        self.bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
        for bag in self.bags.embedding_bags.values():
            # numpy's zeros take no memory until they are written to.
            zeros = torch.from_numpy(np.zeros(bag.weight.shape, np.float32))
            bag.weight = nn.Parameter(zeros, requires_grad=False)

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        return self.bags(KeyedJaggedTensor(self.keys, values, lengths=lengths)).values()


class _Tables(nn.Module):
    def __init__(self, lookup: nn.Module, slot_tables: Tensor, width: int, dim: int) -> None:
        super().__init__()
        #: The embeddings come table by table, and the slots of a shared one are no neighbours.
        self.places = nn.Buffer(slot_tables.argsort(stable=True).argsort())
        self.lookup, self.width, self.dim = lookup, width, dim

    def forward(self, indices: Tensor) -> Tensor:
        if indices.shape[0] == 0:
            return torch.zeros(0, indices.shape[1], self.dim, device=indices.device)
        values = indices.t().flatten()
        pooled = self.lookup(values, torch.ones_like(values, dtype=torch.int32))
        by_table = pooled.view(indices.shape[0], indices.shape[1], self.width)[:, :, : self.dim]
        return by_table.index_select(1, self.places)


TORCHREC = Format("model.torchrec.pt", ("torch", *fbgemm.builds()), _write, TORCHSCRIPT.load)
