"""A single pass over clean Criteo text. It stops at any line that it is not sure about."""

import numba
import numpy as np

_NEWLINE, _RETURN, _MINUS, _POINT, _ZERO, _ONE, _NINE = b"\n\r-.019"
_EXACT_DIGITS = 15  # A float64 holds this many, so the result is what float() would give.
_HEX = np.array(
    [int(chr(byte), 16) if byte in b"0123456789abcdefABCDEF" else -1 for byte in range(256)],
    dtype=np.int64,
)
_STEP = np.uint64(1)  # Unsigned positions spare Numba's check for a negative index.


@numba.njit(nogil=True, cache=True)
def count_lines(text: np.ndarray) -> int:
    lines = 0
    for byte in text:
        lines += byte == _NEWLINE
    return lines


@numba.njit(nogil=True, cache=True, error_model="numpy")
def parse_clean_lines(
    text: np.ndarray,
    separator: int,
    labelled: bool,
    labels: np.ndarray,
    dense: np.ndarray,
    ids: np.ndarray,
    present: np.ndarray,
) -> bool:
    """Fill the column-major arrays and say whether every line was clean.

    ``text`` must end with a newline, which is what stops every scan inside a line.
    """
    size = np.uint64(len(text))
    start = row = 0
    while start < len(text):
        at = np.uint64(start)
        if labelled:
            if (text[at] != _ZERO and text[at] != _ONE) or text[at + _STEP] != separator:
                return False
            labels[row] = text[at] - _ZERO
            at += np.uint64(2)

        for column in range(dense.shape[0]):
            if text[at] == separator:
                dense[column, row] = np.nan
                at += _STEP
                continue
            divisor = 1.0
            if text[at] == _MINUS:
                divisor = -1.0
                at += _STEP
            whole = digits = 0
            while _ZERO <= text[at] <= _NINE:
                whole = whole * 10 + (text[at] - _ZERO)
                digits += 1
                at += _STEP
            if text[at] == _POINT:
                at += _STEP
                while _ZERO <= text[at] <= _NINE:
                    whole = whole * 10 + (text[at] - _ZERO)
                    divisor *= 10.0
                    digits += 1
                    at += _STEP
            if text[at] != separator or not 0 < digits <= _EXACT_DIGITS:
                return False
            dense[column, row] = whole / divisor
            at += _STEP

        for column in range(ids.shape[0]):
            value = 0
            found = text[at] > _RETURN and text[at] != separator
            if found:
                if at + np.uint64(8) >= size:
                    return False
                for digit in range(8):
                    value |= _HEX[text[at + np.uint64(digit)]] << (28 - 4 * digit)
                if value < 0:
                    return False
                at += np.uint64(8)
            ids[column, row] = value
            present[column, row] = found
            last = column == ids.shape[0] - 1
            if last and text[at] == _RETURN:
                at += _STEP
            if text[at] != (_NEWLINE if last else separator):
                return False
            at += _STEP

        start = np.int64(at)  # type: ignore[assignment]
        row += 1
    return True
