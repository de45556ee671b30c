"""A time has one value, or is refused, whatever its type, its spelling and its neighbours."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.scorer.times import Trait, read_times, stored_format, to_times, traits_of
from clickmill.scorer.values import BadValues, from_values

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MOMENT = datetime(2030, 2, 5, 0, 5, 55, tzinfo=UTC)
ZONES = ("UTC", "Asia/Shanghai", "America/Los_Angeles", "Asia/Kolkata")
ZONED = (Trait.OFFSET, Trait.HOUR, Trait.MINUTE, Trait.MODERN)
SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
#: Enough other values of each spelling for Arrow to parse them, and not Python.
CROWD = [
    spell(MOMENT + timedelta(days=n, seconds=n))
    for n in range(70)
    for spell in (
        *(datetime.isoformat, "{:%Y-%m-%d %H:%M:%S -0800}".format),
        *(lambda m: f"{m.timestamp():.0f}", lambda m: f"{m.timestamp():.3f}"),
    )
]


def micros(moment):
    return (moment - EPOCH) // timedelta(microseconds=1)


def outcome(column, *arguments, **named):
    """The first row's instant, or None if it is refused."""
    try:
        return int(to_times(column, *arguments, **named)[0])
    except BadValues as bad:
        refused = [*bad.reasons]
    assert refused == [0]
    return None


def exact_texts(moment, zone):
    """Every usual spelling of an instant, by Python's own formatting."""
    there, us = moment.astimezone(ZoneInfo(zone)), micros(moment)
    wall, utc = f"{there:%Y-%m-%d %H:%M:%S.%f}", f"{moment:%Y-%m-%d %H:%M:%S.%f}"
    offset, colon = f"{there:%z}", there.isoformat()[-6:]
    yield from (there.isoformat(), f"{wall}{offset}", f"{wall} {offset}", f"{wall} {colon}")
    yield from (f"{wall} GMT{colon}", f"{wall} UTC{offset}", f"{wall}{colon}".replace(".", ","))
    yield from (f"{wall} {offset} {there:%Z}", f"{there.isoformat()}[{zone}]")
    yield from (f"{wall}000{colon}", f"{there:%Y%m%dT%H%M%S.%f%z}")
    yield from (f"{utc}{end}" for end in ("Z", "z", " Z", " UTC", " GMT", "+00", " +0000 UTC"))
    if offset.endswith("00"):
        yield from (f"{wall}{offset[:3]}", f"{wall} GMT{int(offset[:3]):+}")
    if "/" in zone and not there.fold:
        yield f"{wall} {zone}"
    yield from (f"{us}", f"{us}000", f" {us}.0 ", f"{Decimal(us) / 10**6:.6f}")
    if not moment.microsecond:
        yield from (f"{us // 10**6}", f"{us // 1000}", f"{us // 10**6},0", f"{us / 10**6:.9E}")


def exact_arrays(moment, zone):
    us = micros(moment)
    yield from (pa.array([moment], pa.timestamp(unit, zone)) for unit in ("us", "ns"))
    yield from (pa.array([number]) for number in (us, us * 1000, float(us), us / 10**6))
    yield pa.array([Decimal(us) / 1000], pa.decimal128(38, 9))
    yield pa.array([moment.isoformat().encode()])
    yield pa.array([moment.isoformat()]).dictionary_encode()


moments = st.datetimes(datetime(1990, 1, 2), datetime(2037, 12, 30), timezones=st.just(UTC))


@SEEDED
@given(moments | moments.map(lambda m: m.replace(microsecond=0)), *[st.sampled_from(ZONES)] * 2)
def test_every_whole_spelling_gives_the_instant_alone_and_in_a_crowd(moment, written_in, zone):
    for text in exact_texts(moment, written_in):
        for column in ([text], [text, *CROWD]):
            assert outcome(pa.array(column), None, zone, traits=ZONED) == micros(moment), text
    for column in exact_arrays(moment, written_in):
        assert outcome(column, None, zone, traits=ZONED) == micros(moment), column.type


@SEEDED
@given(moments, st.sampled_from(ZONES))
def test_every_damaged_spelling_is_refused_alone_and_in_a_crowd(moment, zone):
    us, wall = micros(moment), moment.replace(tzinfo=None)
    texts = [
        f"{wall}",
        wall.isoformat(),
        f"{moment.date()}",
        f"{wall} CST",
        f"{moment.date()}+08:00",
    ]
    texts += [f"{us / 1000:.5E}", f"{us / 10**6:g}", f"{us / 10**6:e}", f"{us / 1000:.2E}"]
    texts += [f"{us / 1000:.5E}".replace(".", ","), "0", "-1", hex(us // 10**6), f"{us // 10**7}"]
    texts += [f"{EPOCH + timedelta(microseconds=us // 1000)}", "9999-12-31T23:59:59Z"]
    for text in texts:
        for column in ([text], [text, *CROWD]):
            assert outcome(pa.array(column), None, zone, traits=ZONED) is None, text
    wrong_units = [(us // 1000, "ns"), (us // 10**6, "ms"), (us, "s"), (us, "ms"), (-1, "us")]
    arrays = [pa.array([n]).cast(pa.timestamp(unit, "UTC")) for n, unit in wrong_units]
    arrays += [pa.array([wall]), pa.array([moment.date()]), pa.array([moment.date()], pa.date64())]
    for column in arrays:
        assert outcome(column, None, zone, required=False, traits=ZONED) is None, column.type


@settings(SEEDED, max_examples=300)
@given(st.data(), st.sampled_from(ZONES), st.sampled_from([None, "UTC", "s", "ms"]))
def test_a_mistyped_time_has_the_same_outcome_alone_and_in_a_crowd(data, zone, time_format):
    texts = [*exact_texts(MOMENT, "Asia/Shanghai"), "2030-03-10 02:30:00", "2030-02-28"]
    text = data.draw(st.sampled_from(texts))
    at = data.draw(st.integers(0, len(text)))
    text = text[:at] + data.draw(st.text("0139+-:.EZT ", max_size=1)) + text[at + 1 :]
    crowd = [f"{2030 + n}-01-01{end}" for n in range(66) for end in ("", " 10:00", "T10:00Z")]
    crowd += [each for each in CROWD if time_format != "ms" or "-" in each]
    alone, beside = (pa.array(column) for column in ([text], [text, *crowd]))
    assert outcome(alone, time_format, zone) == outcome(beside, time_format, zone), text


@pytest.mark.parametrize("wall", [datetime(2030, 3, 10, 2, 30), datetime(2030, 11, 3, 1, 30)])
def test_an_hour_that_the_clock_skips_or_repeats_is_the_same_in_every_type(wall):
    zone = "America/New_York"
    found = {outcome(pa.array([wall]), None, zone), outcome(pa.array([f"{wall}"]), None, zone)}
    found.add(outcome(pa.array([f"{wall:%d.%m.%Y %H:%M}"]), "%d.%m.%Y %H:%M", zone))
    utc = datetime(2030, 3, 10, 7) if wall.month == 3 else datetime(2030, 11, 3, 5, 30)
    assert found == {micros(utc.replace(tzinfo=UTC))}


@pytest.mark.parametrize(
    ("time_format", "text"),
    [
        ("UTC", "2030-02-05 00:05:55"),
        ("local", "2030-02-05 08:05:55"),
        ("%d/%m/%Y %H:%M:%S UTC", "05/02/2030 00:05:55"),
        ("%d/%m/%Y %H:%M:%S UTC", "05/02/2030 00:05:55 UTC"),
        ("%d/%m/%Y %H:%M:%S local", "05/02/2030 08:05:55"),
        ("%Y-%m-%dT%H:%M:%SZ", "2030-02-05T00:05:55Z"),
        ("%a, %d %b %Y %H:%M:%S %Z", "Tue, 05 Feb 2030 00:05:55 GMT"),
        ("%d/%b/%Y:%H:%M:%S %z", "04/Feb/2030:16:05:55 -0800"),
        ("%Y%m%d%H%M%S UTC", 20300205000555.0),
    ],
)
def test_a_format_says_where_a_time_without_an_offset_is(time_format, text):
    assert outcome(pa.array([text]), time_format, "Asia/Shanghai", traits=ZONED) == micros(MOMENT)


def test_the_shortest_text_of_a_float_is_read_down_to_eight_digits():
    assert outcome(pa.array(["1.8964801e+12"])) == 1_896_480_100 * 10**6
    assert outcome(from_values([1.89648e18, "2030-02-05"], False)) == 1_896_480_000 * 10**6


def test_a_stored_model_without_traits_keeps_the_hours_that_it_learnt():
    clock = {"format": "%Y-%m-%dT%H:%M:%SZ", "timezone": "Asia/Shanghai"}
    text = pa.array(["2030-02-05T08:05:55Z"])
    assert outcome(text, stored_format(clock), "Asia/Shanghai") == micros(MOMENT)
    assert stored_format(clock | {"traits": []}) == clock["format"]


def test_a_clock_that_begins_with_the_log_needs_a_unit_and_a_model_that_knows_it():
    for column in (pa.array([3600]), pa.array([EPOCH + timedelta(hours=1)])):
        assert outcome(column) is None
        assert outcome(column, "s") == outcome(column, "s", traits=[Trait.EARLY]) == 3600 * 10**6
        assert outcome(column, "s", traits=[Trait.MODERN]) is None


@pytest.mark.parametrize(
    ("value", "zone", "traits"),
    [
        (MOMENT, "UTC", {"hour", "minute"}),
        (MOMENT, "Asia/Shanghai", {"offset", "hour", "minute"}),
        (micros(MOMENT), "Asia/Shanghai", {"offset", "hour", "minute"}),
        (f"{MOMENT.astimezone(timezone(timedelta(hours=8)))}", "UTC", {"offset", "hour", "minute"}),
        ("2030-02-05 07:00", "Asia/Shanghai", {"no offset", "hour"}),
        ("2030-02-05 00:00:00", "Asia/Shanghai", {"no offset"}),
        (date(2030, 2, 5), "Asia/Shanghai", {"no offset", "date"}),
    ],
)
def test_the_traits_of_training_times(value, zone, traits):
    times, forms = read_times(pa.array([value]), None, zone, True, ())
    assert traits_of(times, forms, None, zone) == {"modern", *traits}


def test_missing_times_are_minus_one_unless_they_are_required():
    for column in (
        pa.array(["", "NaT", None, "\\N", "\\\\N", "NA"]),
        pa.array([np.nan]),
        pa.nulls(1, pa.date32()),
    ):
        assert {*to_times(column, required=False, traits=ZONED)} == {-1}
        with pytest.raises(BadValues, match="the time is missing"):
            to_times(column)
