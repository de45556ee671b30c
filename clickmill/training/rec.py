"""The one place that imports TorchRec, because FBGEMM must be prepared first."""

# ruff: noqa: E402

from clickmill import fbgemm

fbgemm.prepare()

from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import (
    EmbeddingShardingPlanner,
    ParameterConstraints,
    Topology,
)
from torchrec.distributed.planner.storage_reservations import (
    FixedPercentageStorageReservation,
)
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.train_pipeline.postproc import PipelinedPostproc
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.streamable import Pipelineable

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
    "PipelinedPostproc",
    "PlannerError",
    "QCommsConfig",
    "RowWiseAdagrad",
    "ShardingPlan",
    "Topology",
    "TrainPipelineSparseDist",
    "apply_optimizer_in_backward",
    "get_qcomm_codecs_registry",
]
