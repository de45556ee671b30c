"""The recipe's ``[sweep]`` section: the settings that ``clickmill sweep`` searches."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from clickmill.config.features import FeaturesConfig, HistoryConfig
from clickmill.config.model import ModelConfig
from clickmill.config.section import Section
from clickmill.config.train import TrainConfig

_SECTIONS: dict[str, type[Section]] = {
    "features": FeaturesConfig,
    "model": ModelConfig,
    "train": TrainConfig,
}
#: A sweep cannot vary these: they choose code or the validation rows, or need other shards.
_NOT_SEARCHED = (
    *("model.import_path", "model.source_code", "features.calendar"),
    *("train.warm_start", "train.resume_from", "train.catch_up", "train.only_new_rows"),
)


class Range(Section):
    """A range of numbers to search."""

    low: int | float
    """The least value."""
    high: int | float
    """The greatest value."""
    log: bool = False
    """Spread the tries evenly over the magnitudes."""

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and with log above 0")
        return self


def takes_whole_numbers(key: str, values: Range) -> bool:
    """Whether a setting takes only integers. If it takes any type, the range's ends decide."""
    if "Any" in (kinds := _kinds(key)):
        return isinstance(values.low, int) and isinstance(values.high, int)
    return "int" in kinds and "float" not in kinds


def key_parts(key: str) -> list[str]:
    """A dotted key's section, its setting, and perhaps an entry, whose name may hold dots."""
    parts = key.split(".", 2)
    if parts[:2] == ["features", "histories"] and parts[2:]:
        name, _, setting = parts[2].rpartition(".")
        if name and setting in HistoryConfig.model_fields:
            return [*parts[:2], name, setting]
    return parts


def _kinds(key: str) -> set[str]:
    """The names of the types in a setting's annotation."""
    section, name, *entry = key_parts(key)
    field = HistoryConfig.model_fields[entry[1]] if entry[1:] else None
    return {*re.findall(r"\w+", str((field or _SECTIONS[section].model_fields[name]).annotation))}


def _takes_a_number(key: str) -> bool:
    kinds, is_entry = _kinds(key), len(key_parts(key)) == 3
    is_single = not kinds & {"list", "tuple"} and ("dict" in kinds) == is_entry
    return is_single and bool(kinds & {"int", "float", "Any"})


DEFAULT_SPACE: dict[str, Range | list[Any]] = {
    "train.table_lr": Range(low=0.02, high=1.0, log=True),
    "train.dense_lr": Range(low=0.0002, high=0.005, log=True),
    "model.embedding_dim": [8, 16, 32],
}


class SweepConfig(Section):
    """What `clickmill sweep` searches."""

    space: dict[str, Range | list[Any]] = Field(default={})
    """By a setting's dotted name, a list of values or { low, high, log }. Default: the two learning
    rates and the embeddings' width."""

    @field_validator("space", mode="before")
    @classmethod
    def _can_be_searched(cls, space: Any) -> Any:
        for key, values in space.items() if isinstance(space, dict) else ():
            section, name = f"{key}.".split(".")[:2]
            known = _SECTIONS[section].model_fields if section in _SECTIONS else ()
            if name not in known or f"{section}.{name}" in _NOT_SEARCHED:
                raise ValueError(
                    f"{key!r} cannot be searched; name a setting of [features], [model] or [train] "
                    'in quotes, such as "train.table_lr"'
                )
            if values == []:
                raise ValueError(f"{key!r} has no values to try")
            if isinstance(values, dict | Range) and not _takes_a_number(key):
                raise ValueError(f"{key!r} is not one number, so give a list of values to try")
        return space
