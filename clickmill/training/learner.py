"""The sharded model with its optimizers and pipeline: one step, one validation, and its state."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.checkpoints.tensors import Checkpoint, TablePart
from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import salt
from clickmill.core.schema import TableSpec, embedded_features
from clickmill.features.encoder import load_encoder
from clickmill.models.predictor import Network
from clickmill.models.relabelling import Relabelling
from clickmill.models.resizing import Resizing
from clickmill.storage.spec import Spec
from clickmill.training import dense_parallel, rec
from clickmill.training.batches import Batch
from clickmill.training.chunk_tasks import ChunkTasks
from clickmill.training.model import ClickModel, Head, Inputs
from clickmill.training.objective import Objective
from clickmill.training.plan import TrainingPlan
from clickmill.training.sharder import make_sharder
from clickmill.training.sharding import make_sharding
from clickmill.training.table_update import replace_cpu_update
from clickmill.training.tables import TABLES, feature_keys, make_tables, table_keys, table_optimizer
from clickmill.training.targets import Targets
from clickmill.training.world import World

_STD = 0.01
_VALUES_AT_ONCE = 2**18


class Learner:
    """The tables hold nothing until they are initialised or loaded."""

    def __init__(
        self, spec: Spec, tables: Sequence[TableSpec], plan: TrainingPlan, world: World
    ) -> None:
        recipe, config, features = spec.recipe, plan.config, spec.manifests.features
        schema = features.schema
        self.recipe, self.plan, self.world, self.keys = recipe, plan, world, table_keys(tables)
        # Nodes can differ in memory, so all follow the first rank's placement.
        planned: Any = None
        if world.rank == 0:
            device = world.device.type
            planned = make_sharding(
                recipe, schema, tables, plan.batch_size, device, plan.rehearsals
            )
        placement, self.sharding = world.gather(planned)[0]

        torch.manual_seed(recipe.seed)
        by_feature = feature_keys(tables)
        keys = [by_feature[name] for name in embedded_features(schema, self.keys)]
        rates = features.base_rates or [_click_rate(spec)]
        network = Network(recipe.model, len(schema.dense), len(keys), rates[0], rates[1:])
        weighted = schema.weight or len(schema.labels) > 1
        self.targets = Targets.of(recipe, features) if weighted else None
        self.network, encoder = network.to(world.device), load_encoder(spec.inputs["features"])
        self._objective = Objective(network, recipe, bf16=plan.precision == "bf16")
        self._dense = dense_parallel.spread(self._objective, config, world, plan.compiled)
        self._graphs = plan.compiled and dense_parallel.uses_cuda_graphs(config, world)
        inputs = Inputs(encoder.to(world.device), keys, plan.compiled)
        model = ClickModel(
            inputs,
            make_tables(config, tables, plan.table_epsilon),
            Head(network, self._dense, keys, recipe.model.embedding_dim, encoder.averaging),
        )
        if world.size > 2:
            model.head.settle_buckets(2 * len(schema.dense), len(schema.labels), world.device)
        self.model = rec.DistributedModelParallel(
            model,
            device=world.device,
            plan=placement,
            sharders=[make_sharder(config, inputs.ragged, plan.bf16_embeddings, world.device)],
            init_data_parallel=False,
        )
        if not world.cuda and config.table_optimizer == "rowwise_adagrad":
            replace_cpu_update(self.model.module.tables, plan.table_epsilon)

        self.dense_optimizer = _dense_optimizer(config, network)
        self._table_optimizers = [fused for _, fused in self.model.fused_optimizer.optimizers]
        # TorchRec fuses no optimizer into data-parallel tables; they get the same one unfused.
        self._replicas = {
            key: self.model.module.tables.embedding_bags[key].weight
            for key, sharding in placement.plan[TABLES].items()
            if sharding.sharding_type == "data_parallel"
        }
        if self._replicas:
            kind, settings = table_optimizer(config, plan.table_epsilon)
            self._table_optimizers.append(kind(self._replicas.values(), **settings))
        # The pipeline steps these after each micro-batch. The dense optimizer waits for the last.
        each_part = _Together(*self._table_optimizers)
        self.pipeline = rec.TrainPipelineSparseDist(
            self.model, each_part, world.device, pipeline_postproc=True
        )
        #: In host memory and in checkpoints, by table, first row and first column.
        self.rehearsal_sums: dict[tuple[str, int, int], Tensor] = {}
        for part in self.table_parts() if plan.rehearsals > 1 else ():
            place = (part.table, part.first_row, part.first_column)
            self.rehearsal_sums[place] = torch.zeros(part.weight.shape)

    def step(self, batches: Iterator[Batch], step: int) -> Tensor:
        """Train on the next batch. The result, averaged over the ranks, is its loss."""
        config = self.plan.config
        for group in self.dense_optimizer.param_groups:
            group["lr"] = self.plan.dense_lr(step)
        # The pipeline's zero_grad hands these to the fused kernels, ahead of backward.
        for optimizer in self._table_optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.plan.table_lr(step)
        # With this, the step number is all the random state that a checkpoint needs.
        generator = torch.default_generator
        if self.world.cuda:
            generator = torch.cuda.default_generators[self.world.device.index]
        # A tensor-parallel group works on the same rows, and must drop the same values out.
        group_number = self.world.rank // config.tensor_parallel
        generator.manual_seed(salt("step", self.recipe.seed, step, group_number))
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with dense_parallel.accumulating(self._dense):
            losses = [self.pipeline.progress(batches)[0] for _ in range(config.micro_batches - 1)]
        losses.append(self.pipeline.progress(batches)[0])
        self.dense_optimizer.step()
        self.dense_optimizer.zero_grad()
        return torch.cat(losses).sum()

    def score(self, batches: Iterator[Batch], fp32: bool) -> Iterator[tuple[Tensor, ...]]:
        """Each batch's labels, probabilities and weights, on the device.

        The pipeline must have run out of training batches, and this must be run to its end.
        """
        self.model.eval()
        bf16 = self._objective.bf16
        self._objective.bf16 = bf16 and not fp32
        # Validation's other shapes and mode would each cost a compilation.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            while True:
                try:
                    _, logits, labels, weights = self.pipeline.progress(batches)
                except StopIteration:
                    break
                yield labels, logits.sigmoid(), weights
        self._objective.bf16 = bf16
        self.model.train()
        dense_parallel.release(self._dense)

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
                    rowwise = self.plan.config.table_optimizer == "rowwise_adagrad"
                    state = state.view(len(weight)) if rowwise else state[:, : dim - column]
                if len(weight):
                    own = weight[:, : dim - column]
                    earlier = self.rehearsal_sums.get((name, row, column))
                    parts.append(TablePart(name, number, row, column, own, state, earlier))
        return parts

    def dense_tensors(self) -> dict[str, Tensor]:
        """Whole tensors, however the network is sharded. Every rank must call this."""
        tensors = {f"weights.{name}": t for name, t in self.network.state_dict().items()}
        for name, parameter in self.network.named_parameters():
            for kind, tensor in self.dense_optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer.{name}.{kind}"] = tensor
        # One at a time, so that a GPU never holds more than one besides its shards.
        gathered = ((name, dense_parallel.whole(tensor)) for name, tensor in tensors.items())
        return {name: t.to("cpu", copy=True) for name, t in gathered if self.world.rank == 0}

    def initialise_tables(self, events: Events) -> None:
        dim, seed = self.recipe.model.embedding_dim, self.recipe.seed
        pieces = [piece for part in self.table_parts() for piece in part.chunks()]
        calls = [partial(initialise, piece, dim, seed) for piece in pieces]
        ChunkTasks(self.world, calls).wait("initialise tables", events)
        self._purge_caches()

    def end_rehearsal(self, averaged: bool, events: Events) -> None:
        """Start the tables afresh, and keep them for the average if they count towards it."""
        for part in self.table_parts() if averaged else ():
            assert part.rehearsal_sum is not None
            part.rehearsal_sum.add_(part.weight.cpu())
        self.initialise_tables(events)

    def average_tables(self) -> None:
        """Over the first epoch and every rehearsal but the first."""
        for part in self.table_parts():
            assert part.rehearsal_sum is not None
            part.weight.copy_(part.rehearsal_sum.add_(part.weight.cpu()).div_(self.plan.rehearsals))
        self.rehearsal_sums.clear()
        self._purge_caches()

    def _purge_caches(self) -> None:
        """After a write to the table parts, a GPU cache would go on serving the old rows."""
        for lookup in self.model.module.tables._lookups:
            getattr(lookup, "module", lookup).purge()

    def load(
        self,
        checkpoint: Checkpoint,
        with_state: bool,
        events: Events,
        resizing: Resizing | None = None,
        relabel: Relabelling | None = None,
    ) -> None:
        """Take a checkpoint's weights, and if asked its optimizers' state."""
        parts = [p for p in self.table_parts() if not resizing or p.table in resizing.old_tables]
        pieces = [piece for part in parts for piece in checkpoint.pieces(part)]
        calls = [partial(checkpoint.fill, piece, with_state) for piece in pieces]
        ChunkTasks(self.world, calls).wait("load checkpoint", events)
        self._purge_caches()
        own, stored = self.network.state_dict(), checkpoint.dense("weights.")
        state = checkpoint.dense("optimizer.") if with_state else {}
        if resizing:
            torch.manual_seed(self.recipe.seed)
            stored, state = resizing.weights(stored), resizing.optimizer_state(state)
        if relabel:
            added = {n: dense_parallel.whole(t) for n, t in own.items() if relabel.is_added(n)}
            stored, state = relabel(stored) | added, relabel(state)
        for name in sorted(own.keys() | stored.keys()):
            if name not in own or name not in stored or own[name].shape != stored[name].shape:
                raise UserError(
                    f"The weights in {checkpoint.folder} do not fit the model, which differs at "
                    f"{name}. Change the model back, or start without that checkpoint."
                )
        self.network.load_state_dict(
            {name: dense_parallel.like(own[name], tensor) for name, tensor in stored.items()}
        )
        parameters = dict(self.network.named_parameters())
        for key, tensor in state.items():
            name, _, kind = key.rpartition(".")
            # Only a fused optimizer counts its steps on the device.
            on_host = kind == "step" and not self.dense_optimizer.defaults["fused"]
            value = tensor.clone() if on_host else dense_parallel.like(parameters[name], tensor)
            self.dense_optimizer.state[parameters[name]][kind] = value


def _click_rate(spec: Spec) -> float:
    """In the whole traffic, also where the logs hold only some of its non-clicks."""
    window = spec.manifests.features.window
    others = (window.rows - window.clicks) / spec.recipe.data.logged_negatives
    return window.clicks / (window.clicks + others)


def _dense_optimizer(config: TrainConfig, network: nn.Module) -> torch.optim.Optimizer:
    # One fused update cannot mix weights that are sharded over different meshes.
    groups: dict[Any, list[Tensor]] = {}
    for parameter in network.parameters():
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    parameters, lr = [{"params": group} for group in groups.values()], config.dense_lr
    if config.dense_optimizer == "adam":
        return torch.optim.Adam(parameters, lr, eps=config.epsilon, fused=True)
    if config.dense_optimizer == "adagrad":
        return torch.optim.Adagrad(parameters, lr, eps=config.epsilon)
    return torch.optim.SGD(parameters, lr)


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
        values *= np.float32(_STD * math.sqrt(3) / 2**31)
        block.copy_(torch.from_numpy(values))
