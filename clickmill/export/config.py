"""The recipe's ``[export]`` section."""

from importlib.util import find_spec
from typing import Literal

from pydantic import Field

from clickmill.errors import UserError
from clickmill.section import Section


class ExportConfig(Section):
    """Which files are exported."""

    formats: list[Literal["torchscript", "pt2", "onnx", "torchrec"]] = Field(
        default=["torchscript"],
        min_length=1,
        description="Formats of the exported model. torchscript is always written, because "
        "scoring and promotion use it.",
    )

    def require_packages(self) -> None:
        needed = ("onnx", "onnxscript", "onnxruntime") if "onnx" in self.formats else ()
        if absent := [name for name in needed if find_spec(name) is None]:
            raise UserError(
                f"export.formats has onnx, which needs the package {absent[0]}. Install clickmill "
                "with its onnx extra."
            )
