"""The rows and the model that both sides of a comparison are given."""

from dataclasses import dataclass
from pathlib import Path

from clickmill.data.synthetic import write_criteo

#: TorchRec's converters want the 24 files of the Terabyte data. Both sides train on the first 23
#: and validate on the first half of the last.
DAYS = 24


@dataclass(frozen=True)
class Workload:
    logs: Path
    rows: int
    min_count: int = 10
    batch_size: int = 2048
    # The default sizes of torchrec_dlrm.
    embedding_dim: int = 64
    bottom_layers: tuple[int, ...] = (512, 256)
    top_layers: tuple[int, ...] = (512, 512, 256)

    def generate(self) -> None:
        for day in range(DAYS):
            rows = self.rows // DAYS + (day < self.rows % DAYS)
            write_criteo(self.logs / f"day_{day}", rows, day=day)


@dataclass(frozen=True)
class Training:
    """One pass over the training rows. The time covers the loop alone, reader included."""

    rows: int
    seconds: float
    device: str
    precision: str
    table_rows: int
    val_auc: float

    @property
    def rate(self) -> float:
        return self.rows / self.seconds
