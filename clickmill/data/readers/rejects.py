"""Bad rows: how they are reported, and the file that lists them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from clickmill import storage
from clickmill.core.errors import UserError

REJECTS_FILE = "rejects.csv"
#: Spreadsheets may strip white space and invisible marks, and some take full-width signs for these.
_INVISIBLE = r"[\s\x00-\x1f\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
_FORMULA = re.compile(rf"[\t\r]|{_INVISIBLE}*+(?:[=@\uff1d\uff20\uff0b\uff0d]|[+-](?![0-9.]+\Z))")


@dataclass(frozen=True)
class Reject:
    """A bad row: where it is, and why."""

    #: Counted from 0 within a piece, and from 1 once it is converted to a line of the file.
    line: int
    column: str | None
    reason: str
    text: str = ""
    #: Parquet, ORC and Arrow files have rows where text has lines.
    unit: str = "line"

    def error(self, file: str, limit: int | None) -> UserError:
        """Build the error that stops at this row. ``limit`` is None where no row may be skipped."""
        column = f", column {self.column}" if self.column else ""
        advice = f"Fix or remove the {self.unit}"
        if self.line == 1 and self.unit == "line":
            advice += " (data.skip_lines skips a title line)"
        if limit:
            advice = f"That is more than {limit:,} bad rows. Fix them, or raise data.max_bad_rows"
        elif limit == 0:
            advice += ", or set data.max_bad_rows to leave such rows out"
        return UserError(f"{file}, {self.unit} {self.line}{column}: {self.reason}. {advice}.")


@contextmanager
def naming(file: str, column: str) -> Iterator[None]:
    """Report a fault of a whole column with the names of the file and the column."""
    try:
        yield
    except (ValueError, pa.ArrowException) as error:
        raise UserError(f"{file}, column {column}: {error}.") from None


def inert(text: str) -> str:
    """Escape text, so that a spreadsheet will not run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    """Format rows as CSV, with all text quoted and formulas escaped."""
    text = io.StringIO()
    cells = ([inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(cells)
    return text.getvalue().encode(errors="backslashreplace")


def write_rejects(location: str, rejects: Iterable[tuple[str, Reject]]) -> None:
    """Write the CSV file of bad rows. Each is given with the name of its input file."""
    with storage.create(location) as out:
        out.write(b"file,line,column,reason,text\n")
        for file, reject in rejects:
            out.write(csv_lines([(file, reject.line, reject.column, reject.reason, reject.text)]))
