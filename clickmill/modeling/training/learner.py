"""The model and its optimizers: one step, one validation, and their state."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import salt
from clickmill.modeling.checkpoints.tensors import Checkpoint, TablePart
from clickmill.modeling.features.encoder import load_encoder
from clickmill.modeling.networks import attention, position
from clickmill.modeling.networks.network import Network, Objective
from clickmill.modeling.networks.resizing import Relabelling, Resizing
from clickmill.modeling.training.backend import Backend, initialise
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.local.cpu import CpuBackend
from clickmill.modeling.training.local.gpu import GpuBackend
from clickmill.modeling.training.placement.sharding import make_sharding
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.modeling.training.ranks.world import ChunkTasks, World
from clickmill.storage.store import Spec

#: The state tensors that each optimizer keeps per weight, by torch's names.
_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "adagrad": ("sum",), "sgd": ()}

#: The passes of a table with attention are averaged only above this cosine.
_LEAST_COSINE = 0.4


class Learner:
    """Owns the model and its optimizers, and runs one step. Initialise or load the tables first."""

    def __init__(self, spec: Spec, plan: TrainingPlan, world: World) -> None:
        recipe, features = spec.recipe, spec.manifests.features
        self.recipe, self.plan, self.world = recipe, plan, world

        torch.manual_seed(recipe.seed)
        schema, rates = features.schema, features.base_rates or [_click_rate(spec)]
        network = Network.of(recipe.model, schema, plan.tables, rates)
        # Nodes can differ in memory, so all follow the first rank's placement.
        planned: Any = None
        if world.rank == 0:
            choices = plan.batch_size, world.device.type, plan.rehearsals, plan.backend
            planned = make_sharding(recipe, schema, plan.tables, copy.deepcopy(network), *choices)
        placed, self.sharding = world.gather(planned)[0]

        self.network = network.to(world.device)
        objective = self._objective = Objective(network, recipe, bf16=plan.precision == "bf16")
        encoder = self.encoder = load_encoder(spec.inputs["features"]).to(world.device)
        self.backend: Backend
        if plan.backend == "local":
            local = GpuBackend if world.cuda else CpuBackend
            self.backend = local(encoder, objective, plan, world)
        else:
            from clickmill.modeling.training.sharded.backend import ShardedBackend

            self.backend = ShardedBackend(encoder, objective, plan, world, schema, placed.plan)
        self.dense_optimizer = DenseOptimizer(plan.config, network, plan.table_epsilon)
        #: The tables' sums over the rehearsals, in host memory, by table, first row and column.
        self.rehearsal_sums: dict[tuple[str, int, int], Tensor] = {}
        for part in self.table_parts() if plan.rehearsals > 1 else ():
            place = (part.table, part.first_row, part.first_column)
            self.rehearsal_sums[place] = torch.zeros(part.weight.shape)

    def step(self, batches: Iterator[Batch], step: int) -> Tensor:
        """Train on the next batch. The result, averaged over the ranks, is its loss."""
        # With this, the step number is all the random state that a checkpoint needs.
        generator = torch.default_generator
        if self.world.cuda:
            generator = torch.cuda.default_generators[self.world.device.index]
        # A tensor-parallel group works on the same rows, and must drop the same values out.
        group_number = self.world.rank // self.plan.config.tensor_parallel
        generator.manual_seed(salt("step", self.recipe.seed, step, group_number))
        loss = self.backend.train(batches, self.plan.table_lr(step))
        self.dense_optimizer.step(self.plan.dense_lr(step), self.plan.position_lrs(step))
        return loss

    def score(self, batches: Iterator[Batch], fp32: bool) -> Iterator[tuple[Tensor, ...]]:
        """Each batch's labels, probabilities and weights, on the device.

        The back end must have run out of training batches, and this must be run to its end.
        """
        bf16 = self._objective.bf16
        self._objective.eval().bf16 = bf16 and not fp32
        # Validation's other shapes and mode would each cost a compilation.
        eager = torch.compiler.set_stance("force_eager") if self.plan.compiled else nullcontext()
        with torch.no_grad(), eager:
            for labels, logits, weights in self.backend.score(batches):
                yield labels, self.network.outputs(logits), weights
        self._objective.train().bf16 = bf16

    def table_parts(self, with_replicas: bool = True) -> list[TablePart]:
        """Views of the table rectangles that this rank holds."""
        sums = self.rehearsal_sums
        return [
            replace(part, rehearsal_sum=sums.get((part.table, part.first_row, part.first_column)))
            for part in self.backend.table_parts(with_replicas)
        ]

    def dense_tensors(self) -> dict[str, Tensor]:
        """The dense weights and optimizer state, gathered on rank 0. Every rank must call this."""
        tensors = {f"weights.{name}": t for name, t in self.network.state_dict().items()}
        tensors |= {f"optimizer.{key}": t for key, t in self.dense_optimizer.state.items()}
        # One at a time, so that a GPU never holds more than one besides its shards.
        gathered = ((name, _whole(tensor)) for name, tensor in tensors.items())
        return {name: t.to("cpu", copy=True) for name, t in gathered if self.world.rank == 0}

    def position_biases(self) -> list[Tensor]:
        """Each label's position biases, if there are any. Every rank must call this."""
        found = self.network.position
        labels = () if found is None else (found, *found.other_labels)
        return [_whole(each.get_parameter("biases").detach()).cpu() for each in labels]

    def initialise_tables(self, events: Events) -> None:
        dim, seed = self.recipe.model.embedding_dim, self.recipe.seed
        pieces = [piece for part in self.table_parts() for piece in part.chunks()]
        calls = [partial(initialise, piece, dim, seed) for piece in pieces]
        ChunkTasks(self.world, calls).wait("initialise tables", events)
        self.backend.tables_written()

    def end_rehearsal(self, averaged: bool, events: Events) -> None:
        """Start the tables afresh, and keep them for the average if they count towards it."""
        for part in self.table_parts() if averaged else ():
            assert part.rehearsal_sum is not None
            part.rehearsal_sum.add_(part.weight.cpu())
        self.initialise_tables(events)

    def average_tables(self) -> None:
        """Set the tables to their mean over the first epoch and every rehearsal but the first.

        Attention learns products of embeddings, which no rotation changes. Where it does most of
        the teaching, each pass ends with the tables turned another way, and their mean would lose
        what they learnt. Then they stay as they are. Every rank must call this.
        """
        attended = [table.name for table in self.plan.tables if table.attended]
        alike = all(self._cosine_with_rehearsals(name) > _LEAST_COSINE for name in attended)
        for part in self.table_parts() if alike else ():
            assert part.rehearsal_sum is not None
            part.weight.copy_(part.rehearsal_sum.add_(part.weight.cpu()).div_(self.plan.rehearsals))
        self.rehearsal_sums.clear()
        self.backend.tables_written()

    def _cosine_with_rehearsals(self, table: str) -> float:
        """The cosine between a whole table and its sum over the rehearsals."""
        products = torch.zeros(2, 2)
        for part in self.table_parts():
            if part.table == table and part.rehearsal_sum is not None:
                both = torch.stack([part.weight.cpu(), part.rehearsal_sum]).flatten(1)
                products += both @ both.T
        products = torch.tensor(self.world.gather(products.tolist())).sum(dim=0)
        return float(products[0, 1] / products.diagonal().prod().sqrt())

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
        self.backend.tables_written()
        own, stored = self.network.state_dict(), checkpoint.dense("weights.")
        state = checkpoint.dense("optimizer.") if with_state else {}
        if relabel and self.network.position is None:
            stored = position.without_biases(stored)
        if resizing:
            torch.manual_seed(self.recipe.seed)
            stored, state = resizing.weights(stored), resizing.optimizer_state(state)
        if relabel:
            added = {n: _whole(t) for n, t in own.items() if relabel.is_added(n)}
            stored, state = relabel(stored) | added, relabel(state)
            stored = _with_optional_layers(stored, own)
            state = {key: t for key, t in state.items() if key in self.dense_optimizer.state}
        for name in sorted(own.keys() | stored.keys()):
            if name not in own or name not in stored or own[name].shape != stored[name].shape:
                raise UserError(
                    f"The weights in {checkpoint.folder} do not fit the model, which differs at "
                    f"{name}. Change the model back, or start without that checkpoint."
                )
        self.network.load_state_dict({name: _like(own[name], t) for name, t in stored.items()})
        held = self.dense_optimizer.state
        held |= {key: _like(held[key], tensor) for key, tensor in state.items()}


def _with_optional_layers(stored: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    """A parent's weights with this network's attention and position biases, which may be others.

    An added layer starts so that it changes no score.
    """
    optional = (attention.PREFIX, position.PREFIX)
    fresh = {name: _whole(each) for name, each in own.items() if name.startswith(optional)}
    fresh |= {name: 0 * each for name, each in fresh.items() if name.endswith(".match_weight")}
    kept = (name for name in stored if name in own or not name.startswith(optional))
    return fresh | {name: stored[name] for name in kept}


def _click_rate(spec: Spec) -> float:
    """The click rate of the whole traffic, also where the logs hold only some of its non-clicks."""
    window = spec.manifests.features.window
    others = (window.rows - window.clicks) / spec.recipe.data.logged_negatives
    return window.clicks / (window.clicks + others)


def _whole(tensor: Tensor) -> Tensor:
    """All of a tensor that FSDP may have split. Every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _like(held: Any, tensor: Tensor) -> Tensor:
    """A copy of this rank's part of the tensor, laid out as the one that it holds."""
    tensor = tensor.to(held.device, copy=True)
    if hasattr(held, "full_tensor"):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, held.device_mesh, held.placements, src_data_rank=None)
    return tensor


class DenseOptimizer:
    """Adam, Adagrad or SGD on a network's weights, which may be sharded.

    It calls torch's functional optimizers, because the optimizer classes import the compiler, which
    takes about as long as importing torch. Position biases are like a table's rows, of which some
    are rare, so they always get Adagrad, with rates and an epsilon of their own.
    """

    def __init__(
        self, config: TrainConfig, network: nn.Module, position_epsilon: float = 1e-8
    ) -> None:
        self._kind, self._epsilon = config.dense_optimizer, config.epsilon
        self._weights, self._position_epsilon = dict(network.named_parameters()), position_epsilon
        # One fused update cannot mix weights that are sharded over different meshes.
        self._groups: dict[tuple[str | None, Any], list[str]] = {}
        #: The optimizer's state, keyed by ``WEIGHT.KIND`` as in checkpoints.
        self.state: dict[str, Tensor] = {}
        for name, weight in self._weights.items():
            of_position = name.rpartition(".")[2] if name.startswith(position.PREFIX) else None
            mesh = getattr(weight, "device_mesh", None)
            self._groups.setdefault((of_position, mesh), []).append(name)
            optimizer = "adagrad" if of_position else self._kind
            for kind in _MOMENTS[optimizer]:
                self.state[f"{name}.{kind}"] = torch.zeros_like(weight)
            if optimizer != "sgd":
                # Only the fused Adam counts its steps on the device.
                device = weight.device if optimizer == "adam" else "cpu"
                self.state[f"{name}.step"] = torch.zeros((), device=device)

    @torch.no_grad()
    def step(self, lr: float, position_lrs: Mapping[str, float] = {}) -> None:
        """Update the weights that have a gradient, and clear the gradients."""
        for (of_position, _), group in self._groups.items():
            names = [name for name in group if self._weights[name].grad is not None]
            if of_position:
                self._update(names, "adagrad", position_lrs[of_position], self._position_epsilon)
            else:
                self._update(names, self._kind, lr, self._epsilon)
        for weight in self._weights.values():
            weight.grad = None

    def _update(self, names: list[str], optimizer: str, lr: float, epsilon: float) -> None:
        def state(kind: str) -> list[Tensor]:
            return [self.state[f"{name}.{kind}"] for name in names]

        weights: list[Any] = [self._weights[name] for name in names]
        grads = [weight.grad for weight in weights]
        options: dict[str, Any] = {"lr": lr, "weight_decay": 0.0, "maximize": False}
        if optimizer == "adam":
            options |= {"beta1": 0.9, "beta2": 0.999, "eps": epsilon, "amsgrad": False}
            moments = state("exp_avg"), state("exp_avg_sq")
            adam(weights, grads, *moments, [], state("step"), fused=True, **options)
        elif optimizer == "adagrad":
            sparse = any(grad.is_sparse for grad in grads)
            options |= {"lr_decay": 0.0, "eps": epsilon, "has_sparse_grad": sparse}
            adagrad(weights, grads, state("sum"), state("step"), **options)
        else:
            options |= {"momentum": 0, "dampening": 0, "nesterov": False}
            sgd(weights, grads, [None] * len(names), **options)
