"""A quantized model in a folder: the precision of each part, and the files that go with it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import safetensors.torch
from torch import Tensor

from clickmill import storage
from clickmill.checkpoints.reading import Checkpoint, load_model
from clickmill.events import Events
from clickmill.models.predictor import Predictor
from clickmill.quantization.dense import Int8Linear, TimedInt8Linear, convert
from clickmill.quantization.packing import PRECISIONS
from clickmill.quantization.tables import first_rows, map_tables, tables_module, write_tables

FORMAT_VERSION = 1
_PLAN_FILE, _PEAKS_FILE = "plan.json", "peaks.safetensors"


@dataclass(frozen=True)
class Plan:
    #: In the checkpoint's order of tables.
    tables: tuple[str, ...]
    dense: str

    @classmethod
    def read(cls, folder: str) -> Self:
        record = storage.read_versioned(storage.join(folder, _PLAN_FILE), FORMAT_VERSION)
        return cls(tuple(record["tables"]), record["dense"])

    @property
    def table_summary(self) -> str:
        counts = Counter(self.tables)
        if len(counts) == 1:
            return self.tables[0]
        return " + ".join(f"{counts[each]} {each}" for each in PRECISIONS if counts[each])

    def __str__(self) -> str:
        return f"{self.table_summary} tables and {self.dense} dense layers"


def write_quantized(
    checkpoint: Checkpoint, plan: Plan, peaks: Mapping[str, Tensor], folder: str, events: Events
) -> int:
    """Returns the bytes of the tables."""
    sizes = [*checkpoint.index.tables.values()]

    def blocks() -> Iterator[tuple[int, Tensor]]:
        done = 0
        for part in checkpoint.table_parts():
            yield part.number, part.weight
            done += len(part.weight)
            events.progress("quantize", done, sum(sizes))

    written = write_tables(folder, blocks(), sizes, plan.tables)
    storage.write_bytes(storage.join(folder, _PEAKS_FILE), safetensors.torch.save(dict(peaks)))
    record = {"format_version": FORMAT_VERSION, "tables": plan.tables, "dense": plan.dense}
    storage.write_json(storage.join(folder, _PLAN_FILE), record)
    return written


def load_quantized(
    checkpoint: Checkpoint, folder: str, int8: type[Int8Linear] = TimedInt8Linear
) -> Predictor:
    plan = Plan.read(folder)
    starts = first_rows([*checkpoint.index.tables.values()], plan.tables)
    packed, dim = map_tables(folder, plan.tables), checkpoint.config.embedding_dim
    model = load_model(checkpoint, partial(tables_module, packed, starts, plan.tables, dim))
    peaks = safetensors.torch.load(storage.read_bytes(storage.join(folder, _PEAKS_FILE)))
    model.network = convert(model.network, plan.dense, peaks, int8)
    return model.eval()
