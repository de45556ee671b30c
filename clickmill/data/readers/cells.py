"""Taking the escapes and the marks between thousands out of the cells of delimited text."""

import pyarrow as pa

from clickmill.config.file_form import FileForm
from clickmill.data.readers import escapes, thousands
from clickmill.data.readers.layout import NO_LABEL, Layout, is_quoted, numeric_columns
from clickmill.data.readers.rejects import naming
from clickmill.schema.columns import Schema
from clickmill.scorer.vectors import may_hold


def find_marks(
    opening: pa.Table, layout: Layout, config: FileForm, schema: Schema
) -> dict[str, str]:
    """By numeric column, the marks that do or may stand between thousands."""
    is_sample, separator = schema.label == NO_LABEL, layout.separator
    return {
        name: thousands.known_mark(config, separator)
        or thousands.doubtful_marks(opening[name], config, separator, is_sample)
        for name in (schema.features if is_sample else numeric_columns(schema))
        if name in layout.places
    }


def plain_cells(
    table: pa.Table,
    layout: Layout,
    config: FileForm,
    schema: Schema,
    marks: dict[str, str],
    file: str,
) -> pa.Table:
    """A piece's text as the settings have it read. What they leave ambiguous is an error."""
    is_known = thousands.known_mark(config, layout.separator)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in columns.items():
        with naming(file, name):
            if config.escapes and not is_quoted(config, layout.separator) and may_hold(column, '"'):
                escapes.refuse_quoted(column)
            if config.escapes and may_hold(column, "\\"):
                columns[name] = escapes.unescaped(column.combine_chunks())
            elif config.escapes is None and may_hold(column, "\\"):
                escapes.refuse_escapes(column, layout.separator)
            for mark in (mark for mark in marks.get(name, "") if may_hold(column, mark)):
                if schema.label == NO_LABEL and not thousands.is_numeric(column, mark):
                    continue
                if is_known:
                    columns[name] = thousands.without_marks(columns[name], mark)
                else:
                    thousands.refuse_marks(column, mark)
    return pa.table(columns)
