"""``clickmill init``: writing a commented recipe from a look at a file's first rows."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import tomli_w

from clickmill.config.data import FORM_KEYS, DataConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.schema import CRITEO, Schema
from clickmill.ingest import columns, remote, roles, text
from clickmill.ingest.columnar import kind_of, open_columnar
from clickmill.ingest.discovery import expand, is_array, status
from clickmill.ingest.layout import find_layout, first_full_row, is_header, locate_columns
from clickmill.ingest.reader import open_log
from clickmill.ingest.roles import Guess
from clickmill.ingest.unpacking import Enough, look, unpacked

_SAMPLE_BYTES = 8 * 2**20
_NO_LABEL = "\0"

_ENDING = """
[features]
# min_count = 10  # Rarer ids share one row. Left out: 2 to 10, by the number of rows.

[model]
kind = "dcn"
embedding_dim = 16

[train]
epochs = 1
"""


@dataclass(frozen=True)
class Sample:
    table: pa.Table
    #: What ``[data]`` must say for the file to be read like this.
    settings: dict[str, Any]
    is_criteo: bool = False


def take_sample(path: str, name: str, config: DataConfig) -> Sample:
    if is_array(name):
        raise UserError(f"{name} needs no recipe. Give its folder to `clickmill run --data`.")
    sample = _as_criteo(path, name, config, True) or _as_criteo(path, name, config, False)
    with suppress(Enough), unpacked(path, name, config.member, training=True) as content:
        head, stream = look(content.stream, 8)
        if sample is None and (kind := kind_of(head)):
            with open_columnar(kind, path if content.plain else None, stream, name) as table:
                schema, config = _all_columns(table.names, config)
                layout = locate_columns(table.names, config, schema, name)
                first = next(table.batches([*layout.places]), None)
                sample = first and Sample(pa.table(first[0]), {})
        elif sample is None:
            sample = _of_text(stream, name, config)
        raise Enough
    if sample is None or not sample.table.num_rows:
        raise UserError(f"{name} has no rows. Give a file with some.")
    return sample


def _as_criteo(path: str, name: str, config: DataConfig, training: bool) -> Sample | None:
    sample = None
    # Any true fault of the file shows again when it is read as other columns.
    with suppress(Enough, UserError), open_log(path, name, config, CRITEO, training) as log:
        for piece, _ in log.pieces:
            parsed = log.parser.parse(piece)
            unknown_header = any(reject.line == 0 for reject in parsed.rejects[:1])
            if not unknown_header and len(parsed.rejects) < parsed.batch.num_rows / 10:
                sample = Sample(pa.table(parsed.batch), {}, is_criteo=True)
            raise Enough
    return sample


def _of_text(stream: Any, name: str, config: DataConfig) -> Sample | None:
    """Only the names are guessed here. The layout is then found as a run will find it."""
    lines, stream = text.first_lines(text.as_utf8(stream, config.encoding, name), name)
    if not any(line.strip() for line in lines[config.skip_lines :]):
        return None
    if "\ufffd" in "".join(lines):
        raise UserError(f"{name} is not UTF-8. Name its encoding, as in --set data.encoding=cp1252")
    top, names = first_full_row(lines, config, name)
    settings: dict[str, Any] = {}
    if config.column_names or not is_header(names):
        names = config.column_names or [f"column_{place + 1}" for place in range(len(names))]
        settings = {"column_names": names, "skip_lines": top}
    schema, config = _all_columns(names, config.model_copy(update=settings))
    layout = find_layout(lines, config, schema, name)
    for _ in range(layout.top):
        stream.readline()
    piece = next(text.pieces(stream, name, _SAMPLE_BYTES, config.quoted), b"")
    table = text.split_any(piece + b"\n", layout, config, labelled=True).table
    return Sample(table, settings)


def _all_columns(names: list[str], config: DataConfig) -> tuple[Schema, DataConfig]:
    """How to ask for every named column before any is known to be the label."""
    schema = Schema.of(_NO_LABEL, (), dict.fromkeys(filter(None, names)))
    return schema, config.model_copy(update={"label": _NO_LABEL})


@dataclass(frozen=True)
class Draft:
    text: str
    warnings: list[str]


def draft_recipe(pattern: str, folder: str, config: DataConfig) -> Draft:
    """``folder`` is where the recipe will lie, and ``config`` what the user has settled."""
    pattern = urls.conceal([pattern])[0]
    # Of a folder, the largest file: its first may be a part without rows.
    file = max(expand([pattern])[:20], key=lambda each: status(each).size)
    with remote.local_file(file) as path:
        sample = take_sample(path, file, config)
    table, given = sample.table, config.model_dump(exclude_unset=True)
    settings = {key: value for key, value in sample.settings.items() if value}
    settings |= {key: given[key] for key in (*FORM_KEYS, "list_separator") if key in given}
    warnings = []
    if "column_names" in sample.settings and not config.column_names:
        warnings.append(f"{file} seems to have no header, so its columns are numbered.")

    if sample.is_criteo:
        label, labels = config.label, table["label"].to_numpy()
        if np.all(labels < 0):
            raise UserError(f"{file} has Criteo's columns but no label. Give labelled rows.")
        table, mark, decimal = table.drop_columns("label"), "|", "."
    else:
        label = roles.find_label(table, given.get("label"), file)
        labels, table = columns.to_labels(table[label], False), table.drop_columns(label)
        if not {"decimal", "list_separator"} & {*given} and roles.has_decimal_commas(table):
            settings["decimal"] = ","
            warnings.append('Values such as 1,5 are taken as numbers: data.decimal = ",".')
        decimal = settings.get("decimal", ".")
        mark = config.list_separator or roles.find_mark(table, decimal)

    guesses = {}
    for name in table.column_names:
        if not sample.is_criteo:
            guesses[name] = roles.guess(name, table[name], mark, decimal)
        if (auc := roles.auc_alone(table[name], labels, mark, decimal)) >= roles.LEAK_AUC:
            leak = f"alone gives the label away (AUC {auc:.3f})"
            advice = "Check the data." if sample.is_criteo else "It is left out."
            warnings.append(f"Column {name} {leak}: is it known only after the click? {advice}")
            guesses[name] = Guess("unused", leak)
    if any(guess.role == "list" for guess in guesses.values()):
        settings["list_separator"] = mark

    lines = [
        _comment(f"Guessed from the first {table.num_rows:,} rows of {os.path.basename(file)}."),
        *(_comment(f"Warning: {warning}") for warning in warnings),
        _setting("name", _model_name(pattern)),
        "",
        "[data]",
        f"paths = [{_value(_relative(pattern, folder))}]  # Relative to this file; globs work.",
        'split = "time"  # The last rows are held out. If they are in no order: "random".',
        *(_setting(key, value) for key, value in settings.items()),
        f"{_setting('label', label)}  # {np.mean(labels == 1):.1%} clicks",
        *(["# The columns are Criteo's."] if sample.is_criteo else _columns(guesses, file)),
    ]
    return Draft("\n".join(lines) + "\n" + _ENDING, warnings)


def _columns(guesses: dict[str, Guess], file: str) -> Iterator[str]:
    def having(*wanted: str) -> dict[str, Guess]:
        return {name: guess for name, guess in guesses.items() if guess.role in wanted}

    if not having("number", "category", "list"):
        reasons = "; ".join(f"{name} {guess.why}" for name, guess in [*guesses.items()][:5])
        raise UserError(f"{file} has no column to learn from: {reasons}. Give a file with some.")
    unused = having("row id", "unused")
    for name in [*having("row id")][:1]:
        del unused[name]
        yield f"{_setting('id_column', name)}  # Differs in every row. Copied beside the scores."
    yield "# Whole numbers that stand for things, such as a campaign, belong in categories."
    for key, role in (("numbers", "number"), ("categories", "category")):
        yield f"{key} = ["
        yield from (f"    {_value(n)},  {_comment(g.why)}" for n, g in having(role).items())
        yield "]"
    yield from (_comment(f"Left out: {name!r} {guess.why}") for name, guess in unused.items())
    if lists := having("list"):
        yield "\n[data.lists]  # How many of a list's first ids to use."
        yield from (f"{_value(n)} = {g.slots}  {_comment(g.why)}" for n, g in lists.items())


def _model_name(pattern: str) -> str:
    word = re.search(r"\w[\w-]{0,60}", os.path.basename(pattern.rstrip("/")))
    return word[0] if word else "clicks"


def _relative(pattern: str, folder: str) -> str:
    if urls.is_remote(pattern) or os.path.isabs(pattern):
        return pattern
    return os.path.relpath(pattern, folder)


def _setting(key: str, value: Any) -> str:
    return f"{key} = {_value(value)}"


def _value(value: Any) -> str:
    return tomli_w.dumps({"key": value}).removeprefix("key = ").removesuffix("\n")


def _comment(text: str) -> str:
    """A name with a line break in it must not become a setting."""
    return "# " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
