"""The recipe's ``[schedule]``, ``[promotion]``, ``[retention]`` and ``[checks]`` sections."""

import time
from typing import Literal

from pydantic import Field

from clickmill.config.row_choice import TimeZone
from clickmill.config.section import Section


class ScheduleConfig(Section):
    """When the recipe runs by itself, and when its champion counts as stale or poor."""

    cron: str | None = None
    """When to run, such as "30 2 * * *". Default: only on request."""
    timezone: TimeZone = "UTC"
    """Time zone of cron, such as "Europe/Paris"."""
    quiet_minutes: float = Field(default=5, ge=0)
    """A scheduled run leaves out files that changed this recently."""
    success_marker: Literal["auto", "required", "ignored"] = "auto"
    """Whether a scheduled run waits for a _SUCCESS file in each data folder. auto: once any of the
    path's folders has one."""
    max_champion_age_hours: float | None = Field(default=None, gt=0)
    """`clickmill status` fails once the champion is older than this."""
    max_data_age_hours: float | None = Field(default=None, gt=0)
    """`clickmill status` fails once the newest ready file is older than this."""

    min_champion_auc: float | None = Field(default=None, gt=0, lt=1)
    """`clickmill status` fails, and a run sends an event, when the champion's AUC on the newest day
    is below this."""
    max_champion_calibration_error: float | None = Field(default=None, gt=0)
    """The same when its calibration on that day is further from 1 than this."""


class PromotionConfig(Section):
    """The limits within which a new version replaces the champion."""

    max_auc_loss: float = Field(default=0.001, ge=0, le=1)
    """How far its AUC may be below the champion's."""
    max_calibration_loss: float = Field(default=0.05, ge=0)
    """How much further from 1 its calibration may be than the champion's."""
    max_group_auc_loss: float = Field(default=0.002, ge=0, le=1)
    """With data.group: how far its AUC within groups may be below the champion's."""
    max_segment_loss: float = Field(default=0.01, ge=0)
    """With data.segments: how far its AUC may fall in one, and by what share its log loss may rise
    there. These two limits only count a loss that is beyond chance."""
    min_rows: int = Field(default=1000, ge=1)
    """Fewest validation rows, unseen by both models, on which to decide."""
    allow_new_columns: bool = False
    """Promote a version that needs inputs which the champion does not. Set this once the model's
    callers send them."""


class RetentionConfig(Section):
    """Which old outputs, logs and history each run of this recipe deletes when it ends."""

    days: float | None = Field(default=None, ge=0)
    """Free outputs that no run has used for this long, and logs, journals and Prefect's runs of
    that age. Default: keep everything."""
    champions: int = Field(default=3, ge=1)
    """Recent champions that stay available for a rollback. One that was rolled back does not
    count."""

    def cutoff(self) -> float:
        """The Unix time before which things are old. ``days`` must be set."""
        assert self.days is not None
        return time.time() - self.days * 86_400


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
