"""Building the dense network that a recipe names."""

import math
import pkgutil

import torch
from torch import Tensor, nn

from clickmill.models import MODELS
from clickmill.models.config import ModelConfig


class Network(nn.Module):
    """A model's logit on top of the base rate's, so that training starts out calibrated."""

    def __init__(
        self, config: ModelConfig, numbers: int, tables: int, click_rate: float = 0.5
    ) -> None:
        super().__init__()
        # The encoder gives each number a value and a missing flag.
        self.model = pkgutil.resolve_name(MODELS[config.kind])(config, 2 * numbers, tables)
        self.prior = nn.Buffer(torch.tensor(math.log(click_rate / (1 - click_rate))))

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        logits = self.model(dense, embeddings).float()
        if logits.dim() == 2 and not self.training:
            logits = logits.mean(dim=1)
        return logits + self.prior
