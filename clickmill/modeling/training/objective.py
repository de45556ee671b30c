"""The dense network with its loss."""

import math

import torch
from torch import Tensor, nn

from clickmill.config.recipe import Recipe
from clickmill.modeling.networks.network import Network


class Objective(nn.Module):
    """Runs the network, and returns the total loss, each row's main loss, and the logits."""

    def __init__(self, network: Network, recipe: Recipe, bf16: bool) -> None:
        super().__init__()
        self.network, self.bf16, self.l2 = network, bf16, recipe.train.embedding_l2
        # Dropping negatives raises the odds of a click by a known factor. Adding it in the loss
        # alone leaves the model's own logit calibrated on the whole data.
        self.sampling_shift = -math.log(recipe.train.keep_negatives * recipe.data.logged_negatives)

    def forward(
        self, inputs: dict[str, Tensor], labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        embeddings, dtype = inputs["embeddings"], torch.bfloat16 if self.bf16 else torch.float32
        # Autocast's cache of weights is not safe in a CUDA graph, or between threads.
        with torch.autocast(labels.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            # Left in fp32, the embeddings would draw every sum and product after them into it.
            logits = self.network({**inputs, "embeddings": embeddings.to(dtype)})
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
            total = total + self.l2 / 2 * (embeddings.square().sum((1, 2)) * main_weights).sum()
        return total, main_losses.detach(), members.detach().mean(dim=1)
