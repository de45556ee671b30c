"""The encoder: raw values to model inputs, the same module in training and in every export."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from clickmill import storage
from clickmill.core.hashing import scramble
from clickmill.modeling.features import ENCODER_FILE
from clickmill.modeling.features.vector_scaling import MEAN, VectorScaling
from clickmill.scorer.kinds import KINDS


class Encoder(nn.Module):
    """Maps ``dense`` and ``ids`` to scaled dense values with missing flags, and embedding indices.

    The indices have one slot for each of ``ids``, then one for each dense feature that has buckets.
    Slots after the end of a multi-hot list hold -1. ``multi_hot_sizes`` makes several of one slot.
    """

    #: By kind of feature that has a layer of its own, the range of its slots in ``dense``.
    unencoded: dict[str, tuple[int, int]]
    #: For each list with attention: its place among the features, and the range of its slots.
    attended: list[tuple[int, int, int]]

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        hashed, lists = "hash_moduli" in tensors, tensors["list_slots"].tolist()
        singles = len(tensors["hash_moduli" if hashed else "moduli"]) - len(lists)
        slots = torch.tensor([1] * singles + lists, dtype=torch.int64)
        self.numbers = _Dense(tensors["mean"], tensors["scale"])
        self.ids = _Hash(tensors, slots) if hashed else _Vocabulary(tensors, slots)
        self.buckets = _Buckets(tensors["boundaries"]) if "boundaries" in tensors else None
        self.in_list = nn.Buffer(torch.arange(int(slots.sum())) >= singles)
        self.multi_hot = None
        if "multi_hot_sizes" in tensors:
            self.multi_hot = MultiHot(tensors, slots)
            slots = torch.cat([tensors["multi_hot_sizes"], slots[singles:]])
        #: Whether slots have to be added up, feature by feature.
        self.has_lists = bool(lists) or self.multi_hot is not None
        #: How many slots each feature has, and the table that it reads.
        self.feature_slots = slots.tolist() + [1] * len(tensors.get("boundaries", ()))
        self.feature_tables = [*range(len(self.feature_slots))]
        if "feature_tables" in tensors:
            self.feature_tables = tensors["feature_tables"].tolist()
        starts = [0, *accumulate(self.feature_slots)]
        attended = tensors["attended"].tolist() if "attended" in tensors else []
        self.attended = [(place, starts[place], starts[place + 1]) for place in attended]
        #: How many slots each bag has. Training's tables give a sum of embeddings for each bag,
        #: which is a feature, or one slot of a list that is pooled by attention.
        self.bag_slots = [
            size
            for place, count in enumerate(self.feature_slots)
            for size in ([1] * count if place in attended else [count])
        ]
        self.averaging = None
        if "pooling_powers" in tensors:
            self.averaging = Averaging(tensors["pooling_powers"], [1] * singles + lists)
        self.vectors = VectorScaling(tensors) if MEAN in tensors else None
        ranges = {name: tensors.get(f"unencoded.{name}") for name in KINDS}
        self.unencoded = {n: (int(r[0]), int(r[1])) for n, r in ranges.items() if r is not None}
        self.dense_width = max([len(tensors["mean"]), *(end for _, end in self.unencoded.values())])

    def forward(self, dense: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        indices = self.ids(ids)
        if self.has_lists:
            indices = indices.masked_fill(self.in_list & (ids < 0), -1)
        if self.multi_hot is not None:
            indices = self.multi_hot(indices)
        if self.buckets is not None:
            indices = torch.cat([indices, self.buckets(dense)], dim=1)
        return self.numbers(dense), indices

    def network_inputs(
        self, scaled: Tensor, sums: Tensor, dense: Tensor, ids: Tensor
    ) -> dict[str, Tensor]:
        """A network's named inputs, given the raw values and each feature's sum of embeddings."""
        if self.averaging is not None:
            sums = self.averaging(sums, ids)
        inputs = {"dense": scaled, "embeddings": sums}
        for name, place in self.unencoded.items():
            inputs[name] = dense[:, place[0] : place[1]]
        if self.vectors is not None:
            inputs["vector"] = self.vectors(inputs["vector"])
        return inputs

    def inputs_of_bags(
        self, scaled: Tensor, bags: Tensor, dense: Tensor, ids: Tensor
    ) -> dict[str, Tensor]:
        """As ``network_inputs``, given each bag's sum, and with the inputs of attention."""
        if not self.attended:
            return self.network_inputs(scaled, bags, dense, ids)
        widths, next_place = [], 0
        for place, start, stop in self.attended:
            widths += [place - next_place, stop - start]
            next_place = place + 1
        # One split has one concatenation for its backward. Each slice would fill a whole tensor.
        parts = [*bags.split([*widths, len(self.feature_slots) - next_place], dim=1)]
        items = parts[1::2]
        parts[1::2] = [bags.new_zeros(len(bags), 1, bags.shape[2])] * len(items)
        inputs = self.network_inputs(scaled, torch.cat(parts, dim=1), dense, ids)
        self.add_items(inputs, items, ids)
        return inputs

    def add_items(self, inputs: dict[str, Tensor], items: list[Tensor], ids: Tensor) -> None:
        """Add the inputs of attention, given the embeddings of each attended list's slots."""
        for number, (place, start, stop) in enumerate(self.attended):
            inputs[f"items {place}"] = items[number]
            inputs[f"filled {place}"] = (ids[:, start:stop] >= 0).float()

    def slot_bags(self) -> Tensor:
        """The bag that each slot belongs to."""
        return torch.repeat_interleave(torch.tensor(self.bag_slots))

    def slot_features(self) -> Tensor:
        """The feature that each slot belongs to."""
        return torch.repeat_interleave(torch.tensor(self.feature_slots))

    def slot_tables(self) -> Tensor:
        """The table that each slot reads."""
        return torch.tensor(self.feature_tables)[self.slot_features()]


class Averaging(nn.Module):
    """Divides each feature's sum of embeddings by a power of their number.

    Tables only ever add up, because a mean of each shard's part would be wrong where a table is
    split by rows.
    """

    def __init__(self, powers: Tensor, slots: list[int]) -> None:
        super().__init__()
        features = torch.repeat_interleave(torch.tensor(slots))
        self.members = nn.Buffer(nn.functional.one_hot(features, len(powers)).float())
        self.powers = nn.Buffer(-powers)

    def forward(self, sums: Tensor, ids: Tensor) -> Tensor:
        lengths = (ids >= 0).float() @ self.members
        return sums * lengths.clamp(min=1.0).pow(self.powers).unsqueeze(2).to(sums.dtype)


def load_encoder(folder: str) -> Encoder:
    """The encoder in the features stage's output."""
    with storage.checked_copy(storage.join(folder, ENCODER_FILE)) as path:
        return Encoder(safetensors.torch.load_file(path))


class _Dense(nn.Module):
    """Standardises the signed logarithm of each dense feature, and flags missing values."""

    def __init__(self, mean: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(mean), nn.Buffer(scale)

    def forward(self, dense: Tensor) -> Tensor:
        dense = dense[:, : self.mean.shape[0]]
        missing = torch.isnan(dense)
        logs = torch.sign(dense) * torch.log1p(dense.abs())
        # Far beyond the training range the network's answer means nothing, and could overflow.
        standard = ((logs - self.mean) * self.scale).clamp(-16.0, 16.0)
        return torch.cat([standard.masked_fill(missing, 0.0), missing.to(dense.dtype)], dim=1)


class _Buckets(nn.Module):
    """Maps each dense feature to its bucket's embedding index, which is 0 for a missing value."""

    def __init__(self, boundaries: Tensor) -> None:
        super().__init__()
        self.boundaries = nn.Buffer(boundaries)

    def forward(self, dense: Tensor) -> Tensor:
        dense = dense[:, : self.boundaries.shape[0]]
        # Comparing raw values, not their logs, gives the same bucket in every runtime.
        if not torch.jit.is_scripting() and self._trains_eagerly_on_a_cpu(dense):
            # With floats for an answer, and rows last, a CPU compares many values at once.
            flags = dense.new_empty(*self.boundaries.shape, len(dense))
            torch.gt(dense.T.contiguous().unsqueeze(1), self.boundaries.unsqueeze(2), out=flags)
            above = flags.sum(dim=1).T.long()
        else:
            above = (dense.unsqueeze(2) > self.boundaries).sum(dim=2)
        return above + (~torch.isnan(dense)).to(above.dtype)

    @torch.jit.unused
    def _trains_eagerly_on_a_cpu(self, dense: Tensor) -> bool:
        return self.training and dense.is_cpu and not torch.compiler.is_compiling()


class _Hash(nn.Module):
    """Maps ids to embedding indices by their remainders. Index 0 is for a missing id."""

    def __init__(self, tensors: Mapping[str, Tensor], slots: Tensor) -> None:
        super().__init__()
        self.moduli = nn.Buffer(tensors["hash_moduli"].repeat_interleave(slots))

    def forward(self, ids: Tensor) -> Tensor:
        return (ids % self.moduli + 1).masked_fill(ids < 0, 0)

    @torch.jit.export
    def of_slots(self, ids: Tensor, slots: Tensor) -> Tensor:
        return (ids % self.moduli[slots] + 1).masked_fill(ids < 0, 0)


class _Vocabulary(nn.Module):
    """Maps ids to embedding indices by the hash table that ``vocabulary.build_lookup`` makes."""

    def __init__(self, tensors: Mapping[str, Tensor], slots: Tensor) -> None:
        super().__init__()
        # [2, slots], because every runtime broadcasts slowly along a short last axis.
        self.moduli = nn.Buffer(tensors["moduli"].T.repeat_interleave(slots, dim=1).contiguous())
        self.offsets = nn.Buffer(tensors["offsets"].T.repeat_interleave(slots, dim=1).contiguous())
        self.slot_ids = nn.Buffer(tensors["slot_ids"])
        self.slot_rows = nn.Buffer(tensors["slot_rows"])

    def forward(self, ids: Tensor) -> Tensor:
        return self.find(ids, self.moduli, self.offsets)

    @torch.jit.export
    def of_slots(self, ids: Tensor, slots: Tensor) -> Tensor:
        return self.find(ids, self.moduli[:, slots], self.offsets[:, slots])

    def find(self, ids: Tensor, moduli: Tensor, offsets: Tensor) -> Tensor:
        wanted = ids.unsqueeze(1)
        slots = wanted % moduli + offsets
        found = self.slot_ids.index_select(0, slots.flatten()).view_as(slots) == wanted
        indices = self.slot_rows.index_select(0, slots.flatten()).view_as(slots) * found
        return (indices[:, 0] + indices[:, 1]).to(torch.int64)


class MultiHot(nn.Module):
    """Adds synthetic indices after each sparse feature's own, and none to a multi-hot feature."""

    def __init__(self, tensors: Mapping[str, Tensor], slots: Tensor) -> None:
        super().__init__()
        sizes = tensors["multi_hot_sizes"]
        copies = torch.tensor(sizes.tolist() + [1] * int(slots[len(sizes) :].sum()))
        self.sources = nn.Buffer(torch.repeat_interleave(copies))
        self.own = nn.Buffer(self.sources != torch.cat([torch.tensor([-1]), self.sources[:-1]]))
        rows = tensors["multi_hot_rows"].repeat_interleave(slots)
        self.table_rows = nn.Buffer(rows[self.sources])
        self.pareto, self.prime = bool(tensors["multi_hot_pareto"]), 2**31 - 1
        bits = scramble(np.arange(3 * len(self.sources)), "multi-hot") % np.uint64(self.prime)
        self.factors = nn.Buffer(torch.from_numpy(bits.astype(np.int64)).view(3, -1))

    def forward(self, indices: Tensor) -> Tensor:
        indices = indices.index_select(1, self.sources)
        draws = (indices * self.factors[0] + self.factors[1]) % self.prime
        draws = (draws * indices + self.factors[2]) % self.prime
        if self.pareto:
            # The reference's shape of 1/4 gives u^-4 - 1 for a uniform u. This has 15 bits after
            # the point, and keeps u above 1/257, which cuts the tail off at about 2^32.
            inverse = torch.full_like(draws, 257 * 8_388_608 * 32_768) // (draws + 8_388_608)
            square = inverse * inverse // 32_768
            draws = square * square // 1_073_741_824 - 1
        return torch.where(self.own, indices, draws % self.table_rows)
