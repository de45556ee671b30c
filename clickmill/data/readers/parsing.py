"""Turning one piece of a file into rows as shards hold them."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from clickmill.config.file_form import FileForm
from clickmill.core.errors import UserError
from clickmill.data.readers import json_lines
from clickmill.data.readers import text as delimited
from clickmill.data.readers.cells import find_marks, plain_cells
from clickmill.data.readers.event_times import side_time_columns, time_columns
from clickmill.data.readers.layout import UNLABELLED, Layout
from clickmill.data.readers.rejects import Reject, naming
from clickmill.data.readers.text import Fields, Span, count_lines
from clickmill.labels.binary import negative_label, to_labels
from clickmill.labels.conditions import meets, meets_or_faults
from clickmill.schema.columns import CRITEO, EXTRA_TYPES, LABEL_KINDS, Column, Role, Schema
from clickmill.scorer.id_rules import DEFAULT_RULE, to_hashed_ids
from clickmill.scorer.kinds.kind import Feature, ValueForm
from clickmill.scorer.kinds.multi_hot import check_separator
from clickmill.scorer.values import BadValues, refuse_rows, to_numbers, to_text, with_nulls

Piece: TypeAlias = bytes | Span | pa.RecordBatch
#: So many rows at a file's start tell how it writes its labels and lists.
OPENING_ROWS = 1000
_SHOWN_CHARACTERS = 500
#: So far past ``data.max_bad_rows``, the rest of a piece is not looked at.
_SPARE_REJECTS = 1000


@dataclass(frozen=True)
class Parsed:
    """The good rows of a piece, and an account of its other lines."""

    batch: pa.RecordBatch
    #: The id column as text, when scoring a file that has it.
    carried: pa.Array | None = None
    lines: int = 0
    rejects: list[Reject] = field(default_factory=list)
    padded: int = 0
    #: Lines of nothing but separators, which are no rows.
    empty: int = 0
    #: Rows that fail one of the schema's filters.
    dropped: int = 0


@dataclass(frozen=True)
class Parser:
    """All that it takes to parse any piece of one file, in any process."""

    name: str
    layout: Layout
    config: FileForm
    schema: Schema
    #: Training needs every label. Scoring needs none, and carries the id column.
    training: bool
    #: Whether the file writes a non-click as 0 or as -1, if its first rows show that.
    negative: int | None = None
    #: The range of times outside which a row is bad, as in ``Source``.
    times: tuple[int, int] | None = None
    #: Whether the file belongs to a side table, whose times may be of any age.
    is_side: bool = False
    #: In delimited text, what ``find_marks`` made of the first rows. None until those are read.
    marks: dict[str, str] | None = None

    def parse(self, piece: Piece) -> Parsed:
        """Convert a piece's good rows, and list its bad ones. A fault of the whole file is raised.

        A piece with more bad rows than are allowed may lack its later rows.
        """
        if not isinstance(piece, pa.RecordBatch):
            return self._parse_text(piece.read() if isinstance(piece, Span) else piece)
        parsed = self.convert(self.fields(piece))
        rejects = [replace(reject, unit="row") for reject in parsed.rejects]
        return replace(parsed, lines=piece.num_rows, rejects=rejects)

    def fields(self, piece: Piece) -> Fields:
        """A piece's columns before they are converted."""
        if isinstance(piece, pa.RecordBatch):
            return self._with_constants(Fields(pa.table(piece), np.arange(piece.num_rows)))
        text = piece.read() if isinstance(piece, Span) else piece
        text += b"" if text.endswith(b"\n") else b"\n"
        regular = self._split_regular(text, count_lines(text, self.name))
        return regular or self._split_any(text)

    def after_opening(self, opening: bytes | pa.RecordBatch) -> "Parser":
        """Check a file's first rows, and return the parser that holds the others to them."""
        if self.layout.separator and self.marks is None:
            table = self.fields(opening).table
            marks = find_marks(table, self.layout, self.config, self.schema)
            return replace(self, marks=marks).after_opening(opening)
        schema, layout, form = self.schema, self.layout, self.config.value_form(self.schema)
        features = schema.layout.features
        verbatim = {f.name for f in features if form.id_rule.verbatim and f.kind.tensor == "ids"}
        checked = {f.name: f for f in features if f.kind.check or f.name in verbatim}
        names = [name for name in layout.places if name in checked or name == schema.label]
        if not names:
            return self
        wanted = {*names, *(condition.column for condition in schema.filters)}
        places = {name: at for name, at in layout.places.items() if name in wanted}
        narrow = replace(self, layout=replace(layout, places=places))
        table = self._kept(narrow.fields(opening))[0].table.slice(0, OPENING_ROWS)
        negative, notices = None, []
        for name in names:
            if name == schema.label:
                with suppress(ValueError, pa.ArrowException):  # Parsing reports it.
                    negative = negative_label(table[name])
                continue
            with naming(self.name, name):
                if check := checked[name].kind.check:
                    check(table[name], form)
                if name in verbatim:
                    notices += self._check_verbatim(table[name], checked[name], form)
        return replace(self, negative=negative, layout=layout.with_notices(*notices))

    def convert(self, fields: Fields) -> Parsed:
        """Convert the rows that pass the schema's filters. No other row can be a bad one."""
        kept, dropped = self._kept(fields)
        return replace(self._convert(kept), dropped=dropped)

    def _kept(self, fields: Fields) -> tuple[Fields, int]:
        """The rows that pass every filter, and the number that fail one."""
        if not self.schema.filters:
            return fields, 0
        passes, readable = np.ones((2, len(fields.lines)), bool)
        faults = []
        for each in self.schema.filters:
            with naming(self.name, each.column):
                column = self._values(fields.table, each.column)
                met, reasons = meets_or_faults(column, each.test, self.config.decimal)
            met[[*reasons]], readable[[*reasons]] = True, False
            passes &= met
            faults.append((each.column, reasons))
        rejects: dict[int, Reject] = {}
        for name, reasons in faults:
            for row in islice((row for row in reasons if passes[row]), self._most_rejects):
                rejects.setdefault(row, Reject(int(fields.lines[row]), name, reasons[row]))
        found = sorted([*fields.rejects, *rejects.values()], key=lambda reject: reject.line)
        table, lines = fields.table.filter(passes & readable), fields.lines[passes & readable]
        return replace(fields, table=table, lines=lines, rejects=found), int((~passes).sum())

    def _values(self, table: pa.Table, name: str) -> pa.Array:
        if name not in table.column_names:
            raise ValueError("the file has no such column. Correct the recipe or the file")
        return table[name]

    @property
    def _most_rejects(self) -> int:
        return self.config.max_bad_rows + _SPARE_REJECTS

    def _check_verbatim(self, column: pa.Array, feature: Feature, form: ValueForm) -> list[str]:
        """Check ids under the rule fnv1a-63, which takes values as they are written.

        Refuses lists that the rule would take for one id each. Returns a notice if the default
        rule would read the column in another way, or refuse it.
        """
        may_quote = self.layout.separator and self.config.quoted
        if feature.kind.is_list and may_quote and not form.list_separator:
            check_separator(column, None)
            if any(re.fullmatch(r"\{[^|]*,[^|]*\}", cell) for cell in column.to_pylist()):
                raise ValueError(
                    "the id rule fnv1a-63 cannot read PostgreSQL's arrays. Export them with "
                    "array_to_json, or train anew"
                )
        try:
            as_written = feature.kind.convert(column, feature, form).tolist()
        except (ValueError, pa.ArrowException):
            return []  # Parsing reports it.
        default = replace(form, id_rule=DEFAULT_RULE)
        with suppress(ValueError):
            if feature.kind.check:
                feature.kind.check(column, default)
            if as_written == feature.kind.convert(column, feature, default).tolist():
                return []
        return [
            f"the id rule fnv1a-63 takes the values of column {feature.name} as they are written, "
            "so they must be written as in training; a model that is trained anew reads every "
            "spelling"
        ]

    def _parse_text(self, text: bytes) -> Parsed:
        if not text.endswith(b"\n"):
            if how := self._how_cut_off(text):
                raise UserError(
                    f"{self.name}, last line: the file ends {how}, so it was cut off. Copy it "
                    "again; if it is whole, end it with a newline."
                )
            text += b"\n"
        if (batch := self._parse_clean_criteo(text)) is not None:
            return Parsed(batch, lines=batch.num_rows)
        lines = count_lines(text, self.name)
        regular = self._split_regular(text, lines)
        fields = regular or self._split_any(text)
        if not self.training:
            # A caller who is given a wrong score cannot tell. Scoring stops at the first bad row.
            more = (
                json_lines.unscorable_lines(text, self.layout, regular)
                if self.layout.keys
                else delimited.empty_values(text, self.layout, fields)
            )
            if more:
                found = [*self._convert(fields).rejects, *more]
                first = min(found, key=lambda reject: reject.line)
                fields = Fields(fields.table[:0], fields.lines[:0], [first])
        return replace(_with_text(self.convert(fields), text), lines=lines)

    def _how_cut_off(self, text: bytes) -> str | None:
        if self.layout.keys:
            return json_lines.how_cut_off(text)
        return delimited.how_cut_off(text, self.layout, self.config, self.schema)

    def _split_regular(self, text: bytes, lines: int) -> Fields | None:
        if self.layout.keys:
            fields = json_lines.split_regular(text, lines, self.layout, self.schema)
        else:
            fields = delimited.split_regular(text, lines, self.layout, self.config)
        return fields and self._with_constants(self._plain(fields))

    def _split_any(self, text: bytes) -> Fields:
        split = json_lines.split_any if self.layout.keys else delimited.split_any
        fields = split(text, self.layout, self.config, self.schema, self._most_rejects)
        return self._with_constants(self._plain(fields))

    def _plain(self, fields: Fields) -> Fields:
        if self.marks is None:
            return fields
        form = self.layout, self.config, self.schema
        return replace(fields, table=plain_cells(fields.table, *form, self.marks, self.name))

    def _with_constants(self, fields: Fields) -> Fields:
        table, rows = fields.table, len(fields.lines)
        found = dict(zip(table.column_names, table.columns, strict=True))
        for name, value in self.layout.constants.items():
            found[name] = pa.repeat(pa.scalar(value, pa.large_string()), rows)
        return replace(fields, table=pa.table(found))

    def _parse_clean_criteo(self, text: bytes) -> pa.RecordBatch | None:
        labelled = CRITEO.label in self.layout.places
        order = {name: place for place, name in enumerate(CRITEO.names[not labelled :])}
        form = (self.schema, self.config.decimal, self.layout.places, self.layout.width)
        if form != (CRITEO, ".", order, len(order)) or self.layout.keys or self.layout.constants:
            return None
        if self.config.positive or self.negative == -1:
            return None
        separator = self.layout.separator
        if not labelled and separator.encode() * (len(order) - 1) in text:
            return None  # A line of nothing but separators is no row.
        if "." in "".join((self.marks or {}).values()) and b"." in text:
            return None  # 1.234 may be ambiguous.
        # Imported here because loading the compiled parser takes a moment.
        from clickmill.data.readers.criteo import parse_clean

        return parse_clean(text, separator, labelled)

    def _convert(self, fields: Fields) -> Parsed:
        table, schema = fields.table, self.schema
        rejects: dict[int, Reject] = {}
        arrays: dict[str, pa.Array] = {}
        columns = [column for column in schema.columns if column.role != Role.FILTER]
        for column in columns:
            with naming(self.name, column.name):
                try:
                    arrays |= self._shard_columns(table, column)
                except BadValues as bad:
                    for row, reason in islice(bad.reasons.items(), self._most_rejects):
                        rejects.setdefault(row, Reject(int(fields.lines[row]), column.name, reason))
                    if len(bad.reasons) > self._most_rejects:
                        table = table.slice(0, row)
        if rejects:
            good = np.setdiff1d(np.arange(table.num_rows), [*rejects], assume_unique=True)
            found = sorted([*fields.rejects, *rejects.values()], key=lambda reject: reject.line)
            rest = replace(fields, table=table.take(good), lines=fields.lines[good], rejects=found)
            return self._convert(rest)
        if self.training and self.config.positive and schema.label in table.column_names:
            # The data checks look for values that earlier days lacked.
            text = to_text(table[schema.label])
            arrays[schema.columns[0].stored_text] = text.cast(pa.string())
        carried = None
        if not self.training and (id_column := self.config.id_column) in table.column_names:
            with naming(self.name, str(id_column)):
                carried = to_text(table[id_column])
        names = [*dict.fromkeys([*(column.stored for column in columns), *arrays])]
        batch = pa.record_batch([arrays[name] for name in names], names=names)
        return Parsed(
            batch, carried, rejects=fields.rejects, padded=fields.padded, empty=fields.empty
        )

    def _shard_columns(self, table: pa.Table, column: Column) -> dict[str, pa.Array]:
        """What shards hold for one column of the schema, by name."""
        schema, config, training, name = self.schema, self.config, self.training, column.name
        if schema.clock and column.role == Role.TIME:
            if self.is_side:
                return side_time_columns(table, schema.clock)
            return time_columns(table, schema.clock, training, self.times)
        if column.role in EXTRA_TYPES:
            return self._for_metrics(table, column)
        if column.condition:
            met = meets(self._values(table, name), column.condition.test, config.decimal)
            return {column.stored: pa.array(met.astype(np.int8))}
        if column.role == Role.KEY:
            ids = config.value_form(schema).id_rule.to_ids(self._values(table, name))
            return {column.stored: with_nulls(ids, ids >= 0)}
        if name in schema.calendar:
            return {}
        if column.role != Role.LABEL:
            feature, form = schema.layout.by_name[name], config.value_form(schema)
            values = feature.kind.convert(table[name], feature, form)
            return {name: feature.kind.store(values, form)}
        if name not in table.column_names:
            label = 0 if name == UNLABELLED else -1
            return {name: pa.array(np.full(table.num_rows, label, np.int8))}
        labels = to_labels(table[name], training, config.positive, config.decimal, self.negative)
        return {name: pa.array(labels)}

    def _for_metrics(self, table: pa.Table, column: Column) -> dict[str, pa.Array]:
        """Convert another label, the weight, the group or a segment. Scoring needs none of them."""
        name, rows = column.name, table.num_rows
        if self.training and name not in table.column_names:
            advice = "Correct the recipe or the file, or list it in data.optional_columns"
            raise ValueError(f"the file has no such column. {advice}")
        absent = name not in self.layout.places and self.layout.constants.get(name) is None
        values = pa.nulls(rows, pa.string()) if absent else table[name]
        if kind := LABEL_KINDS.get(column.role):
            return {column.stored: pa.array(kind.convert(values))}
        if column.role == Role.WEIGHT:
            values = pa.array(np.ones(rows)) if absent else values
            weights = to_numbers(values, self.config.decimal)
            refuse_rows(weights < 0, "a weight cannot be negative")
            refuse_rows(np.isnan(weights) & self.training, "the weight is missing")
            return {column.stored: pa.array(weights)}
        if column.role == Role.POSITION:
            places = to_numbers(values, self.config.decimal)
            refuse_rows((places < 0) | (places % 1 > 0), "a position must be a whole number from 0")
            return {
                column.stored: pa.array(np.nan_to_num(places.clip(0, 2**31), nan=-1).astype(int))
            }
        ids = to_hashed_ids(values)
        found = {column.stored: with_nulls(ids, ids >= 0)}
        if column.role == Role.SEGMENT and self.training:
            found[column.stored_text] = to_text(values).cast(pa.string())
        return found


def _with_text(parsed: Parsed, text: bytes) -> Parsed:
    """Each reject with the start of its line."""
    lines, rejects, following = io.BytesIO(text), [], 0
    for reject in parsed.rejects:
        line = next(islice(lines, reject.line - following, None))
        shown = line.removesuffix(b"\n")[:_SHOWN_CHARACTERS].decode(errors="replace")
        rejects.append(replace(reject, text=shown))
        following = reject.line + 1
    return replace(parsed, rejects=rejects)
