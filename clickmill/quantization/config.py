"""The recipe's ``[quantize]`` section."""

from typing import Literal

from pydantic import Field

from clickmill.section import Section


class QuantizeConfig(Section):
    """How small the tables become, and what that may cost."""

    precision: Literal["int8", "fp16", "fp32"] = Field(
        default="int8", description="Precision of the exported tables."
    )
    max_auc_loss: float = Field(
        default=0.0008,
        ge=0,
        le=1,
        description="The run fails if quantizing costs more validation AUC than this.",
    )
