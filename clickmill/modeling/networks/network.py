"""The dense network of a model: from named inputs to an output for each label."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from clickmill.config.model import ModelConfig
from clickmill.labels import LabelKind, binary
from clickmill.modeling.networks import build_model
from clickmill.schema.columns import Schema
from clickmill.schema.table_specs import TableSpec
from clickmill.scorer.kinds.kind import Feature, FeatureKind


class Network(nn.Module):
    """The model that a recipe names, between the features' own layers and the labels' priors.

    Its inputs, from ``Encoder.network_inputs``, are ``dense``, ``embeddings``, and under its name
    the raw values of each kind of feature that has a layer. That layer's embeddings follow those of
    the tables, so every model takes just ``(dense, embeddings)``.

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
    ) -> None:
        """``embeddings`` counts the features that read a table. ``labels`` has each one's mean."""
        super().__init__()
        # The encoder gives each dense feature a value and a missing flag.
        self.input_shapes: dict[str, list[int]] = {
            "dense": [2 * dense_features],
            "embeddings": [embeddings, config.embedding_dim],
        }
        self.layers = nn.ModuleDict()
        for kind, features in with_layers.items():
            assert kind.layer is not None
            self.layers[kind.name] = kind.layer(features, config.embedding_dim)
            self.input_shapes[kind.name] = [sum(feature.slots for feature in features)]
            embeddings += len(features)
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
        return Network(config, len(schema.dense), embeddings, labels, schema.layout.with_layers)

    def zero_inputs(self, rows: int) -> dict[str, Tensor]:
        """Inputs for a trial of the forward and backward pass."""
        inputs = {n: self.prior.new_zeros(rows, *shape) for n, shape in self.input_shapes.items()}
        inputs["embeddings"].requires_grad_()
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        embeddings = inputs["embeddings"]
        for layer in self.layers.values():
            embeddings = torch.cat([embeddings, layer(inputs).to(embeddings.dtype)], dim=1)
        logits = self.model(inputs["dense"], embeddings).float()
        prior: Tensor = self.prior
        if self.labels > 1:
            logits = logits.unflatten(1, (logits.shape[1] // self.labels, self.labels))
            prior = torch.stack([prior] + [other.prior for other in self.other_labels])  # type: ignore[misc]
        if logits.dim() > 1 and not self.training:
            logits = logits.mean(dim=1)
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
