"""Re-exports TorchRec's names, after preparing FBGEMM. Import this before TorchRec itself."""

# ruff: noqa: E402, F401

import logging

from clickmill import fbgemm

fbgemm.prepare()

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionSharder,
    ShardedEmbeddingBagCollection,
)
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PerfModel, PlannerError, Proposer, ShardingOption
from torchrec.distributed.train_pipeline.postproc import PipelinedPostproc
from torchrec.distributed.types import Awaitable, ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.streamable import Pipelineable


def _silence(logger: str, words: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: words not in record.getMessage())


# Warnings that every run would log, but that do not apply: the planner's topology is ours by
# design, a CPU has no streams to race on, and TorchRec itself makes the deprecated call.
_silence("torchrec.distributed.planner.types", "Topology")
_silence("torchrec.distributed.train_pipeline.postproc", "has no dist stream")
_silence("torch.fx._symbolic_trace", "is_fx_tracing")
