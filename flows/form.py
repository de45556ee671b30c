"""The form of a deployment's runs: which fields it shows, and the recipe that its values make."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from operator import attrgetter
from typing import Any

from prefect import Flow
from prefect.utilities.callables import ParameterSchema

from clickmill.config.recipe import Recipe, apply_setting, parse_recipe, put_setting
from clickmill.config.row_choice import PATH_KEYS
from clickmill.core.errors import UserError

#: The key in the parameter ``settings`` that holds lines of ``KEY=VALUE``.
OTHER = "other"
_OTHER_FIELD = {
    "type": "string",
    "title": OTHER,
    "description": "Any other settings, one KEY=VALUE on each line, as in model.embedding_dim=32. "
    "KEY= alone gives a setting its default. Paths must be absolute.",
}
#: The settings that can have a field, with their types and a line of help.
_FIELDS: dict[str, dict[str, Any]] = {
    "data.as_of": {
        "type": "string",
        "description": "Leave out the rows from this date or time on.",
    },
    "data.last_days": {"type": "integer", "description": "Use only the newest days."},
    "train.epochs": {"type": "integer", "description": "Passes over the training rows."},
    "train.table_lr": {"type": "number", "description": "Learning rate of the tables."},
    "train.dense_lr": {"type": "number", "description": "Learning rate of the dense layers."},
}


def form_schema(flow: Flow, recipe: Recipe, fields: Sequence[str]) -> ParameterSchema:
    """The flow's parameters without the recipe, and with ``fields`` among its settings.

    No field has a default or may be null, so a form or a schedule stores only what was typed.
    """
    shown = {}
    for key in fields:
        value = attrgetter(key)(recipe)
        now = "" if value is None else f" The recipe has {value}."
        shown[key] = _FIELDS[key] | {"title": key, "description": _FIELDS[key]["description"] + now}
    shown[OTHER] = _OTHER_FIELD
    properties = {
        name: each for name, each in flow.parameters.properties.items() if name != "recipe"
    }
    properties["settings"] = {
        "type": "object",
        "title": "settings",
        "description": "Changes to the recipe. An empty field changes nothing.",
        "position": len(flow.parameters.properties),
        "properties": {key: each | {"position": n} for n, (key, each) in enumerate(shown.items())},
    }
    required = [name for name in flow.parameters.required if name != "recipe"]
    return ParameterSchema(properties=properties, required=required)


def without_blanks(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested values without their nulls, and without empty tables."""
    pruned = {k: without_blanks(v) if isinstance(v, dict) else v for k, v in values.items()}
    return {key: value for key, value in pruned.items() if value not in (None, {})}


def merged(deployed: Mapping[str, Any], given: Any, settings: Any, scheduled: bool) -> Recipe:
    """The deployed recipe, with the parameters ``recipe`` and then ``settings`` laid over it.

    A list or a table such as ``data.lists`` is one setting, and is replaced as a whole.
    """
    given, settings = _table("recipe", given), _table("settings", settings)
    # A schedule's dialog that shows the recipe saves null for every field that was left empty, also
    # in [schedule]. "Copy to new run" passes those nulls on. A whole recipe has a version.
    if given.get("version") is None and (scheduled or "schedule" in given):
        given = without_blanks(given)
    values = deepcopy(dict(deployed))
    _lay_over(values, given)
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if "." in name:  # An entry of a table, such as a history's setting.
            put_setting(values, key, value)
        elif key != OTHER:
            _lay_over(values, {section: {name: value}} if dot else {key: value})
    for line in _lines(settings.get(OTHER) or ""):
        _apply(values, line)
    if isinstance(data := values.get("data"), dict):  # As in a file, one path needs no brackets.
        joins = data["joins"] if isinstance(data.get("joins"), list) else []
        for own in (each for each in (data, *joins) if isinstance(each, dict)):
            own |= {key: [own[key]] for key in PATH_KEYS if isinstance(own.get(key), str)}
    return parse_recipe(values, "the form")


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        example = {"train": {"epochs": 2}} if name == "recipe" else {"train.epochs": 2}
        raise UserError(f"In the form: {name} must be an object, such as {json.dumps(example)}.")
    return deepcopy(value or {})


def _lay_over(values: dict[str, Any], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        is_section = isinstance(values.get(key), dict) and isinstance(value, dict | None)
        values[key] = values[key] | (value or {}) if is_section else value


def _lines(text: Any) -> list[str]:
    if not isinstance(text, str):
        raise UserError(f"In the form: {OTHER} must be text, with one KEY=VALUE on each line.")
    return [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]


def _apply(values: dict[str, Any], line: str) -> None:
    key, equals, text = map(str.strip, line.partition("="))
    *sections, last = key.split(".")
    if not (equals and last):
        raise UserError(
            f"In the form: {OTHER}: write one KEY=VALUE on each line, such as train.epochs=2, and "
            f"not {line!r}."
        )
    table: Any = values
    for section in sections:
        if isinstance(table, list):
            table = {str(place): each for place, each in enumerate(table)}
        table = table.get(section) if isinstance(table, dict) else None
    if not text and isinstance(table, dict) and last in table:
        del table[last]
    else:
        apply_setting(values, f"{key}={text}")
