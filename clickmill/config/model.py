"""The recipe's ``[model]`` section.

A custom model's source is read into the recipe, which carries the code to wherever it is needed:
stage keys, workers on other nodes and checkpoints. So the user's folder never has to be on an
import path.
"""

import importlib.util
import os
import tokenize
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from clickmill.config.section import Section
from clickmill.core.errors import UserError

#: Width of each of the transformer's attention heads.
HEAD_SIZE = 16

#: The keys of ``MODELS``, which reading a recipe cannot import because it needs torch.
MODEL_KINDS = ("dcn", "dlrm", "dlrm_projection", "fcn", "transformer", "mmoe", "custom")


class ModelConfig(Section):
    """The model's architecture."""

    kind: str = Field(default="dcn", json_schema_extra={"enum": [*MODEL_KINDS]})
    """dcn: DCNv2, with low-rank cross layers. dlrm: pairwise dot products. dlrm_projection: dot
    products of learnt projections. fcn: FCN (DCNv3). transformer: attention between the features.
    mmoe: experts, with a gate and a tower for each label. custom: the class in import_path."""
    embedding_dim: int = Field(default=16, ge=1, le=2048)
    """Width of every table."""
    bottom_layers: list[PositiveInt] = Field(default=[64])
    """Hidden widths of the network on the dense features. It ends at embedding_dim."""
    top_layers: list[PositiveInt] = Field(default=[128, 64])
    """Hidden widths of the network that gives the logit."""
    cross_layers: int = Field(default=2, ge=1)
    """Number of cross layers (dcn, fcn)."""
    cross_rank: int = Field(default=32, ge=1)
    """Rank of each cross layer (dcn)."""
    projection_layers_1: list[PositiveInt] = Field(default=[256, 256], min_length=1)
    """Widths of the first projection; embedding_dim must divide the last one (dlrm_projection)."""
    projection_layers_2: list[PositiveInt] = Field(default=[256, 256], min_length=1)
    """The same for the second projection."""
    transformer_layers: int = Field(default=2, ge=1)
    """Number of blocks (transformer)."""
    transformer_width: int = Field(
        default=32,
        ge=HEAD_SIZE,
        multiple_of=HEAD_SIZE,
        description=f"Width of a token; each {HEAD_SIZE} make one attention head (transformer).",
    )
    experts: int = Field(default=4, ge=1)
    """Number of experts, each as wide as top_layers (mmoe)."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout in the top network, fcn's cross layers and the transformer's blocks."""
    import_path: str | None = None
    """A model of your own: FILE.py:CLASS, relative to the recipe, or MODULE:CLASS."""
    params: dict[str, Any] = Field(default={})
    """Values of your own, which that model reads as config.params."""
    source_code: str | None = None
    """The code of that file. Leave it out: loading the recipe fills it in."""

    @model_validator(mode="before")
    @classmethod
    def _import_path_means_custom(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("import_path") is not None:
            return {"kind": "custom"} | values
        return values

    @field_validator("kind")
    @classmethod
    def _known(cls, kind: str) -> str:
        if kind not in MODEL_KINDS:
            raise ValueError(f"there is no model {kind!r}; choose one of {', '.join(MODEL_KINDS)}")
        return kind

    @model_validator(mode="after")
    def _custom_is_complete(self) -> Self:
        if (self.kind == "custom") != (self.import_path is not None):
            raise ValueError('kind = "custom" and import_path go together; set both or neither')
        if self.import_path is not None:
            module, _, name = self.import_path.rpartition(":")
            if not module or not name.isidentifier():
                raise ValueError(f"write import_path as FILE.py:CLASS, not {self.import_path!r}")
        if (self.import_path is None) != (self.source_code is None):
            raise ValueError("import_path and source_code go together; load_recipe reads the code")
        if self.params and self.import_path is None:
            raise ValueError("params are for a model of your own; set import_path, or remove them")
        return self

    @model_validator(mode="after")
    def _layers_suit_the_kind(self) -> Self:
        if self.kind == "mmoe" and not self.top_layers:
            raise ValueError("mmoe's experts have the widths of top_layers; give at least one")
        for key in ("projection_layers_1", "projection_layers_2"):
            if self.kind == "dlrm_projection" and getattr(self, key)[-1] % self.embedding_dim:
                raise ValueError(f"end {key} with a multiple of embedding_dim")
        return self

    def keyed(self) -> dict[str, Any]:
        # Only the code matters, not the folder that holds it.
        name = self.import_path and os.path.basename(self.import_path)
        return super().keyed() | {"import_path": name}


def anchor_import_path(model: Any, folder: Path) -> None:
    """Make the file in a ``[model]`` section's import path absolute, if it names one."""
    module, name = _parts(model)
    if not module:
        return
    file = module if module.endswith(".py") else module.replace(".", "/") + ".py"
    path = os.path.abspath(folder / os.path.expanduser(file))
    if file == module or os.path.isfile(path):
        model["import_path"] = f"{path}:{name}"


def read_source(model: Any) -> None:
    """Fill in ``source_code``. A recorded recipe already has it, and works without the file."""
    module, _ = _parts(model)
    if not module:
        return
    file = module if module.endswith(".py") else _installed(module)
    if not os.path.isfile(file):
        if "source_code" in model:
            return
        raise UserError(
            f"model.import_path: there is no {module}. Name a Python file, relative to the "
            "recipe, or an installed module, then ':' and the class."
        )
    try:
        with tokenize.open(file) as text:
            code = text.read()
        compile(code, file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"model.import_path: cannot read {file} as Python: {error}.") from None
    if model.setdefault("source_code", code) != code:
        raise UserError(
            f"{file} differs from the recipe's model.source_code. Remove that key to train the "
            "file, or move the file away to train the recorded code."
        )


def _parts(model: Any) -> tuple[str, str]:
    """The module and the class. Values of the wrong form are left for validation to report."""
    path = model.get("import_path") if isinstance(model, dict) else None
    module, _, name = path.rpartition(":") if isinstance(path, str) else ("", "", "")
    return module, name


def _installed(module: str) -> str:
    try:
        found = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return ""
    return (found and found.origin) or ""
