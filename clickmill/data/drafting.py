"""Writing a commented recipe from a look at a file."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tomli_w

from clickmill.data import columns, remote, roles, urls
from clickmill.data.config import FORM_KEYS, DataConfig
from clickmill.data.roles import Guess
from clickmill.data.sampling import take_sample
from clickmill.data.sources import expand, status
from clickmill.errors import UserError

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
