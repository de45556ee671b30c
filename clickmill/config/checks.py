"""The recipe's ``[checks]`` section."""

from pydantic import Field

from clickmill.config.section import Section


class ChecksConfig(Section):
    """The limits of the data checks: how far a day may differ from the days before it."""

    enabled: bool = True
    """If off, a broken day, repeated rows and late labels are only notes."""
    accept: list[str] = Field(default=[])
    """Names or globs of days whose shift is real, and so sets the new baseline."""
    ignore_columns: list[str] = Field(default=[])
    """Columns that are meant to change from day to day, such as a date."""
    trusted_columns: list[str] = Field(default=[])
    """Features that are known before the impression, and so are never a leak."""
    min_rows_share: float = Field(default=0.1, ge=0, le=1)
    """Fewest rows, as a share of the baseline profile's."""
    max_click_rate_factor: float = Field(default=2, gt=1)
    """By what factor a label's rate may rise or fall."""
    max_missing_change: float = Field(default=0.3, gt=0, le=1)
    """How far a column's share of missing values may move."""
    max_number_shift: float = Field(default=0.4, gt=0, le=1)
    """Largest gap between a dense feature's CDF and the baseline profile's."""
    max_id_shift: float = Field(default=0.9, gt=0, le=1)
    """Share of the rows of a column's frequent ids that may pass to other ids."""
