"""``clickmill init``: writing a commented recipe from a look at a file's first rows."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tomli_w

from clickmill.config.data import FORM_KEYS, DataConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.metrics import auc_of
from clickmill.core.schema import CRITEO, Schema
from clickmill.ingest import columns, remote
from clickmill.ingest.columnar import kind_of, open_columnar
from clickmill.ingest.discovery import expand, is_array, status
from clickmill.ingest.layout import find_layout, first_full_row, is_header, locate_columns
from clickmill.ingest.reader import open_log
from clickmill.ingest.text import as_utf8, first_lines, pieces, split_any
from clickmill.ingest.unpacking import Enough, unpacked

_SAMPLE_BYTES = 8 * 2**20
#: A name that no file has.
_NO_LABEL = "\0"
_LABELS = re.compile(r"(is_?|was_?|has_?)?(label|click|clicked|clk|target|y)", re.IGNORECASE)
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|ids|code|zip|key|uid)$)|[a-z]I[dD]$|(?<=[^\x00-\x7f])ID$")
_TIME_NAME = re.compile(r"(^|[\W_])(timestamp|ts|time|datetime|date|at)$", re.IGNORECASE)
_DATE = r"^\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./]\d\d?[./]\d{4})($|[ T])"
_EPOCH = r"^1\d{9}(\d{3})*(\.\d+)?$"
_MOST_SLOTS = 64
#: No honest column of a click log comes near this by itself.
_LEAK_AUC = 0.97
_FEWEST_CLICKS = 10

_ENDING = """
[features]
# min_count = 10  # Rarer ids share one embedding. Default: 2 to 10, by the number of rows.

[model]
kind = "dcn"
embedding_dim = 16

[train]
epochs = 1
"""


@dataclass(frozen=True)
class Draft:
    """A recipe's text, and what its user should check."""

    text: str
    warnings: list[str]


@dataclass(frozen=True)
class Guess:
    role: Literal["dense", "sparse", "multi-hot", "row id", "unused"]
    #: The evidence, for a comment in the recipe.
    why: str
    slots: int = 0


@dataclass(frozen=True)
class Sample:
    table: pa.Table
    #: What ``[data]`` must say for the file to be read like this.
    settings: dict[str, Any]
    is_criteo: bool = False


def draft_recipe(pattern: str, folder: str, config: DataConfig) -> Draft:
    """``folder`` is where the recipe will lie, and ``config`` what the user has settled."""
    pattern = urls.conceal([pattern])[0]
    # Of a folder, the largest file: its first may be a part without rows.
    file = max(expand([pattern])[:20], key=lambda each: status(each).size)
    with remote.local_file(file) as path:
        sample = _take_sample(path, file, config)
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
        label = _find_label(table, given.get("label"), file)
        labels, table = columns.to_labels(table[label], False), table.drop_columns(label)
        if not {"decimal", "list_separator"} & {*given} and _has_decimal_commas(table):
            settings["decimal"] = ","
            warnings.append('Values such as 1,5 are taken as numbers: data.decimal = ",".')
        decimal = settings.get("decimal", ".")
        mark = config.list_separator or _find_mark(table, decimal)

    guesses = {}
    for name in table.column_names:
        try:
            if not sample.is_criteo:
                guesses[name] = _guess(name, table[name], mark, decimal)
        except (ValueError, pa.ArrowException) as error:
            guesses[name] = Guess("unused", f"cannot be read: {error}")
        if (auc := _auc_alone(table[name], labels, mark, decimal)) >= _LEAK_AUC:
            leak = f"alone gives the label away (AUC {auc:.3f})"
            advice = "Check the data." if sample.is_criteo else "It is left out."
            warnings.append(f"Column {name} {leak}: is it known only after the click? {advice}")
            guesses[name] = Guess("unused", leak)
    if any(guess.role == "multi-hot" for guess in guesses.values()):
        settings["list_separator"] = mark

    is_fixed = urls.is_remote(pattern) or os.path.isabs(pattern)
    written = pattern if is_fixed else os.path.relpath(pattern, folder)
    lines = [
        _comment(f"Guessed from the first {table.num_rows:,} rows of {os.path.basename(file)}."),
        *(_comment(f"Warning: {warning}") for warning in warnings),
        _setting("name", _model_name(pattern)),
        "",
        "[data]",
        f"paths = [{_value(written)}]  # Relative to this file; globs work.",
        'split = "time"  # The last rows are held out. If they are in no order: "random".',
        *(_setting(key, value) for key, value in settings.items()),
        f"{_setting('label', label)}  # {np.mean(labels == 1):.1%} clicks",
        *(["# The columns are Criteo's."] if sample.is_criteo else _columns(guesses, file)),
    ]
    return Draft("\n".join(lines) + "\n" + _ENDING, warnings)


def _take_sample(path: str, name: str, config: DataConfig) -> Sample:
    if is_array(name):
        raise UserError(f"{name} needs no recipe. Give its folder to `clickmill run --data`.")
    sample = _as_criteo(path, name, config, True) or _as_criteo(path, name, config, False)
    with suppress(Enough), unpacked(path, name, config.member, training=True) as content:
        if sample is None and (kind := kind_of(content.stream.peek())):
            with open_columnar(kind, content.stream, path, name) as table:
                schema, config = _all_columns(table.names, config)
                layout = locate_columns(table.names, config, schema, name)
                first = next(table.batches([*layout.places]), None)
                sample = first and Sample(pa.table(first[0]), {})
        elif sample is None:
            sample = _of_text(content.stream, name, config)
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
    stream = as_utf8(stream, config.encoding, name)
    lines = first_lines(stream, name)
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
    piece = next(pieces(stream, name, _SAMPLE_BYTES, config.quoted), b"")
    table = split_any(piece + b"\n", layout, config, labelled=True).table
    return Sample(table, settings)


def _all_columns(names: list[str], config: DataConfig) -> tuple[Schema, DataConfig]:
    """How to ask for every named column before any is known to be the label."""
    schema = Schema.of(_NO_LABEL, (), dict.fromkeys(filter(None, names)))
    return schema, config.model_copy(update={"label": _NO_LABEL})


def _find_label(table: pa.Table, wanted: str | None, file: str) -> str:
    binary = []
    for name in table.column_names:
        with suppress(ValueError):
            labels = columns.to_labels(table[name], required=False)
            if np.mean(labels >= 0) > 0.9:
                binary.append(name)
    named = [name for name in binary if name == wanted or (not wanted and _LABELS.fullmatch(name))]
    if len(found := named if named or wanted else binary) == 1:
        return found[0]
    if not binary:
        raise UserError(f"{file} has no label: no column holds only 0 and 1. Give labelled rows.")
    problem = f"no column {wanted!r} of 0 and 1" if wanted else "several columns of 0 and 1"
    raise UserError(f"{file} has {problem}. Choose one with --label: {', '.join(binary[:10])}.")


def _find_mark(table: pa.Table, decimal: str) -> str:
    """The separator of the lists that are written as text."""
    texts = [text for text in _texts(table) if _share_of_numbers(text, decimal) < 0.95]
    for mark in "|;,^":
        if any(_share(text, _joined_by(mark)) > 0.1 for text in texts):
            return mark
    return "|"


def _has_decimal_commas(table: pa.Table) -> bool:
    return any(
        _share_of_numbers(text, ",") == 1 and _share(text, r"^-?0,|,(\d\d?|\d{4,})$") > 0.1
        for text in _texts(table)
    )


def _auc_alone(column: pa.Array, labels: np.ndarray, mark: str, decimal: str) -> float:
    """How well the column alone tells the clicks, by its order or by its values."""
    if min(np.sum(labels == 0), np.sum(labels == 1)) < _FEWEST_CLICKS:
        return 0.5
    aucs = [0.5]
    with suppress(ValueError, pa.ArrowException):
        numbers = columns.to_numbers(column, decimal)
        auc = auc_of(labels, np.nan_to_num(numbers, nan=-np.inf))
        aucs += [auc, 1 - auc]
    with suppress(ValueError, pa.ArrowException):
        if not pa.types.is_nested(column.type):
            ids = columns.to_text(column).dictionary_encode().indices.to_numpy()
        else:
            ids = columns.to_slots(columns.to_id_lists(column, mark), 1)[:, 0]
        _, codes, counts = np.unique(ids, return_inverse=True, return_counts=True)
        # Rare values are pooled, so that a column which is filled only after a click shows.
        codes = np.where(counts[codes] > 2, codes + 1, 0)
        # Rates from one half of the rows are tried on the other, or any row id would score 1.
        half = np.random.default_rng(0).random(len(codes)) < 0.5
        clicks, seen = (np.bincount(codes, w) for w in (half * (labels == 1), half * 1.0))
        rates = (clicks + np.mean(labels == 1)) / (seen + 1)
        aucs.append(auc_of(labels[~half], rates[codes][~half]))
    return max(aucs)


def _guess(name: str, column: pa.Array, mark: str, decimal: str) -> Guess:
    if pa.types.is_nested(column.type):
        return _as_list(column, mark)
    if pa.types.is_floating(column.type) and not _ID_NAME.search(name):
        column = column.cast(pa.string())
    text = _filled(column)
    if not len(text):
        return Guess("unused", "is empty")
    distinct, numeric = len(pc.unique(text)), _share_of_numbers(text, decimal)
    seen = f"{distinct:,} distinct, such as {text[0].as_py()[:30]!r}"
    if len(text) < len(column):
        seen += f"; {1 - len(text) / len(column):.0%} missing"
    if _share(text, _DATE) > 0.9 or (_TIME_NAME.search(name) and _share(text, _EPOCH) > 0.9):
        return Guess("unused", f"is a time, which later rows will not repeat ({seen})")
    if numeric < 0.95 and _share(text, rf"^\[.*\]$|{_joined_by(mark)}") > 0.05:
        return _as_list(column, mark)
    whole = _share(text, r"^-?\d+(\.0+)?$") == 1
    coded = whole and (_ID_NAME.search(name) or _share(text, r"^(0\d|\d{9})") > 0.05)
    if distinct == len(column) > 100:
        counts_up = whole and np.all(np.diff(columns.to_numbers(text)) >= 0)
        if numeric < 0.95 or coded or counts_up:
            return Guess("row id", f"differs in every row ({seen})")
    if numeric < 0.95 or coded:
        return Guess("sparse", seen)
    if numeric < 1:
        seen += f"; {1 - numeric:.2%} are not numbers, and make their rows bad"
    return Guess("dense", seen)


def _joined_by(mark: str) -> str:
    # Prose has a space after its commas.
    return rf"^[^\[].*{mark}\S" if mark in (";", ",") else rf"\Q{mark}\E"


def _as_list(column: pa.Array, mark: str) -> Guess:
    lengths = pc.list_value_length(columns.to_id_lists(column, mark)).to_numpy()
    slots = int(np.clip(np.quantile(lengths, 0.999, method="higher"), 1, _MOST_SLOTS))
    return Guess(
        "multi-hot", f"{lengths.mean():.1f} ids on average, at most {lengths.max()}", slots
    )


def _texts(table: pa.Table) -> list[pa.Array]:
    """The values of each column that has single ones."""
    return [*filter(len, map(_filled, table.columns))]


def _filled(column: pa.Array) -> pa.Array:
    try:
        text = columns.to_text(column)
        return text.filter(columns.to_hashed_ids(text) >= 0)
    except (ValueError, pa.ArrowException):
        return pa.array([], pa.large_string())


def _share(text: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py()


def _share_of_numbers(text: pa.Array, decimal: str) -> float:
    first = text[:2000]
    try:
        columns.to_numbers(first, decimal)
    except columns.BadValues as bad:
        return 1 - len(bad.reasons) / len(first)
    return 1.0


def _columns(guesses: dict[str, Guess], file: str) -> Iterator[str]:
    def having(*wanted: str) -> dict[str, Guess]:
        return {name: guess for name, guess in guesses.items() if guess.role in wanted}

    if not having("dense", "sparse", "multi-hot"):
        reasons = "; ".join(f"{name} {guess.why}" for name, guess in [*guesses.items()][:5])
        raise UserError(f"{file} has no column to learn from: {reasons}. Give a file with some.")
    unused = having("row id", "unused")
    for name in [*having("row id")][:1]:
        del unused[name]
        yield f"{_setting('id_column', name)}  # Differs in every row. Copied beside the scores."
    yield "# Whole numbers that stand for things, such as a campaign, belong in categories."
    for key, role in (("numbers", "dense"), ("categories", "sparse")):
        yield f"{key} = ["
        yield from (f"    {_value(n)},  {_comment(g.why)}" for n, g in having(role).items())
        yield "]"
    yield from (_comment(f"Left out: {name!r} {guess.why}") for name, guess in unused.items())
    if lists := having("multi-hot"):
        yield "\n[data.lists]  # How many of a list's first ids to use."
        yield from (f"{_value(n)} = {g.slots}  {_comment(g.why)}" for n, g in lists.items())


def _model_name(pattern: str) -> str:
    word = re.search(r"\w[\w-]{0,60}", os.path.basename(pattern.rstrip("/")))
    return word[0] if word else "clicks"


def _setting(key: str, value: Any) -> str:
    return f"{key} = {_value(value)}"


def _value(value: Any) -> str:
    return tomli_w.dumps({"key": value}).removeprefix("key = ").removesuffix("\n")


def _comment(text: str) -> str:
    """A name with a line break in it must not become a setting."""
    return "# " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
