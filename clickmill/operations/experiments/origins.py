"""The settings, files and packages that a model was made from, and how two models' differ."""

import json
import os
import tomllib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill.config import shown_settings
from clickmill.config.recipe import Recipe
from clickmill.operations.registry.lineage import read_lineage, read_recipe

_MOST_NAMED = 4


@dataclass(frozen=True)
class Origin:
    """The settings, files and packages that a model was made from. Unknown ones are empty."""

    settings: Mapping[str, Any]
    #: Each file's digest, by its path.
    files: Mapping[str, str]
    packages: Mapping[str, str]
    #: The digests of the files that the model has learnt, of which ``files`` may lack some.
    learnt: Container[str] = ()
    #: The paths of the files that belong to side tables.
    side_files: Container[str] = ()

    @classmethod
    def of(cls, recipe: Mapping[str, Any], lineage: Mapping[str, Any]) -> Self:
        """From a recipe's values, and a ``lineage.json``."""
        files = {file["path"]: file["digest"] for file in lineage["files"]}
        learnt = {file["digest"] for file in lineage["files"] if file["learnt"]}
        sides = {file["path"] for file in lineage["files"] if file.get("role") == "join"}
        return cls(settings_of(recipe), files, lineage["packages"], learnt, sides)

    @classmethod
    def of_spec(cls, spec: Mapping[str, Any]) -> Self:
        """From a stage's ``spec.json``."""
        made = {"files": [each | {"learnt": False} for each in spec["sources"]], "packages": {}}
        return cls.of(spec["recipe"], made)

    @classmethod
    def of_run(cls, client: MlflowClient, run: Run) -> Self:
        return cls.of(tomllib.loads(read_recipe(client, run)), read_lineage(client, run))


def settings_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's values by dotted key, with the defaults of any settings that it lacks."""
    return dict(shown_settings(Recipe().model_dump(mode="json"))) | dict(shown_settings(values))


def changes(first: Origin, second: Origin) -> dict[str, Any]:
    """The settings and packages that differ, and the files that only one of the runs has.

    A kind is None unless it is known for both runs.
    """
    files = {"only_first": _only_in(first, second), "only_second": _only_in(second, first)}
    return {
        "settings": _differing(first.settings, second.settings),
        "files": files if first.files and second.files else None,
        "packages": _differing(first.packages, second.packages),
    }


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, list[Any]] | None:
    pairs = {key: [first.get(key), second.get(key)] for key in {**first, **second}}
    return {key: [a, b] for key, (a, b) in pairs.items() if a != b} if first and second else None


def _only_in(origin: Origin, other: Origin) -> list[str]:
    digests = {*other.files.values()}
    return [p for p, d in origin.files.items() if d not in digests and d not in other.learnt]


def describe_changes(found: Mapping[str, Any]) -> dict[str, str]:
    """A line each for the settings, the files and the packages."""
    lines = {}
    for kind in ("settings", "files", "packages"):
        if (changed := found[kind]) is None:
            parts = ["not known"]
        elif kind == "files":
            verbs = {"adds": changed["only_second"], "drops": changed["only_first"]}
            parts = [f"{verb} {_named(paths)}" for verb, paths in verbs.items() if paths]
        else:
            parts = [f"{key} from {_shown(a)} to {_shown(b)}" for key, (a, b) in changed.items()]
        lines[kind.capitalize()] = "; ".join(parts) or "the same"
    return lines


def _shown(value: Any) -> str:
    """A setting's value, short enough for a line."""
    text = "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 80 else f"…{text[-79:]}"


def _named(paths: Sequence[str]) -> str:
    names = ["/".join(p.split("/")[-2:]) if "=" in p else os.path.basename(p) for p in paths]
    named, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
    return f"{named} and {more:,} more" if more > 0 else named
