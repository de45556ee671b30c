"""The base class of the recipe's sections."""

import ast
import difflib
import inspect
import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


def changed_settings(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """The names of the settings that differ, or that only one side has."""
    return [key for key in {**wanted, **stored} if stored.get(key, ...) != wanted.get(key, ...)]


@cache
def _docstrings(module: str) -> dict[str, dict[str, str]]:
    """By class and field, the docstring below each field in a module, on one line.

    Pydantic's ``use_attribute_docstrings`` reads them on import, which doubles the time to define
    the sections in every process. Only a JSON schema needs them.
    """
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for field, below in pairwise(node.body):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    text = ast.literal_eval(below.value)
                    found[node.name][ast.unparse(field.target)] = " ".join(text.split())
    return found


def _complete_form(schema: dict[str, Any], section: Any) -> None:
    """Give each field of a JSON schema its description, and its position in Prefect's form."""
    fields = schema["properties"]
    for owner in section.__mro__[: section.__mro__.index(Section)]:
        for name, text in _docstrings(owner.__module__)[owner.__name__].items():
            fields[name].setdefault("description", text)
    order = dict.fromkeys([*section.most_changed, *fields])
    schema["properties"] = {name: fields[name] | {"position": n} for n, name in enumerate(order)}


class Section(BaseModel):
    """Frozen settings that refuse unknown keys. The docstring below each is shown to users."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, json_schema_extra=_complete_form
    )

    #: Fields that come first in a form.
    most_changed: ClassVar[tuple[str, ...]] = ()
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
        if nearest := difflib.get_close_matches(key.lower(), known, n=1):
            return f"did you mean {known[nearest[0]]!r}?"
        return f"the keys here are {', '.join(cls.model_fields)}"

    def keyed(self) -> dict[str, Any]:
        """The settings that can change a result, as stage keys and checkpoints hold them."""
        return self.model_dump(mode="json", exclude={*self.unkeyed})

    @classmethod
    def with_defaults(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A stored result of ``keyed()``, with the default of each setting that was added since.

        So a new setting's default must give the behaviour from before the setting existed.
        """
        return {**cls().keyed(), **stored}

    def non_defaults(self) -> dict[str, Any]:
        """The settings of ``keyed()`` that differ from their defaults."""
        settings = self.keyed()
        return {key: settings[key] for key in changed_settings(self.with_defaults({}), settings)}
