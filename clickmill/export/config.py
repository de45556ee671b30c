"""The recipe's ``[export]`` section."""

from typing import Literal

from pydantic import Field

from clickmill.section import Section


class ExportConfig(Section):
    """Which files are exported."""

    formats: list[Literal["torchscript"]] = Field(
        default=["torchscript"], min_length=1, description="Formats of the exported model."
    )
