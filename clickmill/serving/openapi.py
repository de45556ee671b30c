"""The server's OpenAPI document. Pydantic writes its schemas, from the served model's columns."""

from collections.abc import Collection
from types import GenericAlias
from typing import Annotated, Any, NotRequired

from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict  # Before Python 3.12, pydantic needs this one.

from clickmill.core import __version__
from clickmill.scorer.scorer import Scorer, score_columns
from clickmill.serving.bodies import MOST_BYTES, MOST_NESTING, MOST_ROWS

_ERRORS = {
    400: f"The rows cannot be scored, or the JSON is nested more than {MOST_NESTING} deep.",
    401: "The token is absent or wrong.",
    408: "The body did not arrive in time.",
    413: f"Over {MOST_BYTES:,} bytes or {MOST_ROWS:,} rows, or too costly to decode.",
    415: "Another content type, or a compressed body.",
    503: "Too many requests are waiting.",
}
_REFERENCE = "#/components/schemas/{model}"
_TEXT = {"schema": {"type": "string"}}
_Value = str | float | bool | None


def rank_keys(labels: list[str]) -> list[str]:
    """The keys under which ``/rank`` returns each label's probabilities."""
    return ["probabilities", *(f"probabilities_{name}" for name in labels[1:])]


def describe(scorer: Scorer) -> dict[str, Any]:
    """The OpenAPI document of a server that serves this model."""
    schemas: dict[str, Any] = {}

    def json(*choices: Any) -> dict[str, Any]:
        """The content of a JSON body that has exactly one of these types."""
        found = [TypeAdapter(each).json_schema(ref_template=_REFERENCE) for each in choices]
        for schema in found:
            schemas.update(schema.pop("$defs", {}))
        return {"application/json": {"schema": {"oneOf": found} if found[1:] else found[0]}}

    values: dict[str, Any] = dict.fromkeys(scorer.columns, _Value)
    values |= dict.fromkeys(scorer.layout.lists, _Value | list[_Value])
    columns = {name: GenericAlias(list, value) for name, value in values.items()}
    for name, about in _lookup_notes(scorer).items():
        values[name] = Annotated[values[name], Field(description=about)]
    optional = {*values} - {*scorer.columns_needed(())}
    partial_row: Any = _object("PartialRow", values, optional=values)
    row: Any = _object("Row", values, optional)
    scores: Any = _object("Scores", dict.fromkeys(score_columns(scorer.labels), float))
    forms = {
        "dataframe_records": Annotated[list[row], Field(max_length=MOST_ROWS)],
        "dataframe_split": _object("Split", {"columns": list[str], "data": list[list[Any]]}),
        "instances": Annotated[list[row], Field(max_length=MOST_ROWS)],
        "inputs": _object("Columns", columns, optional),
    }
    version = {"version": int | None}
    error = json(_object("Error", {"error_code": str, "message": str}))
    invocations = _post(
        "Scores rows, as `mlflow models serve` does.",
        json(*(_object(name, {name: form}) for name, form in forms.items())) | {"text/csv": _TEXT},
        json(_object("Predictions", version | {"predictions": list[scores]})),
        error,
    )
    rank = _post(
        "Scores candidates. Each column is either shared, or in the candidates.",
        json(_object("Rank", {"shared": partial_row, "candidates": list[partial_row]}, ["shared"])),
        json(_object("Ranked", version | dict.fromkeys(rank_keys(scorer.labels), list[float]))),
        error,
    )
    faults = {"problem": str, "rolled_back": bool}
    health = json(_object("Health", version | {"status": str} | faults, faults))
    token = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "clickmill serve", "version": __version__},
        "components": {"schemas": schemas, "securitySchemes": {"token": token}},
        "security": [{}, {"token": []}],
        "paths": {
            "/invocations": invocations,
            "/rank": rank,
            "/health": _get("The version, and why the alias is not followed.", health),
            "/metrics": _get("For Prometheus.", {"text/plain": _TEXT}),
        },
    }


def _lookup_notes(scorer: Scorer) -> dict[str, str]:
    """A description of each stored column, and of each key that only lookups read."""
    keys = {*scorer.required_columns} - {*scorer.columns_needed(())}
    notes = dict.fromkeys(keys, "A key. It is needed unless all that it finds is sent.")
    for table in scorer.lookups.entries:
        stored = f"Left out, it is looked up by {' and '.join(table.keys)}; null is missing."
        notes |= dict.fromkeys(table.columns, stored)
        notes |= dict.fromkeys(table.fresh, f"Fresh: send it, and a history newest first. {stored}")
    return notes


def _object(name: str, fields: dict[str, Any], optional: Collection[str] = ()) -> Any:
    """The type of a JSON object. Unlike a model's fields, its keys may be any column names."""
    keys = {key: NotRequired[kind] if key in optional else kind for key, kind in fields.items()}
    return TypedDict(name, keys)  # type: ignore[operator]


def _get(summary: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"get": {"responses": {"200": {"description": summary, "content": content}}}}


def _post(
    summary: str, body: dict[str, Any], answer: dict[str, Any], error: dict[str, Any]
) -> dict[str, Any]:
    responses = {"200": {"description": "In the rows' order.", "content": answer}}
    responses |= {str(n): {"description": why, "content": error} for n, why in _ERRORS.items()}
    request = {"required": True, "content": body}
    return {"post": {"summary": summary, "requestBody": request, "responses": responses}}
