"""A piece's event times and calendar features, as shards hold them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.schema.columns import Clock
from clickmill.scorer.time_text import PLAUSIBLE_SECONDS, Form, TimeFormat, read_text
from clickmill.scorer.times import needed_traits, read_times, refuse_midnights, to_calendar
from clickmill.scorer.values import BadValues, LazyReasons, decoded, with_nulls

#: A parsed piece's column of the form that each time was written in. Shards leave it out.
FORMS = "form(time)"
_YEAR_1971 = 365 * 86_400 * 10**6


def time_columns(
    table: pa.Table, clock: Clock, training: bool, bounds: tuple[int, int] | None
) -> dict[str, pa.Array]:
    """The time column and the calendar features. Scoring needs times only for those."""
    if not (training or clock.calendar or clock.column in table.column_names):
        return {clock.column: pa.nulls(table.num_rows, pa.int64())}
    if clock.column not in table.column_names:
        raise ValueError("the file has no such column. Correct the recipe's time, or the file")
    traits = needed_traits(clock.traits, clock.calendar)
    times, forms = read_times(table[clock.column], clock.format, clock.timezone, training, traits)
    refuse_midnights(table[clock.column], times, clock.timezone, traits)
    if bounds:
        _refuse_outliers(times, *bounds)
    found = {clock.column: with_nulls(times, times >= 0), FORMS: pa.array(forms)}
    for name, part in clock.features.items():
        found[name] = with_nulls(to_calendar(times, part, clock.timezone), times >= 0)
    return found


def side_time_columns(table: pa.Table, clock: Clock) -> dict[str, pa.Array]:
    """The time since which each row of a side table holds. It may be of any earlier year."""
    try:
        return time_columns(table, clock, True, None)
    except BadValues as bad:
        rows, reasons = np.fromiter(bad.reasons, np.int64), bad.reasons
    column = decoded(table[clock.column])
    text = column.take(rows).cast(pa.large_string())
    spelling = TimeFormat.of(None if pa.types.is_temporal(column.type) else clock.format)
    old, old_forms = read_text(text, spelling)
    is_zero = pc.equal(text, "0").fill_null(False).to_numpy(zero_copy_only=False)
    # A time that was written in too fine a unit lies in 1970, and would precede every event.
    is_old = (old_forms < Form.ABSENT) & (old < PLAUSIBLE_SECONDS[0] * 10**6)
    is_old &= (old <= 0) | (old >= _YEAR_1971)
    if len(wrong := rows[~(is_old | is_zero)]):
        raise BadValues(LazyReasons(wrong, reasons.__getitem__))
    others = np.delete(np.arange(len(column)), rows)
    times, forms = np.zeros(len(column), np.int64), np.full(len(column), Form.UTC, np.int8)
    times[rows] = np.where(is_zero, 0, old)
    times[others], forms[others] = read_times(
        column.take(others), clock.format, clock.timezone, True, ()
    )
    return {clock.column: pa.array(times), FORMS: pa.array(forms)}


def _refuse_outliers(times: np.ndarray, since: int, until: int) -> None:
    def reason(row: int) -> str:
        moment = np.datetime_as_string(times[row].astype("datetime64[us]"), "m", "UTC")
        side = "before" if times[row] < since else "after"
        return f"the time {moment} lies far {side} the days of the other rows"

    if len(rows := np.flatnonzero((times < since) | (times >= until))):
        raise BadValues(LazyReasons(rows, reason))
