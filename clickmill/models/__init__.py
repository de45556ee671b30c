"""The dense networks that turn encoded numbers and embeddings into a click logit.

A model is a module built as ``Model(config, numbers, tables)``. Its forward takes
``dense [batch, numbers]`` and ``embeddings [batch, tables, dim]``, and must be scriptable. It
returns logits ``[batch]``, or ``[batch, members]`` for an ensemble: each member then has a loss
of its own, and the model's logit is their mean.
"""

# Import paths rather than classes, so that reading a recipe does not import torch.
MODELS = {
    "dcn": "clickmill.models.dcn:DCN",
    "dlrm": "clickmill.models.dlrm:DLRM",
    "dlrm_projection": "clickmill.models.projection:ProjectionDLRM",
    "fcn": "clickmill.models.fcn:FCN",
    "transformer": "clickmill.models.transformer:Transformer",
    "custom": "clickmill.models.custom:build",
}
