"""The sharded model with its optimizers and pipeline: one step, one validation, and its state."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clickmill.checkpoints.tensors import Checkpoint, TablePart
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import salt
from clickmill.core.metrics import ScoreCounts
from clickmill.evaluation.scoring import over_all_ranks
from clickmill.features.encoder import Encoder
from clickmill.models.predictor import Network
from clickmill.training import dense_parallel, optimizers, rec
from clickmill.training.batches import Batch
from clickmill.training.model import ClickModel, Head, Inputs, Objective
from clickmill.training.plan import Schedule
from clickmill.training.sharding import TABLES, make_sharder, make_tables, table_keys
from clickmill.training.table_update import replace_cpu_update
from clickmill.training.world import World

_STD = 0.01
_VALUES_AT_ONCE = 2**22


class Learner:
    def __init__(
        self,
        recipe: Recipe,
        world: World,
        encoder: Encoder,
        network: Network,
        tables: Mapping[str, int],
        plan: rec.ShardingPlan,
        bf16: bool,
        compiled: bool,
    ) -> None:
        self.recipe, self.world, self.keys = recipe, world, table_keys(tables)
        self.network = network.to(world.device)
        #: By table, first row and first column.
        self.rehearsal_sums: dict[tuple[str, int, int], Tensor] = {}
        keys, dim = [*self.keys.values()], recipe.model.embedding_dim
        objective = Objective(network, recipe, bf16)
        self._dense = dense_parallel.spread(objective, recipe.train, world, compiled)
        if compiled and not world.cuda:
            encoder.compile(dynamic=False)
        model = ClickModel(
            Inputs(encoder.to(world.device), keys),
            make_tables(recipe, tables),
            Head(network, self._dense, keys, dim),
        )
        if world.size > 2:
            model.head.settle_buckets(2 * len(encoder.numbers.mean), world.device)
        self.model = rec.DistributedModelParallel(
            model,
            device=world.device,
            plan=plan,
            sharders=[make_sharder(recipe, world.device)],
            init_data_parallel=False,
        )
        if not world.cuda and recipe.train.table_optimizer == "rowwise_adagrad":
            replace_cpu_update(self.model.module.tables, optimizers.table_epsilon(recipe.train))
        self.dense_optimizer = optimizers.dense_optimizer(recipe.train, network)
        self._table_optimizers = [fused for _, fused in self.model.fused_optimizer.optimizers]
        # TorchRec fuses no optimizer into data-parallel tables; they get the same one unfused.
        self._replicas = {
            key: self.model.module.tables.embedding_bags[key].weight
            for key, sharding in plan.plan[TABLES].items()
            if sharding.sharding_type == "data_parallel"
        }
        if self._replicas:
            kind, settings = optimizers.table_optimizer(recipe.train)
            self._table_optimizers.append(kind(self._replicas.values(), **settings))
        # The pipeline steps these after each micro-batch. The dense optimizer waits for the last.
        each_part = _Together(*self._table_optimizers)
        self.pipeline = rec.TrainPipelineSparseDist(
            self.model, each_part, world.device, pipeline_postproc=True
        )

    def step(self, batches: Iterator[Batch], step: int, schedule: Schedule) -> Tensor:
        """Train on the next batch. The result, averaged over the ranks, is its loss."""
        config = self.recipe.train
        for group in self.dense_optimizer.param_groups:
            group["lr"] = schedule.dense_rate(step)
        # The pipeline's zero_grad hands these to the fused kernels, ahead of backward.
        for optimizer in self._table_optimizers:
            for group in optimizer.param_groups:
                group["lr"] = schedule.table_rate(step)
        # With this, the step number is all the random state that a checkpoint needs.
        generator = torch.default_generator
        if self.world.cuda:
            generator = torch.cuda.default_generators[self.world.device.index]
        # A tensor-parallel group works on the same rows, and must drop the same values out.
        group_number = self.world.rank // config.tensor_parallel
        generator.manual_seed(salt("step", self.recipe.seed, step, group_number))
        with dense_parallel.accumulating(self._dense):
            losses = [self.pipeline.progress(batches)[0] for _ in range(config.micro_batches - 1)]
        losses.append(self.pipeline.progress(batches)[0])
        self.dense_optimizer.step()
        self.dense_optimizer.zero_grad()
        return torch.cat(losses).sum()

    def validate(self, batches: Iterator[Batch]) -> dict[str, Any]:
        """The metrics over all ranks. The pipeline must have run out of training batches."""
        counts = ScoreCounts(1 / self.recipe.data.logged_negatives)
        self.model.eval()
        # Validation's other shapes and mode would each cost a compilation.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            while True:
                try:
                    _, logits, labels, weights = self.pipeline.progress(batches)
                except StopIteration:
                    break
                real = weights > 0
                counts.add(labels[real].cpu().numpy(), logits[real].sigmoid().cpu().numpy())
        self.model.train()
        dense_parallel.release(self._dense)
        return over_all_ranks(counts).metrics()

    def table_parts(self, with_replicas: bool = True) -> list[TablePart]:
        """Views of the table rectangles that this rank holds, without the padding columns."""
        dim = self.recipe.model.embedding_dim
        # This also writes a GPU cache back to its host table.
        weights = self.model.module.tables.state_dict()
        fused = self.model.fused_optimizer.state_dict()["state"]
        parts = []
        for number, (name, key) in enumerate(self.keys.items()):
            if key in self._replicas:
                state = self._table_optimizers[-1].state[self._replicas[key]].get("sum")
                held = [((0, 0), self._replicas[key].detach(), state)] if with_replicas else []
            else:
                shards = weights[f"embedding_bags.{key}.weight"].local_shards()
                sums = fused.get(f"{TABLES}.embedding_bags.{key}.weight", {}).get(
                    f"{key}.momentum1"
                )
                states = (
                    [None] * len(shards)
                    if sums is None
                    else [s.tensor for s in sums.local_shards()]
                )
                held = [
                    (shard.metadata.shard_offsets, shard.tensor.detach(), state)
                    for shard, state in zip(shards, states, strict=True)
                ]
            for (row, column), weight, state in held:
                if state is not None:
                    rowwise = self.recipe.train.table_optimizer == "rowwise_adagrad"
                    state = state.view(len(weight)) if rowwise else state[:, : dim - column]
                if len(weight):
                    own = weight[:, : dim - column]
                    earlier = self.rehearsal_sums.get((name, row, column))
                    parts.append(TablePart(name, number, row, column, own, state, earlier))
        return parts

    def dense_tensors(self) -> dict[str, Tensor]:
        """Whole tensors, however the network is sharded. Every rank must call this."""
        state = optimizers.optimizer_tensors(self.dense_optimizer, self.network)
        tensors = {f"weights.{name}": t for name, t in self.network.state_dict().items()}
        tensors |= {f"optimizer.{name}": t for name, t in state.items()}
        # One at a time, so that a GPU never holds more than one besides its shards.
        gathered = ((name, dense_parallel.whole(tensor)) for name, tensor in tensors.items())
        return {name: t.to("cpu", copy=True) for name, t in gathered if self.world.rank == 0}

    def initialise_tables(self) -> None:
        for part in self.table_parts():
            initialise(part, self.recipe.model.embedding_dim, self.recipe.seed)
        self.tables_changed()

    def tables_changed(self) -> None:
        """After a write to the table parts, a GPU cache would go on serving the old rows."""
        for lookup in self.model.module.tables._lookups:
            getattr(lookup, "module", lookup).purge()

    def load(self, checkpoint: Checkpoint, with_state: bool, events: Events | None = None) -> None:
        parts = self.table_parts()
        total, done = sum(len(part.weight) for part in parts), 0
        for part in parts:
            for rows in checkpoint.filling(part, with_state):
                done += rows
                if events:
                    events.progress("load checkpoint", min(done, total), total)
        own, stored = self.network.state_dict(), checkpoint.dense("weights.")
        for name in sorted(own.keys() | stored.keys()):
            if name not in own or name not in stored or own[name].shape != stored[name].shape:
                raise UserError(
                    f"The weights in {checkpoint.folder} do not fit the model, which differs at "
                    f"{name}. Change the model back, or start without that checkpoint."
                )
        self.network.load_state_dict(
            {name: dense_parallel.like(own[name], tensor) for name, tensor in stored.items()}
        )
        if with_state:
            state = checkpoint.dense("optimizer.")
            optimizers.load_optimizer(self.dense_optimizer, self.network, state)


class _Together:
    """Several optimizers behind the two calls that the pipeline makes."""

    def __init__(self, *members: torch.optim.Optimizer) -> None:
        self.members = members

    def zero_grad(self) -> None:
        for member in self.members:
            member.zero_grad()

    def step(self) -> None:
        for member in self.members:
            member.step()


def initialise(part: TablePart, dim: int, seed: int) -> None:
    """Fill a rectangle of a table that is ``dim`` wide, and clear its optimizer state."""
    if part.state is not None:
        part.state.zero_()
    stream = np.random.PCG64(salt("table", seed, part.table)).advance(part.first_row * dim)
    for block in part.weight.split(max(_VALUES_AT_ONCE // dim, 1)):
        # numpy keeps the raw stream the same in every release, but not its distributions.
        bits = stream.random_raw(len(block) * dim).view(np.int32)[1::2].reshape(-1, dim)
        values = bits[:, slice(*part.columns)].astype(np.float32)
        block.copy_(torch.from_numpy(values).mul_(_STD * math.sqrt(3) / 2**31))
