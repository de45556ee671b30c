"""What a serving team needs beside the model: the inputs, worked examples and a scorer."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from clickmill.config.data import DataConfig
from clickmill.config.file_form import INHERITED_KEYS
from clickmill.modeling.evaluation.measuring import Score
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.schema.columns import Clock, Schema
from clickmill.schema.rows import Rows
from clickmill.scorer import scorer
from clickmill.scorer.conversion import Converter
from clickmill.scorer.time_text import NANOSECONDS, TimeFormat

_DENSE_VALUES = {"logs": "raw", "torchrec": "as in TorchRec's dense file, so logarithms"}
#: The format of an export that has neither vectors nor lookup tables.
_PLAIN_VERSION = 2
#: In most zones, one of these lies on another day than in UTC.
_MOMENTS = (datetime(2030, 2, 1, 23, 30, tzinfo=UTC), datetime(2030, 7, 7, 0, 30, tzinfo=UTC))


def runtime_version(package: str) -> str:
    """An installed package's version, without the build's suffix."""
    return version(package).partition("+")[0]


def describe_inputs(schema: Schema, config: DataConfig) -> dict[str, Any]:
    """The part of ``inputs.json`` that says how columns become ``dense`` and ``ids``."""
    form, layout = config.value_form(schema), schema.layout
    unset = {key for key in ("positive", "optional_columns") if not getattr(config, key)}
    unset |= {"thousands"} if config.thousands == "auto" else set()
    order = "the columns, then the first ids of each list in its slots, padded with -1"
    if schema.keep_last:
        order += "; with keep_last, its last ids, in the list's order"
    return {
        "format_version": scorer.FORMAT_VERSION if layout.with_layers else _PLAIN_VERSION,
        "call": "probability = model(dense, ids)",
        "torch": runtime_version("torch"),
        "dense": {
            "dtype": "float32",
            **layout.entries("dense"),
            "values": _DENSE_VALUES[schema.format],
            "missing": "NaN",
        },
        "ids": {
            "dtype": "int64",
            "width": layout.widths["ids"],
            "order": order,
            **layout.entries("ids"),
            "list_separator": form.separator,
            "missing": -1,
            "hash": schema.id_rule,
            "from_text": form.id_rule.description,
            **_describe_calendar(schema),
        },
        "probability": {"dtype": "float32"},
        **_describe_outcomes(schema),
        "files": config.model_dump(include={*INHERITED_KEYS} - unset) | {"format": schema.format},
    }


def _describe_outcomes(schema: Schema) -> dict[str, Any]:
    """The model's outputs, and the columns that ``clickmill predict`` measures it by."""
    described: dict[str, Any] = {}
    if others := schema.labels[1:]:
        shape = "[batch, labels]: the main label, then other_labels"
        described |= {"probability": {"dtype": "float32", "shape": shape}, "other_labels": others}
    if schema.for_metrics:
        columns = [[column.name, str(column.role)] for column in schema.for_metrics]
        described["metrics"] = {"columns": columns, "segment_values": schema.segment_values}
        if MetricSpec(schema).by_day:
            described["metrics"]["groups_by_day"] = schema.to_json()["clock"]
    return described


def _describe_calendar(schema: Schema) -> dict[str, Any]:
    if not (schema.clock and schema.calendar):
        return {}
    values = (
        "not hashed, and not sent: the hour, 0 to 23, or the weekday, 0 for Monday to 6, of the "
        "time in this column, on the clock of the timezone"
    )
    record = schema.to_json()["clock"]
    return {"clock": record | {"columns": schema.calendar, "values": values}}


def make_examples(
    schema: Schema, config: DataConfig, synthetic: Rows, score: Score
) -> dict[str, Any]:
    """``examples.json``: three made-up raw rows, with their inputs and probabilities."""
    form = config.value_form(schema)
    raw = {
        feature.name: feature.kind.examples(feature, synthetic.of(feature)[0], form)
        for feature in schema.layout.features
        if feature.name not in schema.calendar
    }
    if (clock := schema.clock) and schema.calendar:
        raw[clock.column] = [*(_spelt(moment, clock) for moment in _MOMENTS), None]
    dense, ids = Converter(describe_inputs(schema, config)).arrays(raw)
    records = [dict(zip(raw, values, strict=True)) for values in zip(*raw.values(), strict=True)]
    rows = zip(records, dense, ids, score(dense, ids).reshape(3, -1).tolist(), strict=True)
    examples = [
        {
            "raw": row,
            "dense": [None if np.isnan(value) else value for value in row_dense.tolist()],
            "ids": row_ids.tolist(),
            **dict(zip(scorer.score_columns(schema.labels), probabilities, strict=True)),
        }
        for row, row_dense, row_ids, probabilities in rows
    ]
    return {"format_version": 1, "null_in_dense": "NaN", "examples": examples}


def _spelt(moment: datetime, clock: Clock) -> str:
    spelling = TimeFormat.of(clock.format)
    if spelling.pattern:
        zone = ZoneInfo("UTC" if spelling.zone == "UTC" else clock.timezone)
        return moment.astimezone(zone).strftime(spelling.pattern)
    if spelling.unit:
        return str(int(moment.timestamp()) * 10**9 // NANOSECONDS[spelling.unit])
    return moment.isoformat()


def scorer_files() -> dict[str, bytes]:
    """The code that an export carries, by its path there: ``scoring.py`` and the scorer package."""
    package = Path(scorer.__file__).parent
    paths = {f"scorer/{path.relative_to(package)}": path for path in sorted(package.rglob("*.py"))}
    paths["scoring.py"] = Path(__file__).with_name("scoring.py")
    return {name: path.read_bytes() for name, path in paths.items()}
