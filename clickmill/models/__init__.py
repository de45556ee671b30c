"""The dense networks that turn encoded numbers and embeddings into a click logit.

A model is a module built as ``Model(config, numbers, tables)``. Its forward takes
``dense [batch, numbers]`` and ``embeddings [batch, tables, dim]``, and must be scriptable. It
returns logits ``[batch]``, or ``[batch, members]`` for an ensemble: each member then has a loss
of its own, and the model's logit is their mean.
"""

from collections.abc import Callable

from torch import nn

from clickmill.config.model import ModelConfig
from clickmill.models import custom, dcn, dlrm, fcn, transformer

MODELS: dict[str, Callable[[ModelConfig, int, int], nn.Module]] = {
    "dcn": dcn.DCN,
    "dlrm": dlrm.DLRM,
    "dlrm_projection": dlrm.ProjectionDLRM,
    "fcn": fcn.FCN,
    "transformer": transformer.Transformer,
    "custom": custom.build,
}
