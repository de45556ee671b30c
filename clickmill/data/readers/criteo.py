"""A fast Numba parser for clean Criteo text. Any unusual line makes it give up the piece.

Fields differ in length, so a branch for each character would be mispredicted all the time. Instead
the ends of all fields of 64 rows are found first. Each column is then converted without branches,
with a field's eight bytes in one integer, which the compiler turns into vector instructions.
"""

import numba
import numpy as np
import pyarrow as pa

from clickmill.core.intrinsics import count_ones, matching, trailing_zeros, word_at
from clickmill.schema.columns import CRITEO

#: Rows parsed at a time: as many as one 64-bit word of a validity bitmap covers.
_GROUP = 64
_NEWLINE, _RETURN, _MINUS, _POINT, _ZERO, _NINE = b"\n\r-.09"
_EXACT_DIGITS = 15  # A float64 holds this many, so the result is what float() would give.
_U = np.uint64  # Numba checks a signed index for being negative, and mixes signs into floats.
_EACH = 0x0101010101010101
_TOPS, _LOWS, _ZEROS = _U(0x80 * _EACH), _U(0x0F * _EACH), _U(_ZERO * _EACH)
_PAIRS, _QUADS = _U(0x00FF00FF00FF00FF), _U(0x0000FFFF0000FFFF)
_compiled = numba.njit(nogil=True, cache=True, error_model="numpy")


@_compiled
def count_lines(text: np.ndarray) -> int:
    whole, lines = len(text) // 64 * 64, _U(0)
    for at in range(0, whole, 64):
        lines += count_ones(matching(text, at, _NEWLINE))
    for at in range(whole, len(text)):
        lines += _U(text[at] == _NEWLINE)
    return int(np.int64(lines))


@_compiled
def _find_starts(text: np.ndarray, separator: int, starts: np.ndarray, fields: int) -> bool:
    """Record where the fields after ``starts[0]`` begin. ``starts`` needs 64 spare entries."""
    at, found = _U(starts[0]), _U(1)
    while found <= _U(fields) and at + _U(64) <= _U(len(text)):
        bits = matching(text, at, separator) | matching(text, at, _NEWLINE)
        count, place = count_ones(bits), found
        while bits:
            for _ in range(8):  # Writing too many is faster than a branch for each.
                starts[place] = at + trailing_zeros(bits) + _U(1)
                bits, place = bits & (bits - _U(1)), place + _U(1)
        at, found = at + _U(64), found + count
    while found <= _U(fields) and at < _U(len(text)):
        starts[found] = at + _U(1)
        at, found = at + _U(1), found + _U(text[at] == separator or text[at] == _NEWLINE)
    return bool(found > _U(fields))


@_compiled
def _to_ids(words: np.ndarray, lengths: np.ndarray, ids: np.ndarray) -> bool:
    """Convert fields of eight hex digits. Returns False if any other field is not empty."""
    wrong = _U(0)
    for row in range(len(ids)):
        word = words[row] if lengths[row] == 8 else (_ZEROS if lengths[row] == 0 else _U(0))
        # Adding 128 - n to a byte sets its top bit if the byte is at least n.
        digits = (word + _U(0x50 * _EACH)) & ~(word + _U(0x46 * _EACH))
        lower = word | _U(0x20 * _EACH)
        letters = (lower + _U(0x1F * _EACH)) & ~(lower + _U(0x19 * _EACH)) & _TOPS
        wrong |= ~(digits | letters) | word
        value = (word & _LOWS) + (letters >> _U(4)) + (letters >> _U(7))
        value = (value << _U(4) | value >> _U(8)) & _PAIRS
        value = (value << _U(8) | value >> _U(16)) & _QUADS
        ids[row] = value << _U(16) | value >> _U(32)
    return not wrong & _TOPS


@_compiled
def _to_whole_numbers(words: np.ndarray, lengths: np.ndarray, numbers: np.ndarray) -> bool:
    """Convert integer fields of up to eight characters. False if any other is not empty."""
    wrong = _U(0)
    for row in range(len(numbers)):
        word, length = words[row], lengths[row]
        negative = (word & _U(0xFF) == _MINUS) & (length > 1)
        word ^= _ZEROS ^ _U((_MINUS ^ _ZERO) * negative)
        value = word << (_U(64) - _U(8) * length & _U(63)) if length else _U(0)
        wrong |= (value + _U(0x76 * _EACH)) | value | (_TOPS if length > 8 else _U(0))
        value = (value * _U(10) + (value >> _U(8))) & _PAIRS
        value = (value * _U(100) + (value >> _U(16))) & _QUADS
        number = np.float32(np.int32(value * _U(10_000) + (value >> _U(32))))
        numbers[row] = (-number if negative else number) if length else np.float32(np.nan)
    return not wrong & _TOPS


@_compiled
def _to_number(text: np.ndarray, start: np.int64, stop: np.int64) -> float:
    """Parse a plain decimal number, or return NaN."""
    negative = text[start] == _MINUS
    whole, digits, divisor, fraction = 0, 0, -1.0 if negative else 1.0, False
    for at in range(start + negative, stop):
        if _ZERO <= text[at] <= _NINE:
            whole, digits = whole * 10 + (text[at] - _ZERO), digits + 1
            divisor *= 10.0 if fraction else 1.0
        elif text[at] == _POINT and not fraction:
            fraction = True
        else:
            return np.nan
    return whole / divisor if 0 < digits <= _EXACT_DIGITS else np.nan


@_compiled
def parse_clean_lines(
    text: np.ndarray,
    separator: int,
    labelled: bool,
    labels: np.ndarray,
    dense: np.ndarray,
    ids: np.ndarray,
    valid: np.ndarray,
) -> bool:
    """Fill the column-major arrays and their bitmaps, and say whether every line was clean.

    ``text`` has one newline for each label, ends with one, and has at least eight bytes.
    """
    width, last_word = labelled + len(valid), _U(len(text) - 8)
    starts = np.zeros(_GROUP * width + 1 + 64, np.uint32)
    words, lengths = np.empty(_GROUP, _U), np.empty(_GROUP, _U)
    for first in range(0, len(labels), _GROUP):
        rows = min(_GROUP, len(labels) - first)
        if not _find_starts(text, separator, starts, rows * width):
            return False
        for row in range(rows):
            # These row ends account for all newlines, so every other field ends at a separator.
            if text[starts[(row + 1) * width] - 1] != _NEWLINE:
                return False
            if labelled:
                start = starts[row * width]
                if starts[row * width + 1] - start != 2 or text[start] | 1 != _ZERO + 1:
                    return False
                labels[first + row] = text[start] - _ZERO

        for column in range(len(valid)):
            filled, field = _U(0), _U(labelled + column)
            for row in range(rows):
                start, stop = _U(starts[field]), _U(starts[field + _U(1)]) - _U(1)
                words[row], lengths[row] = word_at(text, min(start, last_word)), stop - start
                field += _U(width)
            if column == len(valid) - 1:
                for row in range(rows):
                    lengths[row] -= _U(text[starts[(row + 1) * width] - 2] == _RETURN)
            for row in range(rows):
                filled |= _U(lengths[row] != 0) << _U(row)
            valid[column, first // _GROUP] = filled
            if column >= len(dense):
                if not _to_ids(words, lengths, ids[column - len(dense), first : first + rows]):
                    return False
            elif not _to_whole_numbers(words, lengths, dense[column, first : first + rows]):
                for row in range(rows):
                    start = starts[row * width + labelled + column]
                    number = _to_number(text, np.int64(start), np.int64(start + lengths[row]))
                    if lengths[row] and np.isnan(number):
                        return False
                    dense[column, first + row] = number
        starts[0] = starts[rows * width]
    return True


def parse_clean(piece: bytes, separator: str, labelled: bool) -> pa.RecordBatch | None:
    """Parse one row from each line, or return None if any line needs the general reader."""
    text, features = np.frombuffer(piece, np.uint8), len(CRITEO.names) - 1
    lines = count_lines(text)
    if not piece.endswith(b"\n") or len(text) < lines * features:
        return None
    labels = np.full(lines, -1, np.int8)
    dense = np.empty((len(CRITEO.dense), lines), np.float32)
    ids = np.empty((len(CRITEO.sparse), lines), np.uint32)
    valid = np.empty((features, -(-lines // _GROUP)), np.uint64)
    if not parse_clean_lines(text, ord(separator), labelled, labels, dense, ids, valid):
        return None
    columns = [
        pa.Array.from_buffers(
            pa.from_numpy_dtype(values.dtype), lines, [pa.py_buffer(bits), pa.py_buffer(values)]
        )
        for values, bits in zip([*dense, *ids], valid, strict=True)
    ]
    return pa.record_batch([pa.array(labels), *columns], names=CRITEO.names)
