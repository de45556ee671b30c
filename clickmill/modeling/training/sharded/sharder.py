"""The sharder that builds the tables: TorchRec's arguments shardings, with our input exchange."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from clickmill.config.train import TrainConfig
from clickmill.modeling.training.sharded import rec
from clickmill.modeling.training.sharded.exchange import Exchange


class Sharder(rec.EmbeddingBagCollectionSharder):
    """Shards the tables with ``Exchange`` as their input dist.

    ``ragged`` says whether the bags' lengths vary, and ``bf16`` whether embeddings are bf16.
    """

    def __init__(self, ragged: bool = True, bf16: bool = False, codecs: Any = None) -> None:
        fused = {"output_dtype": rec.SparseType.BF16} if bf16 else None
        super().__init__(fused_params=fused, qcomm_codecs_registry=codecs)
        self._ragged, self._bf16 = ragged, bf16

    def sharding_types(self, compute_device_type: str) -> list[str]:
        # TorchRec offers the row-wise types on CUDA only, yet they work on gloo as well.
        return super().sharding_types("cuda")

    def shard(
        self, module: Any, params: Any, env: Any, device: Any = None, module_fqn: Any = None
    ) -> nn.Module:
        arguments = (module, params, env, self.fused_params, device, self.qcomm_codecs_registry)
        return _ShardedTables(self._ragged, self._bf16, *arguments, module_fqn=module_fqn)


def make_sharder(config: TrainConfig, ragged: bool, bf16: bool, device: torch.device) -> Sharder:
    """Build the sharder for ``train.collectives``. Embeddings already in bf16 need no codec."""
    if bf16 or config.collectives == "fp32":
        return Sharder(ragged, bf16)
    # Gradients are too small for fp16, so they travel as bf16 in either case.
    codecs = rec.QCommsConfig(rec.CommType(config.collectives), rec.CommType.BF16)
    return Sharder(ragged, codecs=rec.get_qcomm_codecs_registry(codecs, device=device))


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
        return _Sharding(sharding, tables, env.world_size, self._ragged, self._bf16, device)


class _Sharding:
    """Wraps one of TorchRec's shardings, to replace its input dist and cast its lookup's output."""

    def __init__(
        self,
        inner: Any,
        tables: Sequence[Any],
        ranks: int,
        ragged: bool,
        bf16: bool,
        device: torch.device,
    ) -> None:
        self._inner, self._ranks, self._device = inner, ranks, device
        self._ragged, self._bf16 = ragged, bf16
        self._tables = {key: t for t in tables for key in t.embedding_config.feature_names}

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
