"""The dense networks that turn encoded dense features and embeddings into a click logit.

A model is a module built as ``Model(config, dense_width, tables)``. Its forward takes
``dense [batch, dense_width]`` and ``embeddings [batch, tables, dim]``, and must be scriptable. It
returns logits ``[batch]``, or ``[batch, members]`` for an ensemble: each member then has a loss
of its own, and the model's logit is their mean.

For each other label, ``add_label()`` is called on every module that has it, such as ``Logit``.
What that adds must lie in a list called ``other_labels``, by which a warm start finds it. The
logits are then ``[batch, members * labels]``, member by member.
"""

from collections.abc import Callable

from torch import nn

from clickmill.config.model import ModelConfig
from clickmill.modeling.networks import custom, dcn, dlrm, mmoe, transformer

MODELS: dict[str, Callable[[ModelConfig, int, int], nn.Module]] = {
    "dcn": dcn.DCN,
    "dlrm": dlrm.DLRM,
    "dlrm_projection": dlrm.ProjectionDLRM,
    "fcn": dcn.FCN,
    "transformer": transformer.Transformer,
    "mmoe": mmoe.MMoE,
    "custom": custom.build,
}


def build_model(config: ModelConfig, dense_width: int, tables: int, labels: int) -> nn.Module:
    if config.kind == "custom":
        return custom.build(config, dense_width, tables, labels)
    model = MODELS[config.kind](config, dense_width, tables)
    adders = [getattr(layer, "add_label", None) for layer in model.modules()]
    for add_label in [*filter(None, adders)] * (labels - 1):
        add_label()
    return model
