"""DCNv2 trained in plain PyTorch, as the independent answer for the distributed job.

It shares the inputs (encoded rows and initial weights) with the product, and no arithmetic.
"""

import torch
from torch.nn import functional

from clickmill.data.shards.row_sets import RowSet
from clickmill.data.shards.sampler import Sampler
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.features.encoder import load_encoder
from clickmill.modeling.networks.predictor import Network
from clickmill.modeling.training.initial_tables import initialise
from clickmill.storage.store import read_manifest
from tests.pipeline import each_batch


def plain_losses(preprocess, features, recipe, relu=torch.relu):
    config, manifest = recipe.train, read_manifest(features)
    tables = [torch.empty(rows, recipe.model.embedding_dim) for rows in manifest["tables"].values()]
    for name, table in zip(manifest["tables"], tables, strict=True):
        initialise(TablePart(name, 0, 0, 0, table, None), table.shape[1], recipe.seed)
        table.requires_grad_()
    torch.manual_seed(recipe.seed)
    w = dict(Network(recipe.model, 13, len(tables)).model.named_parameters())
    prior = torch.tensor(manifest["clicks"]["train"] / manifest["rows"]["train"]).logit()

    def layer(name, x):
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def logits(numbers, rows):
        bottom = relu(layer("bottom.3", relu(layer("bottom.0", numbers))))
        x = x0 = torch.cat([bottom, *(t[rows[:, i]] for i, t in enumerate(tables))], dim=1)
        for i in range(recipe.model.cross_layers):
            x = x0 * layer(f"cross.{i}.1", layer(f"cross.{i}.0", x)) + x
        return layer("top.6", relu(layer("top.3", relu(layer("top.0", x)))))[:, 0] + prior

    kind = torch.optim.SGD if config.dense_optimizer == "sgd" else torch.optim.Adam
    optimizer, sums = kind(w.values(), config.dense_lr), [torch.zeros(len(t), 1) for t in tables]
    encoder = load_encoder(features)
    order = Sampler(RowSet.open(preprocess, features, "train"), config.batch_size, recipe.seed)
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
        predicted = logits(*encoder(torch.from_numpy(rows.dense), torch.from_numpy(rows.ids)))
        labels = torch.from_numpy(rows.labels).float()
        loss = functional.binary_cross_entropy_with_logits(predicted, labels)
        loss.backward()
        losses[step + 1] = loss.item()
        optimizer.param_groups[0]["lr"] = config.dense_lr * factor(step, steps)
        optimizer.step()
        optimizer.zero_grad()
        for table, total in zip(tables, sums, strict=True):
            change, table.grad = table.grad, None
            if config.table_optimizer == "rowwise_adagrad":
                total += change.square().mean(dim=1, keepdim=True)
                change = change / (total.sqrt() + 1e-8 + 0.025 / config.batch_size)
            table.data -= config.table_lr * table_factor * change
    return losses
