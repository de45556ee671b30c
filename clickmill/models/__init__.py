"""The dense networks that turn encoded numbers and embeddings into a click logit.

A model is a module built as ``Model(config, numbers, tables)``. Its forward takes
``dense [batch, numbers]`` and ``embeddings [batch, tables, dim]``, returns logits ``[batch]``,
and must be scriptable.
"""

# Import paths rather than classes, so that reading a recipe does not import torch.
MODELS = {
    "dcn": "clickmill.models.dcn:DCN",
    "dlrm": "clickmill.models.dlrm:DLRM",
}
