"""Criteo's text format: a label, 13 numbers and 26 ids to a line, separated by tabs."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from clickmill.data.criteo_kernel import count_lines, parse_clean_lines
from clickmill.data.schema import CRITEO
from clickmill.data.text import PIECE_BYTES, pieces
from clickmill.data.values import parse_id, parse_number
from clickmill.errors import UserError

T = TypeVar("T")
_LINE = re.compile(rb"[^\n]*")
_FIRST_ROW = re.compile(rb"[^\r\n][^\n]*")
_CUT_ID = re.compile(rb"\t[0-9a-fA-F]{1,7}\Z")


@dataclass
class _BadLine(Exception):
    problem: str
    column: str | None = None
    #: Counted from the start of the piece.
    line: int = 0


def read_criteo(
    path: str,
    pool: Executor,
    handle: Callable[[int, pa.RecordBatch], T],
    *,
    need_labels: bool,
    ahead: int,
    piece_bytes: int = PIECE_BYTES,
) -> Iterator[tuple[T, int]]:
    """Parse and ``handle`` the numbered pieces in the pool, ``ahead`` at a time.

    Yields each result with the bytes of the file read so far, in order.
    """
    pending: deque[tuple[Future[tuple[T, int]], int]] = deque()
    lines_before = 0

    def work(index: int, text: memoryview, labelled: bool) -> tuple[T, int]:
        batch, lines = _parse(text, labelled)
        return handle(index, batch), lines

    def oldest() -> tuple[T, int]:
        nonlocal lines_before
        future, offset = pending.popleft()
        try:
            result, lines = future.result()
        except _BadLine as bad:
            column = f", column {bad.column}" if bad.column else ""
            raise UserError(
                f"{path}, line {lines_before + bad.line + 1}{column}: {bad.problem}."
            ) from None
        lines_before += lines
        return result, offset

    labelled = True
    for index, piece in enumerate(pieces(path, piece_bytes)):
        if index == 0 and (first := _FIRST_ROW.search(piece.text)):
            labelled = first.group().count(b"\t") != len(CRITEO.columns) - 2
            if need_labels and not labelled:
                raise UserError(
                    f"{path} has no label: its first row has 39 columns, not 40. Train on "
                    "labelled rows; this file can be scored with `clickmill predict`."
                )
        pending.append((pool.submit(work, index, piece.text, labelled), piece.file_offset))
        if len(pending) >= ahead:
            yield oldest()
    while pending:
        yield oldest()


def _parse(piece: memoryview, labelled: bool) -> tuple[pa.RecordBatch, int]:
    """The piece's rows, and its number of lines."""
    unterminated = piece[-1] != ord("\n")
    text = np.frombuffer(bytearray(piece) + b"\n" if unterminated else piece, np.uint8)
    lines = count_lines(text)
    labels = np.full(lines, -1, np.int8)
    dense = np.empty((len(CRITEO.numbers), lines), np.float32)
    ids = np.empty((len(CRITEO.categories), lines), np.uint32)
    present = np.empty(ids.shape, np.bool_)
    at = row = blank = 0
    while True:
        at, row = parse_clean_lines(text, at, row, labelled, labels, dense, ids, present)
        if at == len(text) or not (match := _LINE.match(text.data, at)):
            break
        line, at = bytes(match.group()), match.end() + 1
        if not line.strip(b" \r"):
            blank += 1
            continue
        try:
            if unterminated and at == len(text) and _CUT_ID.search(line):
                raise _BadLine("the file ends inside an id, so it was cut off. Copy it again")
            labels[row], dense[:, row], values = _parse_line(line, labelled)
        except _BadLine as bad:
            bad.line = row + blank
            raise
        ids[:, row], present[:, row] = np.maximum(values, 0), values >= 0
        row += 1
    columns = [
        pa.array(labels[:row]),
        *(_nullable(values[:row], values[:row] == values[:row]) for values in dense),
        *(_nullable(values[:row], valid[:row]) for values, valid in zip(ids, present, strict=True)),
    ]
    return pa.record_batch(columns, names=CRITEO.columns), lines


def _nullable(values: np.ndarray, valid: np.ndarray) -> pa.Array:
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _parse_line(line: bytes, labelled: bool) -> tuple[int, list[float], np.ndarray]:
    names = CRITEO.columns if labelled else CRITEO.columns[1:]
    fields = line.removesuffix(b"\r").split(b"\t")
    if len(fields) != len(names):
        raise _BadLine(
            f"expected {len(names)} tab-separated columns, found {len(fields)}. Fix or remove the "
            "line; the file must be in Criteo's format (label, 13 numbers, 26 ids), plain or gzip",
            names[len(fields)] if 1 < len(fields) < len(names) else None,
        )
    label, numbers, ids = -1, [], []
    for name, field in zip(names, fields, strict=True):
        try:
            text = field.decode()
            if name == CRITEO.label:
                label = _parse_label(text)
            elif name in CRITEO.numbers:
                numbers.append(parse_number(text))
            else:
                ids.append(parse_id(text))
        except ValueError as error:
            problem = "the text is not UTF-8" if isinstance(error, UnicodeError) else error
            raise _BadLine(f"{problem}. Fix or remove the line", name) from None
    return label, numbers, np.array(ids)


def _parse_label(text: str) -> int:
    if not re.fullmatch(r"[01](\.0*)?", text.strip()):
        raise ValueError(f"the label must be 0 or 1, not {text[:40]!r}")
    return int(float(text))
