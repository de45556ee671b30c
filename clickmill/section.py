"""The base of every recipe section."""

import difflib
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    #: Fields that cannot change a stage's result, and so are in no stage key.
    unkeyed: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _suggest_nearest_key(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}; {cls._advice(str(key))}")
        return values

    @classmethod
    def _advice(cls, key: str) -> str:
        known = {name: name for name in cls.model_fields}
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                for inner in field.annotation.model_fields:
                    known.setdefault(inner, f"{name}.{inner}")
        nearest = difflib.get_close_matches(key.lower(), known, n=1)
        if nearest:
            return f"did you mean {known[nearest[0]]!r}?"
        return f"the keys here are {', '.join(cls.model_fields)}"

    def keyed(self) -> dict[str, Any]:
        """The settings that enter a stage key."""
        return self.model_dump(mode="json", exclude=set(self.unkeyed))
