"""What differs between two runs: their settings, their files and their packages."""

import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill.config.recipe import Recipe
from clickmill.operations.registry import artifacts
from clickmill.operations.registry.lineage import LINEAGE, read_recipe

_MOST_NAMED = 4


@dataclass(frozen=True)
class Origin:
    """What a model was made from. What is not known is empty."""

    settings: Mapping[str, Any]
    #: Each file's digest, by its path.
    files: Mapping[str, str]
    packages: Mapping[str, str]

    @classmethod
    def of_run(cls, client: MlflowClient, run: Run) -> Self:
        lineage = artifacts.read_record(client, run.info.run_id, LINEAGE)
        files = {file["path"]: file["digest"] for file in lineage["files"]}
        return cls(settings_of(tomllib.loads(read_recipe(client, run))), files, lineage["packages"])


def settings_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's values by dotted key, with the defaults of those that its release lacked."""
    return dict(_flat(Recipe().model_dump(mode="json"))) | dict(_flat(values))


def changes(first: Origin, second: Origin) -> dict[str, Any]:
    """Settings and packages as ``{name: [first, second]}``, and the files that only one has.

    What is not known of both is None.
    """

    def differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Any:
        both = {key: [ours.get(key), theirs.get(key)] for key in {**ours, **theirs}}
        return (
            {k: pair for k, pair in both.items() if pair[0] != pair[1]} if ours and theirs else None
        )

    def only(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
        known = {*theirs.values()}
        return [path for path, digest in ours.items() if digest not in known]

    files = {
        "only_first": only(first.files, second.files),
        "only_second": only(second.files, first.files),
    }
    return {
        "settings": differing(first.settings, second.settings),
        "files": files if first.files and second.files else None,
        "packages": differing(first.packages, second.packages),
    }


def describe_changes(found: Mapping[str, Any]) -> dict[str, str]:
    """A line each for the settings, the files and the packages."""

    def describe(kind: str) -> str:
        if found[kind] is None:
            return "not known"
        if kind == "files":
            verbs = {"adds": found[kind]["only_second"], "drops": found[kind]["only_first"]}
            parts = [f"{verb} {_named(paths)}" for verb, paths in verbs.items() if paths]
        else:
            parts = [f"{key} from {shown(a)} to {shown(b)}" for key, (a, b) in found[kind].items()]
        return "; ".join(parts) or "the same"

    return {kind.capitalize(): describe(kind) for kind in ("settings", "files", "packages")}


def shown(value: Any) -> str:
    """A setting's value, short enough for a line."""
    text = "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 80 else f"…{text[-79:]}"


def _named(paths: Sequence[str]) -> str:
    names = [
        "/".join(path.split("/")[-2:]) if "=" in path else os.path.basename(path) for path in paths
    ]
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)


def _flat(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        else:
            yield key, value
