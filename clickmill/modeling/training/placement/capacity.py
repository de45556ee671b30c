"""The memory that the ranks have for tables, and the places that a back end gives them in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from clickmill.core.errors import UserError
from clickmill.core.resources import describe_bytes
from clickmill.schema.table_specs import TableSpec

#: The share of that memory that no plan may use.
RESERVED_SHARE = 0.1


@dataclass(frozen=True)
class Capacity:
    """The ranks, and the bytes that each has left for tables."""

    device: str
    ranks: int
    ranks_per_node: int
    #: All of a rank's memory on its device.
    device_bytes: int
    host_bytes: int
    gpu_bytes: int = 0

    @property
    def room(self) -> int:
        """What is left on a rank's device."""
        return max(self.gpu_bytes if self.device == "cuda" else self.host_bytes, 0)

    def exceeded_by(self, tables: Sequence[TableSpec]) -> UserError:
        """The error for tables that do not fit."""
        sizes = {table.name: 4 * table.rows * table.dim for table in tables}
        largest, on_gpu = max(sizes, key=sizes.__getitem__), self.device == "cuda"
        whole, alone = describe_bytes(sum(sizes.values())), describe_bytes(sizes[largest])
        hosted = ", or name the largest tables in train.host_tables" if on_gpu else ""
        return UserError(
            f"The model does not fit: its tables take {whole} before optimizer state and batches "
            f"({largest} alone {alone}), and each of {self.ranks} rank(s) has "
            f"{describe_bytes(self.room)} of {'GPU' if on_gpu else 'host'} memory left for them. "
            "Lower train.batch_size, model.embedding_dim or the number of table rows. With "
            f"TorchRec, you can also add nodes or loosen train.sharding{hosted}."
        )


@dataclass(frozen=True)
class Place:
    """Where one table lives."""

    sharding: str
    #: Each shard's rank, rows and columns.
    shards: list[tuple[int, int, int]]


@dataclass(frozen=True)
class Placement:
    """Where all tables live."""

    places: list[Place]
    #: TorchRec's own plan, and the kind of GPU whose bandwidths its planner took.
    plan: Any = None
    gpu: str | None = None
    #: What the back end needs on each device during a step, besides what every back end does.
    work_bytes: int = 0
