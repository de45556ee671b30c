"""A model's dense network: alone, with the encoder and tables to score, and with its loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from clickmill.config.model import ModelConfig
from clickmill.config.recipe import Recipe
from clickmill.labels import LabelKind, binary
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks import build_model
from clickmill.modeling.networks.attention import AttendedList, TargetAttention
from clickmill.modeling.networks.position import PositionBias
from clickmill.schema.columns import Schema, TableSpec, embedded_features
from clickmill.scorer.kinds.kind import Feature, FeatureKind

#: From embedding indices ``[batch, slots]`` to embeddings ``[batch, slots, dim]``.
Tables = Callable[[Tensor], Tensor]


class Network(nn.Module):
    """The model that a recipe names, between the features' own layers and the labels' priors.

    Its inputs, from ``Encoder.network_inputs``, are ``dense``, ``embeddings``, and under its name
    the raw values of each kind of feature that has a layer. That layer's embeddings follow those of
    the tables, so every model takes just ``(dense, embeddings)``. A list with attention has zeros
    for its embedding, and two more inputs, from which its ``TargetAttention`` computes one.

    The model's outputs are added to those that predict each label's mean, so that training starts
    out calibrated. With several labels, they have a last axis of labels.
    """

    def __init__(
        self,
        config: ModelConfig,
        dense_features: int,
        embeddings: int,
        labels: Sequence[tuple[LabelKind, float]] = ((binary.KIND, 0.5),),
        with_layers: Mapping[FeatureKind, Sequence[Feature]] = {},
        attended: Sequence[AttendedList] = (),
    ) -> None:
        """``embeddings`` counts the features that read a table. ``labels`` has each one's mean."""
        super().__init__()
        # The encoder gives each dense feature a value and a missing flag.
        self.input_shapes: dict[str, list[int]] = {
            "dense": [2 * dense_features],
            "embeddings": [embeddings, config.embedding_dim],
        }
        self.layers, of_tables = nn.ModuleDict(), embeddings
        for kind, features in with_layers.items():
            assert kind.layer is not None
            self.layers[kind.name] = kind.layer(features, config.embedding_dim)
            self.input_shapes[kind.name] = [sum(feature.slots for feature in features)]
            embeddings += len(features)
        self.attention = nn.ModuleDict()
        for each in attended:
            attention = TargetAttention(each, of_tables, config.embedding_dim, len(attended))
            self.attention[each.key] = attention
            self.input_shapes[attention.items] = [each.slots, config.embedding_dim]
            self.input_shapes[attention.filled] = [each.slots]
        #: Only training has one.
        self.position: PositionBias | None = None
        self.labels = len(labels)
        self.model = build_model(config, 2 * dense_features, embeddings, self.labels)
        main, *others = (torch.tensor(kind.link(mean)) for kind, mean in labels)
        self.prior, self.other_labels = nn.Buffer(main), nn.ModuleList(map(_Prior, others))
        self.outputs = Outputs([kind for kind, _ in labels])

    @staticmethod
    def of(
        config: ModelConfig,
        schema: Schema,
        tables: Sequence[TableSpec],
        means: Sequence[float] = (),
    ) -> "Network":
        """The network for a schema. The labels' means matter only if it is to be trained."""
        kinds, embeddings = schema.label_kinds.values(), sum(len(t.features) for t in tables)
        labels = [*zip(kinds, means or [0.5] * len(kinds), strict=True)]
        place = embedded_features(schema, [table.name for table in tables]).index
        owners = [place(table.name) for table in tables]
        attended = [
            AttendedList(name, slots, place(name), own, tuple(o for o in owners if o != own))
            for table, own in zip(tables, owners, strict=True)
            for name, slots in table.attended
        ]
        layers = schema.layout.with_layers
        network = Network(config, len(schema.dense), embeddings, labels, layers, attended)
        network.position = PositionBias(len(labels)) if schema.position else None
        return network

    def zero_inputs(self, rows: int) -> dict[str, Tensor]:
        """Inputs for a trial of the forward and backward pass."""
        inputs = {n: self.prior.new_zeros(rows, *shape) for n, shape in self.input_shapes.items()}
        for name in ("embeddings", *(attention.items for attention in self.attention.values())):
            inputs[name].requires_grad_()  # type: ignore[index]
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        embeddings = inputs["embeddings"]
        matches: list[Tensor] = []
        for attention in self.attention.values():
            pooled, match = attention(inputs)
            place: int = attention.place  # type: ignore[assignment]
            parts = [embeddings[:, :place], pooled.unsqueeze(1), embeddings[:, place + 1 :]]
            embeddings = torch.cat(parts, dim=1)
            matches.append(match)
        for layer in self.layers.values():
            embeddings = torch.cat([embeddings, layer(inputs).to(embeddings.dtype)], dim=1)
        logits = self.model(inputs["dense"], embeddings).float()
        prior: Tensor = self.prior
        if self.labels > 1:
            logits = logits.unflatten(1, (logits.shape[1] // self.labels, self.labels))
            prior = torch.stack([prior] + [other.prior for other in self.other_labels])  # type: ignore[misc]
        for match in matches:
            if self.labels > 1:
                match = nn.functional.pad(match.unsqueeze(1), (0, self.labels - 1))
            logits = logits + (match.unsqueeze(1) if logits.dim() > 1 else match)
        if logits.dim() > 1 and not self.training:
            logits = logits.mean(dim=1)
        if self.position is not None:
            return self.position(logits + prior, inputs)
        return logits + prior


class Outputs(nn.Module):
    """Turns a network's outputs into predictions and losses, each by its label's kind."""

    def __init__(self, kinds: Sequence[LabelKind]) -> None:
        super().__init__()
        runs = [(kind, len([*run])) for kind, run in groupby(kinds)]
        #: How many labels each run of one kind has.
        self.widths = [width for _, width in runs]
        self.activations = nn.ModuleList(kind.activation() for kind, _ in runs)
        self._losses = [kind.loss() for kind, _ in runs]  # A list is left out of exports.

    def forward(self, outputs: Tensor) -> Tensor:
        if len(self.widths) == 1:
            return self.activations[0](outputs)
        runs, parts = outputs.split(self.widths, dim=-1), []
        for number, activation in enumerate(self.activations):
            parts.append(activation(runs[number]))
        return torch.cat(parts, dim=-1)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The loss of each output, given labels of the same shape."""
        if len(self.widths) == 1:
            return self._losses[0](outputs, labels)
        runs = self._losses, outputs.split(self.widths, -1), labels.split(self.widths, -1)
        return torch.cat([loss(*pair) for loss, *pair in zip(*runs, strict=True)], dim=-1)


class _Prior(nn.Module):
    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.prior = nn.Buffer(output)


class Predictor(nn.Module):
    """Maps raw ``dense`` and ``ids`` to predictions. This is the module that is exported."""

    def __init__(self, encoder: Encoder, tables: Tables, network: Network) -> None:
        super().__init__()
        self.encoder, self.tables, self.network = encoder, tables, network
        self.id_columns, self.dense_columns = len(encoder.in_list), encoder.dense_width
        self.has_lists = encoder.has_lists
        #: Multiplying by this adds up the slots of each feature, unless attention pools them.
        self.pooling = nn.Buffer(nn.functional.one_hot(encoder.slot_features()).T.float())
        self.pooling[[place for place, _, _ in encoder.attended]] = 0
        self.eval().requires_grad_(False)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        # Without this, a single column would be broadcast to all of them, and score nonsense.
        if dense.dim() != 2 or dense.shape[1] != self.dense_columns:
            raise ValueError(f"dense must have the shape [batch, {self.dense_columns}]")
        if ids.dim() != 2 or ids.shape[1] != self.id_columns or ids.shape[0] != dense.shape[0]:
            raise ValueError(f"ids must have the shape [batch, {self.id_columns}]")
        if ids.dtype != torch.int64:
            raise ValueError("ids must be int64, because narrower types cannot hold every id")
        dense = dense.float()
        scaled, indices = self.encoder(dense, ids)
        if self.has_lists:
            found = self.tables(indices.clamp(min=0)) * (indices >= 0).unsqueeze(2)
            inputs = self.encoder.network_inputs(scaled, self.pooling @ found, dense, ids)
            items = [found[:, start:stop] for _, start, stop in self.encoder.attended]
            self.encoder.add_items(inputs, items, ids)
        else:
            inputs = self.encoder.network_inputs(scaled, self.tables(indices), dense, ids)
        return self.network.outputs(self.network(inputs))


class Objective(nn.Module):
    """Runs the network, and returns the total loss, each row's main loss, and the logits."""

    def __init__(self, network: Network, recipe: Recipe, bf16: bool) -> None:
        super().__init__()
        self.network, self.bf16, self.l2 = network, bf16, recipe.train.embedding_l2
        # Dropping negatives raises the odds of a click by a known factor. Adding it in the loss
        # alone leaves the model's own logit calibrated on the whole data.
        self.sampling_shift = -math.log(recipe.train.keep_negatives * recipe.data.logged_negatives)

    def forward(
        self,
        inputs: dict[str, Tensor],
        labels: Tensor,
        weights: Tensor,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """With ``positions``, the indices of the rows' biases, the logits include those."""
        if positions is not None:
            inputs = {**inputs, "positions": positions}
        embeddings, dtype = inputs["embeddings"], torch.bfloat16 if self.bf16 else torch.float32
        # Autocast's cache of weights is not safe in a CUDA graph, or between threads.
        with torch.autocast(labels.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            # Left in fp32, the embeddings would draw every sum and product after them into it.
            logits = self.network({**inputs, "embeddings": embeddings.to(dtype)})
        if positions is not None:
            logits, without_position, placement = logits.unbind(-1)
        # A model may give several logits for a row. Each is trained, and their mean predicts.
        members = logits if logits.dim() > labels.dim() else logits.unsqueeze(1)
        if several := labels.dim() == 2:
            shifted = torch.cat([members[:, :, :1] + self.sampling_shift, members[:, :, 1:]], dim=2)
        else:
            shifted = members + self.sampling_shift
        losses = self.network.outputs.losses(shifted, labels.unsqueeze(1).expand_as(members))
        losses = losses.mean(dim=1) * weights
        main_losses, main_weights = (losses[:, 0], weights[:, 0]) if several else (losses, weights)
        total = losses.sum()
        if self.l2:
            items = (inputs[each.items] for each in self.network.attention.values())  # type: ignore[index]
            for read in (embeddings, *items):
                total = total + self.l2 / 2 * (read.square().sum((1, 2)) * main_weights).sum()
        mean = members.detach().mean(dim=1)
        if positions is not None:
            scored = without_position.view_as(members).mean(dim=1)
            total = total + self._calibration_loss(scored, mean, labels, weights)
            total = total + (placement.reshape(len(labels), -1)[:, 0] * main_weights).sum()
        return total, main_losses.detach(), mean

    def _calibration_loss(
        self, scored: Tensor, shown: Tensor, labels: Tensor, weights: Tensor
    ) -> Tensor:
        """A loss that is least where the scores predict as many clicks as the rows as shown do.

        Those predictions stand in for the labels, since they are far less noisy.
        """
        outputs = self.network.outputs
        losses = (outputs.losses(scored, outputs(shown)) * weights).view(len(labels), -1)
        # Without the position no shift makes up for dropped non-clicks, so the others count more.
        main = labels.view(len(labels), -1)[:, 0]
        counts_for = main + (1 - main) * math.exp(self.sampling_shift)
        return (losses[:, 0] * counts_for).sum() + losses[:, 1:].sum()
