"""The recipe's ``[quantize]`` and ``[export]`` sections."""

from importlib.util import find_spec
from typing import Literal

from pydantic import Field

from clickmill.config.section import Section
from clickmill.core.errors import UserError


class QuantizeConfig(Section):
    """The precision of the exported model, and how much accuracy it may lose."""

    precision: Literal["int8", "int4", "fp16", "fp32", "auto"] = "int8"
    """Precision of the exported tables. auto: chosen for each table, to give the smallest model
    within the limits below."""
    dense_precision: Literal["fp32", "bf16", "int8", "auto"] | None = None
    """Precision of the larger dense layers. auto: int8 or fp32, within the limits below. Default:
    auto if precision is, and otherwise fp32."""
    max_auc_loss: float = Field(default=0.0008, ge=0, le=1)
    """The run fails if quantizing costs more validation AUC than this."""
    max_calibration_shift: float = Field(default=0.01, ge=0)
    """The run fails if quantizing changes the predicted clicks on the validation rows by a larger
    share than this."""

    @property
    def dense_choice(self) -> str:
        return self.dense_precision or ("auto" if self.precision == "auto" else "fp32")


class ExportConfig(Section):
    """Which files are exported."""

    formats: list[Literal["torchscript", "pt2", "onnx", "torchrec"]] = Field(
        default=["torchscript"], min_length=1
    )
    """Formats of the exported model. torchscript is always written, because scoring and promotion
    use it."""

    def require_packages(self) -> None:
        """Refuse a format whose optional packages are not installed."""
        if "torchrec" in self.formats and find_spec("torchrec") is None:
            raise UserError(
                "export.formats has torchrec, and TorchRec is not installed. Remove the format, or "
                "install clickmill in full, in an environment of its own."
            )
        needed = ("onnx", "onnxscript", "onnxruntime") if "onnx" in self.formats else ()
        if absent := [name for name in needed if find_spec(name) is None]:
            raise UserError(
                f"export.formats has onnx, which needs the package {absent[0]}. Install clickmill "
                "with its onnx extra."
            )
