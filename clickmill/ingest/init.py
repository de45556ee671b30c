"""``clickmill init``: writing a commented recipe from a look at a file's first rows."""

import os
import re
from collections import Counter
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
from clickmill.ingest import columns, remote, roles, text
from clickmill.ingest.columnar import kind_of, open_columnar
from clickmill.ingest.columns import parse_number
from clickmill.ingest.discovery import expand, is_array, status
from clickmill.ingest.layout import SEPARATORS, Layout, are_numbered, check_width, split_line
from clickmill.ingest.reader import open_log
from clickmill.ingest.roles import Guess
from clickmill.ingest.text import split_any
from clickmill.ingest.unpacking import Enough, look, unpacked

_SAMPLE_BYTES = 8 * 2**20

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
                first = next(table.batches([*_usable(table.names, name)]), None)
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
    with suppress(Enough, UserError), open_log(path, name, config, training) as log:
        for piece, _ in log.pieces:
            parsed = log.parser.parse(piece)
            unknown_header = any(reject.line == 0 for reject in parsed.rejects[:1])
            if not unknown_header and len(parsed.rejects) < parsed.batch.num_rows / 10:
                sample = Sample(pa.table(parsed.batch), {}, is_criteo=True)
            raise Enough
    return sample


def _of_text(stream: Any, name: str, config: DataConfig) -> Sample | None:
    lines, stream = text.first_lines(text.as_utf8(stream, config.encoding, name), name)
    filled = [(n, line) for n, line in enumerate(lines) if n >= config.skip_lines and line.strip()]
    if not filled:
        return None
    tables = {
        mark: [split_line(line, mark, config.quoted) for _, line in filled]
        for mark in config.separator or SEPARATORS
    }
    shapes = Counter((mark, len(row)) for mark in tables for row in tables[mark] if len(row) > 1)
    if not shapes:
        raise UserError(f"{name} has only one column. Name its separator: --set data.separator=…")
    separator, width = max(shapes, key=lambda shape: (shapes[shape], shape[1]))
    top, header = next(
        (
            (number, [field.strip() for field in row])
            for (number, _), row in zip(filled, tables[separator], strict=True)
            if len(row) == width and sum(map(bool, row)) > 1
        ),
        (0, [""] * width),
    )
    settings = {}
    if config.column_names or (any(map(_is_number, header)) and not are_numbered(header)):
        header = config.column_names or [f"column_{place + 1}" for place in range(width)]
        settings = {"column_names": header, "skip_lines": top}
    else:
        top += 1
    if "\ufffd" in "".join(lines):
        raise UserError(f"{name} is not UTF-8. Name its encoding, as in --set data.encoding=cp1252")
    for _ in range(top):
        stream.readline()
    piece = next(text.pieces(stream, name, _SAMPLE_BYTES, config.quoted), b"")
    layout = Layout(_usable(header, name), len(header), separator)
    return Sample(split_any(piece + b"\n", layout, config).table, settings)


def _usable(header: list[str], file: str) -> dict[str, int]:
    check_width(len(header), file)
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UserError(f"{file} has two columns named {twice[0]!r}. Rename one of them.")
    return {name: place for place, name in enumerate(header) if name}


def _is_number(field: str) -> bool:
    try:
        return parse_number(field) == parse_number(field)
    except ValueError:
        return False


@dataclass(frozen=True)
class Draft:
    text: str
    warnings: list[str]


def draft_recipe(pattern: str, folder: str, config: DataConfig) -> Draft:
    """``folder`` is where the recipe will lie, and ``config`` what the user has settled."""
    pattern = urls.conceal([pattern])[0]
    # Of a folder, the largest file: its first may be a part without rows.
    file = max(expand([pattern])[:20], key=lambda each: status(each).size)
    with remote.local_file(file, urls.reveal(file)) as path:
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
