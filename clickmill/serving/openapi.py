"""The server's description of itself, for the columns of the model that it serves."""

from typing import Any

from clickmill.core import __version__
from clickmill.scorer.scorer import Scorer, score_columns
from clickmill.serving.bodies import MOST_BYTES, MOST_NESTING, MOST_ROWS

_ERRORS = {
    400: f"The rows cannot be scored, or the JSON is nested more than {MOST_NESTING} deep.",
    401: "The token is absent or wrong.",
    408: "The body did not arrive in time.",
    413: f"Over {MOST_BYTES:,} bytes or {MOST_ROWS:,} rows.",
    415: "Another content type.",
    503: "Too many requests are waiting.",
}


def rank_keys(labels: list[str]) -> list[str]:
    """What ``/rank`` calls each label's probabilities."""
    return ["probabilities", *(f"probabilities_{name}" for name in labels[1:])]


def describe(scorer: Scorer) -> dict[str, Any]:
    """An OpenAPI document."""
    text, number = {"type": "string"}, {"type": "number"}
    single = {"type": ["string", "number", "boolean", "null"]}
    values = dict.fromkeys(scorer.columns, single)
    values |= dict.fromkeys(scorer.lists, {"anyOf": [single, _array(single)]})  # noqa: RUF024
    row, whole_row = _object(values, []), _object(values, scorer.required_columns)
    rows = _array(whole_row) | {"maxItems": MOST_ROWS}
    forms = {
        "dataframe_records": rows,
        "dataframe_split": _object({"columns": _array(text), "data": _array({"type": "array"})}),
        "instances": rows,
        "inputs": _object({n: _array(v) for n, v in values.items()}, scorer.required_columns),
    }
    version = {"version": {"type": ["integer", "null"]}}
    invocations = _post(
        "Scores rows, as `mlflow models serve` does.",
        _json({"oneOf": [_object({name: form}) for name, form in forms.items()]})
        | {"text/csv": {"schema": text}},
        version
        | {"predictions": _array(_object(dict.fromkeys(score_columns(scorer.labels), number)))},
    )
    rank = _post(
        "Scores candidates. Each column is either shared, or in the candidates.",
        _json(_object({"shared": row, "candidates": _array(row)}, ["candidates"])),
        version | {key: _array(number) for key in rank_keys(scorer.labels)},
    )
    health = _object(version | {"status": text, "problem": text}, ["version", "status"])
    return {
        "openapi": "3.1.0",
        "info": {"title": "clickmill serve", "version": __version__},
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"token": []}],
        "paths": {
            "/invocations": invocations,
            "/rank": rank,
            "/health": _get("The version, and why the alias is not followed.", _json(health)),
            "/metrics": _get("For Prometheus.", {"text/plain": {"schema": text}}),
        },
    }


def _object(properties: dict[str, Any], required: list[str] | None = None) -> dict[str, Any]:
    needed = [*properties] if required is None else required
    return {"type": "object", "properties": properties, "required": needed}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _get(summary: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"get": {"responses": {"200": {"description": summary, "content": content}}}}


def _post(summary: str, body: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    error = _json(_object({"error_code": {"type": "string"}, "message": {"type": "string"}}))
    responses = {"200": {"description": "In the rows' order.", "content": _json(_object(answer))}}
    responses |= {
        str(code): {"description": why, "content": error} for code, why in _ERRORS.items()
    }
    request = {"required": True, "content": body}
    return {"post": {"summary": summary, "requestBody": request, "responses": responses}}
