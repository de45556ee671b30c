"""The recipe's ``[model]`` section."""

from pydantic import Field, PositiveInt, field_validator

from clickmill.models import MODELS
from clickmill.section import Section


class ModelConfig(Section):
    """The model's architecture."""

    kind: str = Field(
        default="dcn",
        description="dcn: DCNv2, with low-rank cross layers. dlrm: pairwise dot products.",
        json_schema_extra={"enum": [*MODELS]},
    )
    embedding_dim: int = Field(default=16, ge=1, le=2048, description="Width of every table.")
    bottom_layers: list[PositiveInt] = Field(
        default=[64],
        description="Hidden widths of the network on the numbers, which ends at embedding_dim.",
    )
    top_layers: list[PositiveInt] = Field(
        default=[256, 128], description="Hidden widths of the network that gives the logit."
    )
    cross_layers: int = Field(default=2, ge=1, description="Number of cross layers (dcn).")
    cross_rank: int = Field(default=64, ge=1, description="Rank of each cross layer (dcn).")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout in the top network.")

    @field_validator("kind")
    @classmethod
    def _known(cls, kind: str) -> str:
        if kind not in MODELS:
            raise ValueError(f"there is no model {kind!r}; choose one of {', '.join(MODELS)}")
        return kind
