"""The dense networks that turn encoded dense features and embeddings into a click logit.

A model is a module built as ``Model(config, dense_width, tables)``. Its forward takes
``dense [batch, dense_width]`` and ``embeddings [batch, tables, dim]``, and must be scriptable. It
returns logits ``[batch]``, or ``[batch, members]`` for an ensemble: each member then has a loss
of its own, and the model's logit is their mean.
"""

from collections.abc import Callable

from torch import nn

from clickmill.config.model import ModelConfig
from clickmill.models import custom, dcn, dlrm, transformer

MODELS: dict[str, Callable[[ModelConfig, int, int], nn.Module]] = {
    "dcn": dcn.DCN,
    "dlrm": dlrm.DLRM,
    "dlrm_projection": dlrm.ProjectionDLRM,
    "fcn": dcn.FCN,
    "transformer": transformer.Transformer,
    "custom": custom.build,
}
