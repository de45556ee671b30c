"""Taking the escapes and the marks between thousands out of the cells of delimited text."""

import pyarrow as pa

from clickmill.config.file_form import FileForm
from clickmill.data.readers import escapes, thousands
from clickmill.data.readers.layout import NO_LABEL, Layout, numeric_columns
from clickmill.data.readers.rejects import naming
from clickmill.schema.columns import Schema


def decimal_columns(
    opening: pa.Table, layout: Layout, config: FileForm, schema: Schema
) -> frozenset[str]:
    """The columns in which a file's first rows show that 1.234 is a fraction."""
    mark = thousands.doubtful_mark(config, layout.separator, schema.label == NO_LABEL)
    names = [name for name in _may_be_numbers(schema) if mark and name in layout.places]
    return frozenset(
        n for n in names if thousands.shows_decimals(opening[n].combine_chunks(), mark)
    )


def plain_cells(
    table: pa.Table,
    layout: Layout,
    config: FileForm,
    schema: Schema,
    decimals: frozenset[str],
    file: str,
) -> pa.Table:
    """A piece's text as the settings have it read. What they leave ambiguous is an error."""
    is_sample, numeric = schema.label == NO_LABEL, {*_may_be_numbers(schema)}
    known = thousands.known_mark(config, layout.separator)
    mark = known or thousands.doubtful_mark(config, layout.separator, is_sample)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in columns.items():
        with naming(file, name):
            if config.escapes and _holds(column, "\\"):
                columns[name] = escapes.unescaped(column.combine_chunks())
            elif config.escapes is None and _holds(column, "\\"):
                escapes.refuse_escapes(column, layout.separator)
            if not (mark and name in numeric and name not in decimals and _holds(column, mark)):
                continue
            if is_sample and not thousands.is_numeric(column.combine_chunks(), mark):
                continue
            if known:
                columns[name] = thousands.without_marks(columns[name], mark)
            else:
                thousands.refuse_marks(column, mark)
    return pa.table(columns)


def _may_be_numbers(schema: Schema) -> tuple[str, ...]:
    return schema.features if schema.label == NO_LABEL else numeric_columns(schema)


def _holds(column: pa.ChunkedArray, mark: str) -> bool:
    """Whether any cell has the mark. Searching all their bytes at once is far quicker."""
    texts = (chunk.buffers()[2] for chunk in column.chunks)
    return any(mark.encode() in text.to_pybytes() for text in texts if text)
