"""The dense network with its loss."""

import math

import torch
from torch import Tensor, nn

from clickmill.config.recipe import Recipe


class Objective(nn.Module):
    """Gives what is minimised, each row's part of the log loss, and the logits."""

    def __init__(self, network: nn.Module, recipe: Recipe, bf16: bool) -> None:
        super().__init__()
        self.network, self.bf16, self.l2 = network, bf16, recipe.train.embedding_l2
        # Dropping negatives raises the odds of a click by a known factor. Adding it in the loss
        # alone leaves the model's own logit calibrated on the whole data.
        self.sampling_shift = -math.log(recipe.train.keep_negatives * recipe.data.logged_negatives)

    def forward(
        self, dense: Tensor, embeddings: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        # Autocast's cache of weights is not safe in a CUDA graph, or between threads.
        with torch.autocast(dense.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            # Left in fp32, the embeddings would draw every sum and product after them into it.
            logits = self.network(dense, embeddings.to(dtype))
        if labels.dim() == 2:
            return self._of_several_labels(logits, embeddings, labels, weights)
        # A model may give several logits for a row. Each is trained, and their mean predicts.
        members = logits if logits.dim() == 2 else logits.unsqueeze(1)
        losses = nn.functional.binary_cross_entropy_with_logits(
            members + self.sampling_shift, labels.unsqueeze(1).expand_as(members), reduction="none"
        )
        losses = losses.mean(dim=1) * weights
        penalty = self._penalty(embeddings, weights)
        return losses.sum() + penalty, losses.detach(), members.detach().mean(dim=1)

    def _of_several_labels(
        self, logits: Tensor, embeddings: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The labels' losses add up. What is reported is the main one's."""
        members = logits if logits.dim() == 3 else logits.unsqueeze(1)
        shifted = torch.cat([members[:, :, :1] + self.sampling_shift, members[:, :, 1:]], dim=2)
        losses = nn.functional.binary_cross_entropy_with_logits(
            shifted, labels.unsqueeze(1).expand_as(members), reduction="none"
        )
        losses = losses.mean(dim=1) * weights
        total = losses.sum() + self._penalty(embeddings, weights[:, 0])
        return total, losses.detach()[:, 0], members.detach().mean(dim=1)

    def _penalty(self, embeddings: Tensor, weights: Tensor) -> Tensor | int:
        return self.l2 / 2 * (embeddings.square().sum((1, 2)) * weights).sum() if self.l2 else 0
