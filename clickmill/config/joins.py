"""One of the recipe's ``[[data.joins]]``."""

from typing import Annotated

from pydantic import Field

from clickmill.config.file_form import Name
from clickmill.config.row_choice import Paths
from clickmill.config.section import Section


class JoinConfig(Section):
    """A side table. Its columns are used by name, like the log's own."""

    # The files enter the keys by their content.
    unkeyed = frozenset({"paths"})

    paths: Annotated[Paths, Field(min_length=1)]
    """Its files, given like data.paths, in any format."""
    on: Annotated[list[Name], Field(min_length=1)]
    """The columns of ids that an event and its row have in common. They may come from an earlier
    join."""
    time: Name | None = None
    """The column that says since when a row holds. Each event then gets the newest row from before
    it. Without it, a key may occur only once."""
    fill: dict[Name, str | int | float | bool] = Field(default={})
    """By column, the value for an event without a match. Default: missing."""
    rename: dict[Name, Name] = Field(default={})
    """By the table's own name for a column, the name that the recipe uses."""
