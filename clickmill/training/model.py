"""The model as it is trained: encoder, TorchRec tables, dense network and loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from clickmill.features.encoder import Encoder
from clickmill.training.batches import Batch
from clickmill.training.rec import (
    EmbeddingBagCollection,
    KeyedJaggedTensor,
    KeyedTensor,
    PipelinedPostproc,
)


class ClickModel(nn.Module):
    """The pipeline traces this forward, and runs ``inputs`` a step ahead, before the exchange."""

    def __init__(self, inputs: "Inputs", tables: EmbeddingBagCollection, head: "Head") -> None:
        super().__init__()
        self.inputs, self.tables, self.head = inputs, tables, head

    def __setattr__(self, name: str, value: Any) -> None:
        # The pipeline puts a wrapper in place of ``inputs``, and the wrapper's own attribute then
        # shows in the buffers' names (torchrec#2503). As a plain attribute it gets the calls, and
        # the tree of modules stays as it was.
        self.__dict__.pop(name, None)
        if isinstance(value, PipelinedPostproc):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        encoded = self.inputs(batch)
        result = self.head(encoded[0], self.tables(encoded[1]), batch.labels, batch.weights)
        return result[0], (result[1], result[2], batch.labels, batch.weights)


class Inputs(nn.Module):
    def __init__(self, encoder: Encoder, keys: Sequence[str]) -> None:
        super().__init__()
        self.encoder, self.keys = encoder, [*keys]

    def forward(self, batch: Batch) -> tuple[Tensor, KeyedJaggedTensor]:
        numbers, rows = self.encoder(batch.dense, batch.ids)
        if self.encoder.has_lists:
            return numbers, self._bags(rows)
        size, values = len(rows), rows.T.flatten()
        # Sizes that TorchRec is not told, it reads back from the device, which stalls a GPU.
        return numbers, KeyedJaggedTensor(
            keys=self.keys,
            values=values,
            lengths=torch.ones(len(values), dtype=torch.int32, device=values.device),
            offsets=torch.arange(len(values) + 1, dtype=torch.int32, device=values.device),
            stride=size,
            length_per_key=[size] * len(self.keys),
            offset_per_key=list(range(0, len(values) + 1, size)),
        )

    def _bags(self, rows: Tensor) -> KeyedJaggedTensor:
        """Bags are summed, which, unlike a mean, stays right when a table is split by rows."""
        tables = rows.split(self.encoder.table_slots, dim=1)
        slots = torch.cat([table.flatten() for table in tables])
        lengths = torch.cat([(table >= 0).sum(dim=1, dtype=torch.int32) for table in tables])
        return KeyedJaggedTensor(self.keys, slots[slots >= 0], lengths=lengths, stride=len(rows))


class Head(nn.Module):
    """Gives what is minimised, the log loss within it, and the logits."""

    def __init__(
        self,
        network: nn.Module,
        keys: Sequence[str],
        dim: int,
        bf16: bool,
        kept_negatives: float,
        l2: float,
    ) -> None:
        super().__init__()
        self.network, self.keys, self.dim, self.bf16 = network, [*keys], dim, bf16
        # Only the network is replicated. TorchRec's own wrapper would take the whole model, and
        # broadcast the vocabulary at every step. Ours stays out of the tree of modules, where it
        # would rename the weights, and make load_state_dict skip them.
        self.__dict__["replicated"] = network
        if dist.get_world_size() > 1:
            self.__dict__["replicated"] = DistributedDataParallel(
                network, forward_sync_buffers=False, gradient_as_bucket_view=True
            )
        # Dropping negatives raises the odds of a click by a known factor. Adding it in the loss
        # alone leaves the model's own logit calibrated on the whole data.
        self.sampling_shift = -math.log(kept_negatives)
        self.l2 = l2
        self._key_order: Tensor | None = None

    def settle_buckets(self, numbers: int, device: torch.device) -> None:
        """Make DDP regroup its gradients now, as it does once after its first backward.

        Otherwise the first step after a restart would add three or more ranks' gradients in
        another order than an undisturbed run, and give other bits.
        """
        embeddings = torch.zeros(2, len(self.keys), self.dim, device=device, requires_grad=True)
        dense = torch.zeros(2, numbers, device=device)
        self.__dict__["replicated"](dense, embeddings).sum().backward()
        self.network.zero_grad()

    def forward(
        self, numbers: Tensor, pooled: KeyedTensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        embeddings = pooled.values().view(len(numbers), len(self.keys), -1)
        if pooled.keys() != self.keys:  # Their order follows the sharding plan.
            if self._key_order is None:
                order = [pooled.keys().index(key) for key in self.keys]
                self._key_order = torch.tensor(order, device=numbers.device)
            embeddings = embeddings.index_select(1, self._key_order)
        if embeddings.shape[2] != self.dim:
            embeddings = embeddings[:, :, : self.dim]
        with torch.autocast(numbers.device.type, torch.bfloat16, enabled=self.bf16):
            logits = self.__dict__["replicated"](
                numbers, embeddings.bfloat16() if self.bf16 else embeddings
            )
        loss = nn.functional.binary_cross_entropy_with_logits(
            logits + self.sampling_shift, labels, weights, reduction="sum"
        )
        penalty = self.l2 / 2 * (embeddings.square().sum((1, 2)) @ weights) if self.l2 else 0
        return loss + penalty, loss.detach(), logits.detach()
