"""Searching each row's range for 4-bit codes.

With 16 levels, the range from the lowest to the highest value is seldom the best one.
"""

import numba
import numpy as np

# The shares of the full range that each trial cuts off at its low and its high end.
_CUTS = np.array([-0.015, 0, 0.015, 0.03, 0.05, 0.075, 0.11, 0.16], np.float32)
_LOW_CUTS, _HIGH_CUTS = np.repeat(_CUTS, len(_CUTS)), np.tile(_CUTS, len(_CUTS))
_ZERO, _ONE, _TOP = np.float32(0), np.float32(1), np.float32(15)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def search_ranges(weight: np.ndarray) -> np.ndarray:
    """Each row's step and lowest value: the best of a grid, refined by least squares."""
    ranges = np.empty((len(weight), 2), np.float32)
    trials = len(_LOW_CUTS)
    lows, steps = np.empty(trials, np.float32), np.empty(trials, np.float32)
    per_step, errors = np.empty(trials, np.float32), np.empty(trials, np.float32)
    for number in range(len(weight)):
        row = weight[number]
        low = row.min()
        span = row.max() - low
        if span < 1e-30:
            ranges[number] = _ZERO, low
            continue
        for trial in range(trials):
            lows[trial] = low + span * _LOW_CUTS[trial]
            steps[trial] = span * (_ONE - _LOW_CUTS[trial] - _HIGH_CUTS[trial]) / _TOP
            per_step[trial], errors[trial] = _ONE / steps[trial], _ZERO
        # Trials are the inner loop, so it vectorises without reordering any sum, and every CPU
        # finds the same range.
        for value in row:
            for trial in range(trials):
                above = value - lows[trial]
                gap = above - min(max(np.rint(above * per_step[trial]), _ZERO), _TOP) * steps[trial]
                errors[trial] += gap * gap
        best = errors.argmin()
        ranges[number] = _refit(row, steps[best], lows[best])
    return ranges


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _refit(row: np.ndarray, step: float, low: float) -> tuple[float, float]:
    """The line through the values against their codes."""
    codes = squares = values = products = 0.0
    for value in row:
        code = min(max(np.rint((value - low) / step), 0.0), 15.0)
        codes, squares = codes + code, squares + code * code
        values, products = values + value, products + code * value
    slope = (len(row) * products - codes * values) / (len(row) * squares - codes * codes)
    return slope, (values - slope * codes) / len(row)
