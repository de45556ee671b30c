"""The recipe's ``[data]`` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from clickmill.section import Section


class DataConfig(Section):
    """Which rows to read, and how to split them."""

    unkeyed = frozenset({"paths"})

    paths: list[str] = Field(
        default=[],
        description="Files, folders or globs, relative to the recipe. Taken in natural order.",
    )
    split: Literal["time", "random"] = Field(
        default="time",
        description="time: the last rows are validation, then test. random: by a hash of the row.",
    )
    val_fraction: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="Share of rows for validation. Left out: 10%; in a time split at most "
        "5 million rows and, given several files, at most half of the newest.",
    )
    test_fraction: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="Share of rows for the test. Left out: as for validation.",
    )
    val_days: int | None = Field(
        default=None, ge=1, description="Validate on this many whole days, before the test rows."
    )
    test_days: int | None = Field(
        default=None, ge=1, description="Test on this many whole days, the last ones."
    )
    logged_negatives: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Share of the non-clicks that the logs hold, if they were downsampled. "
        "Probabilities and metrics are then those of the whole traffic.",
    )

    @model_validator(mode="after")
    def _leave_rows_for_training(self) -> Self:
        if (self.val_fraction or 0.1) + (self.test_fraction or 0.1) >= 1:
            raise ValueError("val_fraction and test_fraction leave no training rows; lower them")
        for split in ("val", "test"):
            if getattr(self, f"{split}_days") and getattr(self, f"{split}_fraction"):
                raise ValueError(f"give either {split}_days or {split}_fraction")
        if self.split == "random" and (self.val_days or self.test_days):
            raise ValueError('val_days and test_days need split = "time"')
        return self
