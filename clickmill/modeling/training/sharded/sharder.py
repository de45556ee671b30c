"""The embedding tables as TorchRec sees them, and the sharder that adds our input exchange.

TorchRec's own exchange allows for batches of any size, and waits for the device ten times in each
step for each kind of sharding. Our ranks' batches are equally large, which leaves at most one wait.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clickmill.config.train import TrainConfig
from clickmill.modeling.training.backend import padded_width
from clickmill.modeling.training.sharded import rec
from clickmill.schema.columns import TableSpec

#: The tables' module name within the model, by which a sharding plan refers to them.
TABLES = "tables"


def table_keys(tables: Sequence[TableSpec]) -> dict[str, str]:
    """TorchRec's name for each table. A column's own name may not be a valid module name."""
    return {table.name: f"t{number}" for number, table in enumerate(tables)}


def bag_keys(tables: Sequence[TableSpec]) -> dict[str, list[str]]:
    """By feature, TorchRec's name for each of its bags. TorchRec calls a bag a feature."""
    keys: dict[str, list[str]] = {}
    for table, key in zip(tables, table_keys(tables).values(), strict=True):
        names = (f"{key}_{place}" if place else key for place in itertools.count())
        keys |= {feature: [*itertools.islice(names, n)] for feature, n in table.bags.items()}
    return keys


def make_tables(
    config: TrainConfig, tables: Sequence[TableSpec], epsilon: float
) -> rec.EmbeddingBagCollection:
    """Build the tables on the meta device, with their optimizer fused into backward."""
    keys, by_feature = table_keys(tables), bag_keys(tables)
    bags = [
        rec.EmbeddingBagConfig(
            name=key,
            feature_names=[bag for name in table.features for bag in by_feature[name]],
            num_embeddings=table.rows,
            embedding_dim=padded_width(table),
        )
        for key, table in zip(keys.values(), tables, strict=True)
    ]
    collection = rec.EmbeddingBagCollection(bags, device=torch.device("meta"))
    kind, settings = table_optimizer(config, epsilon)
    for name, key in keys.items():
        if config.sharding_of(name) != "data_parallel":
            weights = collection.embedding_bags[key].parameters()
            rec.apply_optimizer_in_backward(kind, weights, settings)
    return collection


def table_optimizer(
    config: TrainConfig, epsilon: float
) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The class of the tables' optimizer, and its arguments."""
    if config.table_optimizer == "sgd":
        return torch.optim.SGD, {"lr": config.table_lr}
    rowwise = config.table_optimizer == "rowwise_adagrad"
    kind = rec.RowWiseAdagrad if rowwise else torch.optim.Adagrad
    return kind, {"lr": config.table_lr, "eps": epsilon}


class Exchange(nn.Module):
    """Sends each rank the indices of its tables, as TorchRec's input dist for one sharding type.

    Each table's rows are divided evenly within a group of neighbouring ranks: one rank for
    table-wise sharding, a node for table-row-wise, and all ranks for row-wise.
    """

    def __init__(
        self, group_keys: list[list[str]], table_rows: list[int], ragged: bool, device: torch.device
    ) -> None:
        """``table_rows`` is in the keys' order. ``ragged`` says whether the bags' lengths vary."""
        super().__init__()
        self._ranks, groups = dist.get_world_size(), len(group_keys)
        self._group_size = size = self._ranks // groups
        self._keys = [*group_keys[dist.get_rank() // size]]
        self._keys_per_rank = [len(keys) for keys in group_keys for _ in range(size)]
        edges = itertools.pairwise([0, *itertools.accumulate(map(len, group_keys))])
        by_receiver = [
            block * len(table_rows) + key
            for first, last in edges
            for block in range(size)
            for key in range(first, last)
        ]
        # The pooled embeddings are first summed within a group, and then sent between the groups.
        senders = [group * size + place for place in range(size) for group in range(groups)]
        held = len(self._keys)
        by_key = [rank * held + key for key in range(held) for rank in senders]
        self._by_receiver = torch.tensor(by_receiver, dtype=torch.int32, device=device)
        self._by_key = torch.tensor(by_key, dtype=torch.int32, device=device)
        self._block_rows = torch.tensor([-(-rows // size) for rows in table_rows], device=device)
        self._constant = size == 1 and not ragged
        #: With constant bag lengths, the received lengths and their totals, cached by batch size.
        self._cached: dict[int, tuple[Tensor, list[int]]] = {}

    def forward(self, bags: rec.KeyedJaggedTensor) -> "_Deferred":
        """Start the exchange. The pipeline waits twice: for the lengths, then for the indices."""
        if self._ranks == 1:
            return _Deferred(lambda: _Deferred(lambda: bags))
        rows, lengths, indices = bags.stride(), bags.lengths(), bags.values()
        if self._group_size > 1:
            # Unless asked for their sequence, FBGEMM places a bag's indices in any order.
            in_order = torch.are_deterministic_algorithms_enabled()
            lengths, indices, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
                lengths, indices, False, in_order, self._block_rows, self._group_size
            )
            if self._group_size < self._ranks:
                lengths, indices = _reorder(self._by_receiver, lengths, indices, rows)
        if rows in self._cached:
            return _Deferred(lambda: self._send_indices(indices, rows, *self._cached[rows]))
        sent = [count * rows for count in self._keys_per_rank]
        received, work = _all_to_all(lengths, sent, [len(self._keys) * rows] * self._ranks)

        def send_indices() -> _Deferred:
            work.wait()
            totals = torch.cat([lengths, received]).view(-1, rows).sum(dim=1).tolist()
            if self._constant:
                self._cached[rows] = received, totals
            return self._send_indices(indices, rows, received, totals)

        return _Deferred(send_indices)

    def _send_indices(
        self, indices: Tensor, rows: int, lengths: Tensor, totals: list[int]
    ) -> "_Deferred":
        """Send the indices. ``totals`` counts them per key: for each receiver, then each sender."""
        keys, counts = len(self._keys), iter(totals)
        sent = [sum(itertools.islice(counts, count)) for count in self._keys_per_rank]
        by_sender = [[*itertools.islice(counts, keys)] for _ in range(self._ranks)]
        received, work = _all_to_all(indices, sent, [*map(sum, by_sender)])

        def arrived() -> rec.KeyedJaggedTensor:
            work.wait()
            bag_lengths, values = lengths, received
            if keys:
                bag_lengths, values = _reorder(self._by_key, lengths, received, rows)
            return rec.KeyedJaggedTensor(
                self._keys,
                values=values,
                lengths=bag_lengths,
                stride=rows * self._ranks,
                length_per_key=[*map(sum, zip(*by_sender, strict=True))],
            )

        return _Deferred(arrived)


def _all_to_all(values: Tensor, sent: list[int], received: list[int]) -> tuple[Tensor, Any]:
    result = values.new_empty(sum(received))
    return result, dist.all_to_all_single(result, values, received, sent, async_op=True)


def _reorder(order: Tensor, lengths: Tensor, indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    # Without the total, the operator would read it back from the device.
    lengths, indices, _ = torch.ops.fbgemm.permute_2D_sparse_data(
        order, lengths.view(-1, rows), indices, None, len(indices)
    )
    return lengths.view(-1), indices


class _Deferred(rec.Awaitable):
    """An awaitable that calls ``finish`` when it is waited for."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = finish

    def _wait_impl(self) -> Any:
        return self._finish()


class Sharder(rec.EmbeddingBagCollectionSharder):
    """Shards the tables with ``Exchange`` as their input dist.

    ``ragged`` says whether the bags' lengths vary, and ``bf16`` whether embeddings are bf16.
    """

    def __init__(self, ragged: bool = True, bf16: bool = False, codecs: Any = None) -> None:
        fused = {"output_dtype": rec.SparseType.BF16} if bf16 else None
        super().__init__(fused_params=fused, qcomm_codecs_registry=codecs)
        self._ragged, self._bf16 = ragged, bf16

    @classmethod
    def of(cls, config: TrainConfig, ragged: bool, bf16: bool, device: torch.device) -> Self:
        """The sharder for ``train.collectives``. Embeddings already in bf16 need no codec."""
        if bf16 or config.collectives == "fp32":
            return cls(ragged, bf16)
        # Gradients are too small for fp16, so they travel as bf16 in either case.
        codecs = rec.QCommsConfig(rec.CommType(config.collectives), rec.CommType.BF16)
        return cls(ragged, codecs=rec.get_qcomm_codecs_registry(codecs, device=device))

    def sharding_types(self, compute_device_type: str) -> list[str]:
        # TorchRec offers the row-wise types on CUDA only, yet they work on gloo as well.
        return super().sharding_types("cuda")

    def shard(
        self, module: Any, params: Any, env: Any, device: Any = None, module_fqn: Any = None
    ) -> nn.Module:
        arguments = (module, params, env, self.fused_params, device, self.qcomm_codecs_registry)
        return _ShardedTables(self._ragged, self._bf16, *arguments, module_fqn=module_fqn)


class _ShardedTables(rec.ShardedEmbeddingBagCollection):
    """TorchRec's sharded collection, with each sharding wrapped in ``_Sharding``."""

    def __init__(self, ragged: bool, bf16: bool, *arguments: Any, **options: Any) -> None:
        self._ragged, self._bf16 = ragged, bf16
        super().__init__(*arguments, **options)

    def create_embedding_bag_sharding(
        self, tables: Sequence[Any], env: Any, device: torch.device, **options: Any
    ) -> Any:
        sharding = super().create_embedding_bag_sharding(tables, env, device, **options)
        if tables[0].param_sharding.sharding_type == "data_parallel":
            return sharding
        by_key = {key: table for table in tables for key in table.embedding_config.feature_names}
        return _Sharding(sharding, by_key, env.world_size, self._ragged, self._bf16, device)


@dataclass(eq=False)
class _Sharding:
    """Wraps one of TorchRec's shardings, to replace its input dist and cast its lookup's output."""

    _inner: Any
    #: TorchRec's description of the table that each feature reads.
    _tables: dict[str, Any]
    _ranks: int
    _ragged: bool
    _bf16: bool
    _device: torch.device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def create_input_dist(self) -> Exchange:
        keys = self._inner.feature_names()
        places = [self._tables[key].param_sharding for key in keys]
        if places[0].sharding_type in ("table_wise", "column_wise"):
            groups = self._inner.feature_names_per_rank()
        else:
            size = len(places[0].ranks)
            groups = [[] for _ in range(self._ranks // size)]
            for key, place in zip(keys, places, strict=True):
                groups[place.ranks[0] // size].append(key)
        rows = [self._tables[key].embedding_config.num_embeddings for key in keys]
        return Exchange(groups, rows, self._ragged, self._device)

    def create_lookup(self) -> nn.Module:
        lookup = self._inner.create_lookup()
        if self._bf16:
            # A rank with no table of this type returns fp32, and would misread the others' bf16.
            lookup.register_forward_hook(lambda module, inputs, pooled: pooled.bfloat16())
        return lookup
