"""The rows and the models that both sides of a comparison are given."""

from dataclasses import dataclass, fields
from pathlib import Path

from clickmill.config.model import ModelConfig
from clickmill.data.sources.synthetic import write_criteo

#: TorchRec's converters want the 24 files of the Terabyte data. Both sides train on the first 23
#: and validate on the first half of the last.
DAYS = 24
MIN_COUNT, BATCH_SIZE = 10, 2048
#: A rate leaves out this many first steps, in which code is loaded or compiled.
WARM_UP_STEPS = 10


@dataclass(frozen=True)
class Workload:
    logs: Path
    rows: int

    def generate(self) -> None:
        for day in range(DAYS):
            rows = self.rows // DAYS + (day < self.rows % DAYS)
            write_criteo(self.logs / f"day_{day}", rows, day=day)


@dataclass(frozen=True)
class Architecture:
    """The fields are those of a recipe's ``[model]``."""

    kind: str
    embedding_dim: int
    bottom_layers: tuple[int, ...]
    top_layers: tuple[int, ...]
    cross_layers: int = 2
    cross_rank: int = 64


#: The default sizes of torchrec_dlrm, and those of clickmill's kaggle recipe.
DLRM = Architecture("dlrm", 64, (512, 256), (512, 512, 256))
DCN = Architecture("dcn", 16, (64,), (256, 128))
DEFAULT = Architecture(**{field.name: getattr(ModelConfig(), field.name) for field in fields(DCN)})


@dataclass(frozen=True)
class Training:
    #: Rows per second after the warm-up steps, reader included.
    rate: float
    device: str
    precision: str
    table_rows: int
    #: After the last step.
    val_auc: float
    #: From the first step to the last.
    seconds: float
