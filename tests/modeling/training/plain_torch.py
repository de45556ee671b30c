"""DCNv2 trained in plain PyTorch, as the independent answer for the distributed job.

It shares the inputs (encoded rows and initial weights) with the product, and no arithmetic. It
covers multi-hot lists, shared tables, attention, positions, several labels and weights, but no
sampling of non-clicks.
"""

import numpy as np
import torch
from torch.nn import functional

from clickmill.data.shards.row_sets import RowSet
from clickmill.data.shards.sampler import Sampler
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.features.encoder import load_encoder
from clickmill.modeling.networks import build_model
from clickmill.modeling.training.backend import initialise
from clickmill.storage.store import read_manifest
from tests.pipeline import each_batch


def pooled(table, indices, pooling):
    """One embedding for each row of ``indices``, in which -1 is padding."""
    present = indices >= 0
    lengths = present.sum(dim=1)
    mode = "mean" if pooling == "mean" else "sum"
    bags = functional.embedding_bag(indices[present], table, lengths.cumsum(0) - lengths, mode=mode)
    return bags / lengths.clamp(min=1).sqrt()[:, None] if pooling == "sqrt" else bags


class Attention:
    """One list's attention, computed for the rows of each length in turn."""

    def __init__(self, slots, dim, lists):
        starts = torch.eye(dim), torch.zeros(slots), torch.zeros(slots), torch.tensor(0.5 / lists)
        self.weights, self.scale = [each.requires_grad_() for each in starts], 16 / dim

    def __call__(self, table, indices, candidates):
        """The list's embedding, and its term of the main label's logit."""
        query, from_first, from_last, match = self.weights
        lengths, result = (indices >= 0).sum(dim=1), torch.zeros_like(candidates)
        for length in {*lengths.tolist()} - {0}:
            rows = lengths == length
            items = table[indices[rows, :length]]
            scores = self.scale * torch.einsum("ri,ij,rpj->rp", candidates[rows], query, items)
            scores = scores + 10 * (from_first[:length] + from_last[:length].flip(0))
            result[rows] = length**0.5 * torch.einsum("rp,rpj->rj", scores.softmax(1), items)
        return result, 2 * match * self.scale * (result * candidates).sum(dim=1)


def labels_and_weights(rows, schema):
    """The labels as ``[rows, labels]`` with -1 where missing, and the rows' weights."""
    labels = np.column_stack([rows.labels, *(rows.extras[name] for name in schema.labels[1:])])
    weights = rows.extras[schema.weight.stored] if schema.weight else np.ones(len(labels))
    return torch.tensor(labels).float(), torch.tensor(weights).float()


def plain_losses(preprocess, features, recipe, relu=torch.relu):
    """The main label's loss at each step."""
    config, sizes = recipe.train, read_manifest(features)["tables"]
    train = RowSet.open(preprocess, features, "train")
    schema = train.shards.schema
    slots = {**schema.slots, **{name: 1 for name in schema.dense if name in sizes}}
    tables = [torch.empty(rows, recipe.model.embedding_dim) for rows in sizes.values()]
    by_name = dict(zip(sizes, tables, strict=True))
    for name, table in by_name.items():
        initialise(TablePart(name, 0, 0, 0, table, None), table.shape[1], recipe.seed)
        table.requires_grad_()
    torch.manual_seed(recipe.seed)
    model = build_model(recipe.model, 2 * len(schema.dense), len(slots), len(schema.labels))
    w = dict(model.named_parameters())
    heads = ["top.6", *(f"top.6.other_labels.{n}" for n in range(len(schema.labels) - 1))]
    labels, weights = labels_and_weights(next(train.batches(train.rows)), schema)
    prior = (weights @ (labels == 1).float() / (weights @ (labels >= 0).float())).logit()
    mean_weight = weights.mean()

    def layer(name, x):
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    owners, poolings = recipe.features.shared_tables, recipe.features.pooling
    dim = recipe.model.embedding_dim
    attended = [name for name in poolings if poolings[name] == "attention"]
    attention = {name: Attention(slots[name], dim, len(attended)) for name in attended}
    biases = torch.zeros(100, len(heads), requires_grad=True)  # The last is for a missing position.
    usual = torch.zeros(1, requires_grad=True)

    def logits(numbers, indices):
        bottom = relu(layer("bottom.3", relu(layer("bottom.0", numbers))))
        embeddings, matches = {}, torch.zeros(len(indices), len(heads))
        columns = dict(zip(slots, indices.split([*slots.values()], dim=1), strict=True))
        of_owners = {n: pooled(t, columns[n], poolings.get(n, "sum")) for n, t in by_name.items()}
        for name, own in columns.items():
            table = by_name[owners.get(name, name)]
            if name in attention:
                others = [of_owners[other] for other in by_name if other != owners[name]]
                candidate = of_owners[owners[name]] + sum(others) / len(others) ** 0.5
                embeddings[name], match = attention[name](table, own, candidate)
                matches[:, 0] += match
            else:
                embeddings[name] = pooled(table, own, poolings.get(name, "sum"))
        x = x0 = torch.cat([bottom, *embeddings.values()], dim=1)
        for i in range(recipe.model.cross_layers):
            x = x0 * layer(f"cross.{i}.1", layer(f"cross.{i}.0", x)) + x
        top = relu(layer("top.3", relu(layer("top.0", x))))
        firsts = sum(own[:, 0] for name, own in embeddings.items() if name not in attention)
        return torch.cat([layer(head, top) for head in heads], dim=1) + prior + matches, firsts

    def placement_loss(firsts, positions, weights):
        errors = (usual - firsts / 2 - positions.clamp(min=0).log1p()).abs()
        losses = torch.where(errors < 2, errors**2 / 2, 2 * errors - 2)
        return 0.3 * (losses * weights)[positions >= 0].sum() / mean_weight / len(weights)

    def loss_of(predicted, labels, weights):
        known = labels >= 0
        total = functional.binary_cross_entropy_with_logits(
            predicted[known], labels[known], weights[known], reduction="sum"
        )
        return total / mean_weight / len(labels)

    kind = torch.optim.SGD if config.dense_optimizer == "sgd" else torch.optim.Adam
    dense = [*w.values(), *(weight for each in attention.values() for weight in each.weights)]
    optimizer, sums = kind(dense, config.dense_lr), [torch.zeros(len(t), 1) for t in tables]
    of_biases = torch.optim.Adagrad(
        [{"params": [biases]}, {"params": [usual]}], eps=1e-8 + 0.025 / config.batch_size
    )
    encoder = load_encoder(features)
    order = Sampler(train, config.batch_size, recipe.seed)
    each, rehearsals = order.steps_per_epoch, config.rehearsals or 0
    steps, losses = each * (rehearsals + config.epochs), {}
    initial, ends = [table.detach().clone() for table in tables], []

    def factor(step, steps):
        return min((step + 1) / (0.02 * steps + 1), 1, (steps - step) / (0.25 * steps + 1))

    for step, batch in enumerate(each_batch(order.rounds(0, steps, 0, 1))):
        if step % each == 0 and 0 < step // each <= rehearsals + 1:
            ends.append([table.data for table in tables])
            for i, table in enumerate(tables):
                if step // each <= rehearsals:
                    table.data, sums[i] = initial[i].clone(), sums[i] * 0
                elif rehearsals:
                    table.data = torch.stack([end[i] for end in ends[1:]]).mean(0)
        born = min(step // each, rehearsals) * each
        table_factor = factor(step - born, each if step // each < rehearsals else steps - born)
        rows = batch.rows[: batch.real]
        encoded = encoder(torch.from_numpy(rows.dense), torch.from_numpy(rows.ids))
        predicted, firsts = logits(*encoded)
        labels, weights = labels_and_weights(rows, schema)
        if schema.position:
            positions = torch.tensor(rows.extras[schema.position.stored]).long()
            predicted = predicted + biases[positions]
            placement_loss(firsts, positions, weights).backward(retain_graph=True)
        main, *others = (
            loss_of(*pair, weights) for pair in zip(predicted.T, labels.T, strict=True)
        )
        factors = (config.label_weights.get(name, 1) for name in schema.labels[1:])
        (main + sum(f * loss for f, loss in zip(factors, others, strict=True))).backward()
        losses[step + 1] = main.item()
        optimizer.param_groups[0]["lr"] = config.dense_lr * factor(step, steps)
        for group, rate in zip(of_biases.param_groups, (min(4 / steps**0.5, 0.3), 1), strict=True):
            group["lr"] = rate * factor(step, steps)
        for stepped in (optimizer, of_biases):
            stepped.step()
            stepped.zero_grad()
        for table, total in zip(tables, sums, strict=True):
            change, table.grad = table.grad, None
            if config.table_optimizer == "rowwise_adagrad":
                total += change.square().mean(dim=1, keepdim=True)
                change = change / (total.sqrt() + 1e-8 + 0.025 / config.batch_size)
            table.data -= config.table_lr * table_factor * change
    return losses
