"""The memory that the ranks have for tables, and where a back end places the tables in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from clickmill.core.errors import UserError
from clickmill.core.resources import describe_bytes
from clickmill.schema.columns import TableSpec

#: The share of a rank's free memory that a placement must leave unused.
RESERVED_SHARE = 0.1


@dataclass(frozen=True)
class Capacity:
    """The ranks, and the bytes that each has left for tables."""

    device: str
    ranks: int
    #: The total memory of a rank's device. The next two are what is left for tables.
    device_bytes: int
    host_bytes: int
    gpu_bytes: int = 0

    @property
    def free_bytes(self) -> int:
        """The memory left for tables on a rank's device."""
        return max(self.gpu_bytes if self.device == "cuda" else self.host_bytes, 0)

    def exceeded_by(self, tables: Sequence[TableSpec]) -> UserError:
        """Build the error for tables that do not fit."""
        sizes = {table.name: 4 * table.rows * table.dim for table in tables}
        largest, on_gpu = max(sizes, key=sizes.__getitem__), self.device == "cuda"
        whole, alone = describe_bytes(sum(sizes.values())), describe_bytes(sizes[largest])
        or_on_host = ", or name the largest tables in train.host_tables" if on_gpu else ""
        return UserError(
            f"The model does not fit: its tables take {whole} before optimizer state and batches "
            f"({largest} alone {alone}), and each of {self.ranks} rank(s) has "
            f"{describe_bytes(self.free_bytes)} of {'GPU' if on_gpu else 'host'} memory left for "
            "them. Lower train.batch_size, model.embedding_dim or the number of table rows. With "
            f"TorchRec, you can also add nodes or loosen train.sharding{or_on_host}."
        )


@dataclass(frozen=True)
class Placement:
    """The placement of all tables."""

    #: Each table's sharding type, and its shards' ranks, rows and columns.
    places: list[tuple[str, list[tuple[int, int, int]]]]
    #: TorchRec's ``ShardingPlan``, and the GPU model whose bandwidths its planner assumed.
    plan: Any = None
    gpu: str | None = None
    #: The extra working memory that this back end needs on each device during a step.
    work_bytes: int = 0
