"""The model as it is trained: encoder, TorchRec tables, dense network and loss.

``Inputs`` encodes a ``Batch`` as dense features and embedding indices. The tables look those up,
``Head`` puts the embeddings in order, and ``Objective`` runs the network and gives the loss.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks.network import Network
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.sharded import rec


class ShardedModel(nn.Module):
    """The whole model. TorchRec's pipeline traces its forward, and runs ``inputs`` a step ahead."""

    def __init__(self, inputs: "Inputs", tables: rec.EmbeddingBagCollection, head: "Head") -> None:
        super().__init__()
        self.inputs, self.tables, self.head = inputs, tables, head

    def __setattr__(self, name: str, value: Any) -> None:
        # The pipeline puts a wrapper in place of ``inputs``, and the wrapper's own attribute then
        # shows in the buffers' names (torchrec#2503). As a plain attribute it gets the calls, and
        # the tree of modules stays as it was.
        self.__dict__.pop(name, None)
        if isinstance(value, rec.PipelinedPostproc):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        encoded = self.inputs(batch)
        result = self.head(batch, encoded[0], self.tables(encoded[1]))
        return result[0], (result[1], result[2], batch.labels, batch.weights)


class Inputs(nn.Module):
    """Encodes a batch, with its embedding indices as the bags that TorchRec looks up."""

    def __init__(self, encoder: Encoder, keys: Sequence[str], compiled: bool = False) -> None:
        super().__init__()
        self.encoder, self.keys = encoder, [*keys]
        #: Whether the bags' lengths vary from row to row.
        self.ragged = bool(encoder.in_list.any())
        self._lengths: dict[int, tuple[Tensor, Tensor]] = {}
        self._encode = torch.compile(self._by_table, dynamic=False) if compiled else self._by_table

    def _by_table(self, dense: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The dense features, every slot's index bag by bag, and ragged bags' lengths."""
        dense, indices = self.encoder(dense, ids)
        if not self.encoder.has_lists:
            return dense, indices.T.flatten(), None
        tables = indices.split(self.encoder.bag_slots, dim=1)
        values = torch.cat([table.flatten() for table in tables])
        if not self.ragged:
            return dense, values, None
        lengths = [(table >= 0).sum(dim=1, dtype=torch.int32) for table in tables]
        return dense, values, torch.cat(lengths)

    def forward(self, batch: Batch) -> tuple[Tensor, rec.KeyedJaggedTensor]:
        dense, values, lengths = self._encode(batch.dense, batch.ids)
        size, slots = len(dense), self.encoder.bag_slots
        if lengths is not None:
            per_key = lengths.view(-1, size).sum(dim=1).tolist()
            # Given their number, finding the filled slots needs no second wait for the device.
            filled = (values >= 0).nonzero_static(size=sum(per_key)).squeeze(1)
            return dense, rec.KeyedJaggedTensor(
                self.keys, values[filled], lengths=lengths, stride=size, length_per_key=per_key
            )
        if size not in self._lengths:
            lengths = torch.tensor(slots, dtype=torch.int32).repeat_interleave(size)
            offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
            self._lengths[size] = lengths.to(values.device), offsets.to(values.device)
        lengths, offsets = self._lengths[size]
        # Sizes that TorchRec is not told, it reads back from the device, which stalls a GPU.
        per_key = [size * count for count in slots]
        return dense, rec.KeyedJaggedTensor(
            keys=self.keys,
            values=values,
            lengths=lengths,
            offsets=offsets,
            stride=size,
            length_per_key=per_key,
            offset_per_key=[0, *itertools.accumulate(per_key)],
        )


class Head(nn.Module):
    """Hands the pooled embeddings to the objective, in the order of the columns."""

    def __init__(
        self, network: Network, objective: nn.Module, encoder: Encoder, keys: list[str], dim: int
    ) -> None:
        super().__init__()
        self.network, self.keys, self.dim = network, keys, dim
        # TorchRec's own wrapper would replicate the whole model, and broadcast the vocabulary at
        # every step. Ours stays out of the tree of modules, where it would rename the weights,
        # and make load_state_dict skip them.
        self.__dict__["objective"] = objective
        self.__dict__["encoder"] = encoder  # ``Inputs`` holds it.
        self._key_order: Tensor | None = None

    def train(self, mode: bool = True) -> Self:
        self.__dict__["objective"].train(mode)
        return super().train(mode)

    def settle_buckets(self) -> None:
        """Make DDP regroup its gradients now, as it does once after its first backward.

        Otherwise the first step after a restart would add three or more ranks' gradients in
        another order than an undisturbed run, and give other bits.
        """
        zeros = self.network.prior.new_zeros(2, self.network.labels).squeeze(1)
        positions = None if self.network.position is None else zeros.new_zeros(2, dtype=torch.int64)
        with torch.compiler.set_stance("force_eager"):
            inputs = self.network.zero_inputs(2)
            self.__dict__["objective"](inputs, zeros, zeros, positions)[0].backward()
        self.network.zero_grad()

    def forward(self, batch: Batch, scaled: Tensor, pooled: rec.KeyedTensor) -> tuple[Tensor, ...]:
        embeddings = pooled.values().view(len(scaled), len(self.keys), -1)
        if pooled.keys() != self.keys:  # Their order follows the sharding plan.
            if self._key_order is None:
                order = [pooled.keys().index(key) for key in self.keys]
                self._key_order = torch.tensor(order, device=scaled.device)
            embeddings = embeddings.index_select(1, self._key_order)
        if embeddings.shape[2] != self.dim:
            embeddings = embeddings[:, :, : self.dim]
        inputs = self.__dict__["encoder"].inputs_of_bags(scaled, embeddings, batch.dense, batch.ids)
        return self.__dict__["objective"](inputs, batch.labels, batch.weights, batch.positions)
