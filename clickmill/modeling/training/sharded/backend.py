"""The sharded back end: the model in TorchRec's training pipeline, and the tables' optimizers."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks.network import Objective
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.modeling.training.ranks.world import World
from clickmill.modeling.training.sharded import dense_parallel, rec, sharder
from clickmill.modeling.training.sharded.sharded_model import Head, Inputs, ShardedModel
from clickmill.modeling.training.sharded.sharder import TABLES, Sharder
from clickmill.schema.columns import Schema, embedded_features

rec.Pipelineable.register(Batch)


class ShardedBackend:
    """The ``Backend`` on TorchRec. It also parallelises the dense network over the ranks."""

    def __init__(
        self,
        encoder: Encoder,
        objective: Objective,
        plan: TrainingPlan,
        world: World,
        schema: Schema,
        placement: rec.ShardingPlan,
    ) -> None:
        if not dist.is_initialized():  # TorchRec needs a process group even for a single rank.
            dist.init_process_group(world.backend, store=dist.HashStore(), rank=0, world_size=1)
        config = self._config = plan.config
        self._keys, self._dim = sharder.table_keys(plan.tables), plan.tables[0].dim
        by_feature = sharder.bag_keys(plan.tables)
        keys = [key for name in embedded_features(schema, self._keys) for key in by_feature[name]]
        self._dense = dense_parallel.parallelize(objective, config, world, plan.compiled)
        self._graphs = plan.compiled and dense_parallel.uses_cuda_graphs(config, world)
        inputs = Inputs(encoder, keys, plan.compiled)
        tables = sharder.make_tables(config, plan.tables, plan.table_epsilon)
        head = Head(objective.network, self._dense, encoder, keys, self._dim)
        if world.size > 2:
            head.settle_buckets()
        table_sharder = Sharder.of(config, inputs.ragged, plan.bf16_embeddings, world.device)
        self.model = rec.DistributedModelParallel(
            ShardedModel(inputs, tables, head),
            device=world.device,
            plan=placement,
            sharders=[table_sharder],
            init_data_parallel=False,
        )

        self._table_optimizers = [fused for _, fused in self.model.fused_optimizer.optimizers]
        # TorchRec fuses no optimizer into data-parallel tables; they get the same one unfused.
        self._replicas = {
            key: self.model.module.tables.embedding_bags[key].weight
            for key, sharding in placement.plan[TABLES].items()
            if sharding.sharding_type == "data_parallel"
        }
        if self._replicas:
            kind, settings = sharder.table_optimizer(config, plan.table_epsilon)
            self._table_optimizers.append(kind(self._replicas.values(), **settings))
        # The pipeline steps these after each micro-batch. The dense optimizer waits for the last.
        optimizers = _OptimizerGroup(*self._table_optimizers)
        self.pipeline = rec.TrainPipelineSparseDist(
            self.model, optimizers, world.device, pipeline_postproc=True
        )

    def train(self, batches: Iterator[Batch], table_lr: float) -> Tensor:
        # The pipeline's zero_grad hands the rate to the fused kernels, ahead of backward.
        for optimizer in self._table_optimizers:
            for group in optimizer.param_groups:
                group["lr"] = table_lr
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        earlier = range(self._config.micro_batches - 1)
        with dense_parallel.no_gradient_sync(self._dense):
            losses = [self.pipeline.progress(batches)[0] for _ in earlier]
        losses.append(self.pipeline.progress(batches)[0])
        return torch.cat(losses).sum()

    def score(self, batches: Iterator[Batch]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield labels, logits and weights. The pipeline must have no training batches left."""
        self.model.eval()
        while True:
            try:
                _, logits, labels, weights = self.pipeline.progress(batches)
            except StopIteration:
                break
            yield labels, logits, weights
        self.model.train()
        dense_parallel.reshard(self._dense)

    def table_parts(self, with_replicas: bool) -> list[TablePart]:
        """Return views of this rank's shards, without FBGEMM's padding columns."""
        dim = self._dim
        # This also writes a GPU cache back to its host table.
        weights = self.model.module.tables.state_dict()
        fused = self.model.fused_optimizer.state_dict()["state"]
        parts = []
        for number, (name, key) in enumerate(self._keys.items()):
            if key in self._replicas:
                state = self._table_optimizers[-1].state[self._replicas[key]].get("sum")
                pieces = [((0, 0), self._replicas[key].detach(), state)] if with_replicas else []
            else:
                shards = weights[f"embedding_bags.{key}.weight"].local_shards()
                fused_state = fused.get(f"{TABLES}.embedding_bags.{key}.weight", {})
                states = [None] * len(shards)
                if (sums := fused_state.get(f"{key}.momentum1")) is not None:
                    states = [shard.tensor for shard in sums.local_shards()]
                pieces = [
                    (shard.metadata.shard_offsets, shard.tensor.detach(), state)
                    for shard, state in zip(shards, states, strict=True)
                ]
            for (row, column), weight, state in pieces:
                if state is not None:
                    rowwise = self._config.table_optimizer == "rowwise_adagrad"
                    state = state.view(len(weight)) if rowwise else state[:, : dim - column]
                if len(weight):
                    unpadded = weight[:, : dim - column]
                    parts.append(TablePart(name, number, row, column, unpadded, state))
        return parts

    def tables_written(self) -> None:
        """Empty the GPU caches of host tables, which would otherwise serve the old rows."""
        for lookup in self.model.module.tables._lookups:
            getattr(lookup, "module", lookup).purge()


class _OptimizerGroup:
    """Several optimizers as one, with the two methods that the pipeline calls."""

    def __init__(self, *members: torch.optim.Optimizer) -> None:
        self.members = members

    def zero_grad(self) -> None:
        for member in self.members:
            member.zero_grad()

    def step(self) -> None:
        for member in self.members:
            member.step()
