"""The one place that imports TorchRec, because FBGEMM must be prepared first."""

from clickmill import fbgemm

fbgemm.prepare()

from torchrec import (  # noqa: E402
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.fbgemm_qcomm_codec import (  # noqa: E402
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import (  # noqa: E402
    EmbeddingShardingPlanner,
    ParameterConstraints,
    Topology,
)
from torchrec.distributed.planner.storage_reservations import (  # noqa: E402
    FixedPercentageStorageReservation,
)
from torchrec.distributed.planner.types import PlannerError  # noqa: E402
from torchrec.distributed.types import ShardedTensor, ShardingPlan  # noqa: E402
from torchrec.optim import RowWiseAdagrad  # noqa: E402
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward  # noqa: E402
from torchrec.streamable import Pipelineable  # noqa: E402

__all__ = [
    "CommType",
    "DistributedModelParallel",
    "EmbeddingBagCollection",
    "EmbeddingBagCollectionSharder",
    "EmbeddingBagConfig",
    "EmbeddingShardingPlanner",
    "FixedPercentageStorageReservation",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "ParameterConstraints",
    "Pipelineable",
    "PlannerError",
    "QCommsConfig",
    "RowWiseAdagrad",
    "ShardedTensor",
    "ShardingPlan",
    "Topology",
    "TrainPipelineSparseDist",
    "apply_optimizer_in_backward",
    "get_qcomm_codecs_registry",
]
