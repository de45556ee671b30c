"""A piece's event times and calendar features, as shards hold them."""

import numpy as np
import pyarrow as pa

from clickmill.schema.columns import Clock
from clickmill.scorer.times import needed_traits, read_times, refuse_midnights, to_calendar
from clickmill.scorer.values import BadValues, LazyReasons, with_nulls

#: A parsed piece's column of the form that each time was written in. Shards leave it out.
FORMS = "form(time)"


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


def _refuse_outliers(times: np.ndarray, since: int, until: int) -> None:
    def reason(row: int) -> str:
        moment = np.datetime_as_string(times[row].astype("datetime64[us]"), "m", "UTC")
        side = "before" if times[row] < since else "after"
        return f"the time {moment} lies far {side} the days of the other rows"

    if len(rows := np.flatnonzero((times < since) | (times >= until))):
        raise BadValues(LazyReasons(rows, reason))
