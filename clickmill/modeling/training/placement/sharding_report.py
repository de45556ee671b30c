"""What ``clickmill plan`` shows: each table's placement, and each rank's memory."""

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from tabulate import tabulate

from clickmill.core.resources import describe_bytes


@dataclass
class RankMemory:
    """One rank's estimated memory in bytes, and its share of a step's lookups."""

    rank: int
    #: On the rank's device.
    weights: int = 0
    optimizer: int = 0
    vocabulary: int = 0
    activations: int = 0
    #: In host memory.
    host_tables: int = 0
    rehearsal_copy: int = 0
    #: On the device if there is room, or else in host memory.
    save_buffer: int = 0
    #: Lookups per example, assuming that all rows of a table are read equally often.
    lookups: float = 0

    @property
    def on_device(self) -> int:
        return self.weights + self.optimizer + self.vocabulary + self.activations


@dataclass(frozen=True)
class ShardingReport:
    """Each table's placement, and each rank's memory."""

    device: str
    batch_size: int
    #: The memory of each rank's device.
    device_bytes: int
    tables: list[dict[str, Any]]
    ranks: list[RankMemory]
    #: The back end that holds the tables, as in ``train.tables``.
    held_by: str
    #: The GPU model whose bandwidths the planner assumed.
    gpu: str | None = None

    def to_json(self) -> dict[str, Any]:
        """The object that ``clickmill plan --json`` prints."""
        return asdict(self)

    def text(self) -> str:
        """The text that ``clickmill plan`` prints."""
        placed = [
            [t["table"], f"{t['rows']:,}", t["dim"], t["sharding"], _describe_ranks(t["ranks"])]
            for t in self.tables
        ]
        sizes = [name for name in asdict(self.ranks[0]) if name not in ("rank", "lookups")]
        memory = [
            [rank.rank, *(describe_bytes(getattr(rank, name)) for name in sizes), rank.lookups]
            for rank in self.ranks
        ]
        columns = ["rank", *(name.replace("_", " ") for name in sizes), "lookups"]
        in_host = self.device == "cpu"
        held = [rank.on_device + (rank.rehearsal_copy if in_host else 0) for rank in self.ranks]
        lines = [
            f"The model fits on {len(self.ranks)} {self.device} rank(s) at batch size "
            f"{self.batch_size:,}: the fullest holds {describe_bytes(max(held))} of "
            f"{describe_bytes(self.device_bytes)}."
        ]
        if self.held_by == "local":
            lines.append("Plain torch holds the tables (train.tables).")
        if len(self.ranks) > 1:
            lookups = [rank.lookups for rank in self.ranks]
            lines.append(
                f"The most on a rank is {max(held) / fmean(held):.2f} times the mean bytes, and "
                f"{max(lookups) / fmean(lookups):.2f} times the mean lookups."
            )
        if self.gpu:
            lines.append(f"The planner assumed the bandwidths of the {self.gpu.upper()}.")
        where = "host memory" if in_host else "on the GPU, or else in host memory"
        lines.append(f"The save buffer is {where}, and is used only where it fits.")
        by_table = tabulate(placed, ["table", "rows", "dim", "sharding", "ranks"], stralign="right")
        by_rank = tabulate(memory, columns, stralign="right", floatfmt=".1f")
        return "\n\n".join([by_table, by_rank, "\n".join(lines)])


def _describe_ranks(ranks: list[int]) -> str:
    if len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1)):
        return f"{ranks[0]}-{ranks[-1]}"
    return ", ".join(map(str, ranks))
