"""What a serving team needs beside the model: the inputs, worked examples and a scorer."""

import ast
import inspect
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import accumulate
from types import ModuleType
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from clickmill.config.data import INHERITED_KEYS, DataConfig
from clickmill.modeling.evaluation.measuring import Score
from clickmill.schema.columns import CRITEO, Clock, Schema
from clickmill.schema.rows import Rows
from clickmill.scorer import scorer
from clickmill.scorer.id_lists import to_id_lists, to_slots
from clickmill.scorer.id_rules import ID_RULES
from clickmill.scorer.times import to_calendar, to_times
from clickmill.scorer.values import to_numbers

EXAMPLES_FILE, SCORING_FILE = "examples.json", "scoring.py"
_ID_RULES = {
    "criteo": "the value of eight hex digits; otherwise the CRC-32 of the UTF-8 text in NFKC",
    "fnv1a-63": "the low 63 bits of the 64-bit FNV-1a hash of the UTF-8 text in NFKC, trimmed, "
    "with 7.0 written as 7, and true and false in lower case",
    "fnv1a-63-v2": "the low 63 bits of the 64-bit FNV-1a hash of the UTF-8 text in NFKC, trimmed; "
    "a number has no exponent and no zeros at the end of its fraction, a UUID, true and false are "
    "in lower case, and a time is in UTC as 2030-02-01 06:30:00, or at midnight as its date",
    "torchrec": "not from raw text: the number in TorchRec's file of ids, a negative int32 plus "
    "2**32",
}
_DENSE_VALUES = {"logs": "raw", "torchrec": "as in TorchRec's dense file, so logarithms"}
#: Texts that an id rule is most often got wrong on.
_TRICKY = ("7", "7.0", "True", "Cafe\u0301", "fffffffe", "00123456")
#: In most zones, one of these lies on another day than in UTC.
_MOMENTS = (datetime(2030, 2, 1, 23, 30, tzinfo=UTC), datetime(2030, 7, 7, 0, 30, tzinfo=UTC))


def runtime_version(package: str) -> str:
    return version(package).partition("+")[0]


def describe_inputs(schema: Schema, config: DataConfig) -> dict[str, Any]:
    """The part of ``inputs.json`` that says how columns become ``dense`` and ``ids``."""
    kind = schema.id_rule
    later_keys = {"positive", "optional_columns"}
    unused = {key for key in later_keys if not getattr(config, key)}
    # Release 0.1.0 can go on scoring with an export that uses nothing of a later format.
    later = schema.calendar or schema.keep_last or schema.for_metrics
    is_first_format = unused == later_keys and kind != "fnv1a-63-v2" and not later
    firsts = accumulate((slots for _, slots in schema.multi_hot), initial=len(schema.sparse))
    return {
        "format_version": 1 if is_first_format else scorer.FORMAT_VERSION,
        "call": "probability = model(dense, ids)",
        "torch": runtime_version("torch"),
        "dense": {
            "dtype": "float32",
            "columns": schema.dense,
            "values": _DENSE_VALUES[schema.format],
            "missing": "NaN",
        },
        "ids": {
            "dtype": "int64",
            "width": schema.id_width,
            "order": "the columns, then the first ids of each list in its slots, padded with -1"
            + ("; with keep_last, its last ids, in the list's order" if schema.keep_last else ""),
            "columns": schema.sparse,
            "lists": [
                {"name": name, "first_slot": first, "slots": slots}
                | ({"keep_last": True} if name in schema.keep_last else {})
                for (name, slots), first in zip(schema.multi_hot, firsts, strict=False)
            ],
            "list_separator": config.list_separator or "|",
            "missing": -1,
            "hash": kind,
            "from_text": _ID_RULES[kind],
            **_describe_calendar(schema),
        },
        "probability": {"dtype": "float32"},
        **_describe_outcomes(schema),
        "files": config.model_dump(include={*INHERITED_KEYS} - unused) | {"format": schema.format},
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


def make_examples(schema: Schema, synthetic: Rows, score: Score) -> dict[str, Any]:
    """Raw rows with their inputs and probabilities. None is a row of the user's logs."""
    raw: dict[str, list[Any]] = {}
    is_criteo = schema.with_extras(()) == CRITEO
    for name, value in zip(schema.dense, np.nan_to_num(synthetic.dense[0]), strict=True):
        raw[name] = [float(f"{value:.3g}"), -1.0, None]
    for place, name in enumerate(schema.sparse):
        known = f"{max(synthetic.ids[0, place], 0):08x}" if is_criteo else f"example {place}"
        raw[name] = [known, _TRICKY[place % len(_TRICKY)], None]
    for name, count in schema.multi_hot:
        # Too long for its slots, so that the example shows which end is kept.
        earlier = [f"item {n}" for n in range(count) if name in schema.keep_last]
        raw[name] = [["one"], [*earlier, *_TRICKY], None]
    if schema.format == "torchrec":
        raw |= {name: [2, -2, None] for name in schema.sparse}
        raw |= {name: [[2], [3, -2], None] for name, _ in schema.multi_hot}

    derived = {}
    if (clock := schema.clock) and schema.calendar:
        raw = {name: values for name, values in raw.items() if name not in schema.calendar}
        raw[clock.column] = [*(_spelt(moment, clock) for moment in _MOMENTS), None]
        times = to_times(pa.array(raw[clock.column]), clock.format, clock.timezone, required=False)
        derived = {n: to_calendar(times, p, clock.timezone) for n, p in schema.calendar.items()}

    table, to_ids = pa.table(raw), ID_RULES[schema.id_rule]
    values = [to_numbers(table[name]) for name in schema.dense]
    slots = [derived[name] if name in derived else to_ids(table[name]) for name in schema.sparse]
    for name, count in schema.multi_hot:
        slots.append(
            to_slots(to_id_lists(table[name], "|", to_ids), count, name in schema.keep_last)
        )
    dense = np.column_stack([synthetic.dense[:3, :0], *values])
    ids = np.column_stack([synthetic.ids[:3, :0], *slots])
    rows = zip(
        table.to_pylist(), dense, ids, score(dense, ids).reshape(3, -1).tolist(), strict=True
    )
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
    if clock.format is None or clock.format == "UTC":
        return moment.isoformat()
    if "%" in clock.format:
        return moment.astimezone(ZoneInfo(clock.timezone)).strftime(clock.format)
    return f"{int(moment.timestamp())}" + "000" * ("s", "ms", "us", "ns").index(clock.format)


def standalone(module: ModuleType = scorer, copied: set[str] | None = None) -> str:
    """A module's source, with the code of the project's modules in place of their first import."""
    docstring, copied = copied is None, set() if copied is None else copied
    lines = inspect.getsource(module).splitlines(keepends=True)
    statements = ast.parse("".join(lines)).body
    for node in statements:
        if isinstance(node, ast.ImportFrom) and (name := str(node.module)).startswith("clickmill."):
            code = "" if name in copied else standalone(sys.modules[name], copied)
            copied.add(name)
            place = slice(node.lineno - 1, node.end_lineno)
            lines[place] = [code] + [""] * (len(lines[place]) - 1)
    return "".join(lines[0 if docstring else statements[0].end_lineno :])
