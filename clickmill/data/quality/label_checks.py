"""How a day's labels differ from those of the days before: rates, values, hours and features."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low

import numpy as np

from clickmill.config.data import DataConfig
from clickmill.config.operations import ChecksConfig
from clickmill.data.quality.anomalies import SIGMAS, Symptom, Symptoms, feature_for
from clickmill.data.quality.profiles import LabelProfile, Profile, Profiles
from clickmill.labels.binary import label_value

#: A value is new if it is this many times as frequent as on any earlier day.
_NEW_VALUE = 20
#: A label with more values has new ones every day. Then only those above this share count, and
#: none if ``data.positive`` is a threshold.
_MOST_VALUES, _RARE_VALUE = 32, 0.01
_CHANCE_OF_VALUE = 1e-3
#: Missing clicks are looked for in each of these numbers of hours at a day's end.
_LAST_HOURS = (1, 2, 3, 4, 6, 8, 12)
#: Clicks are late if those hours lack this share of their clicks, and this share of the day's.
_LATE, _LATE_OF_DAY = 0.15, 0.02
#: In standard errors, for the main label and for the others, which may be many.
_LATE_SIGMAS, _LATE_SIGMAS_OF_OTHERS = 3.0, 4.0
#: The median size of a z-score that is still taken for pure chance. That of many is 0.67.
_USUAL_SCORE = 0.8
_FEWEST_CLICKS = 10
#: How far a feature's own AUC may move beyond chance, and how much more for twice the rows.
_STRENGTH_CHANGE, _PER_DOUBLING = 0.05, 0.03
#: The part of a day that has too few 1s, in words, with its rate and the expected rate.
Lateness = tuple[str, float, float]


def rate_symptoms(
    day: Profile, baseline: Profile, before: Profiles, limits: ChecksConfig, optional: Sequence[str]
) -> Symptoms:
    """Each label whose rate, or share of missing values, is past its limit."""
    main, *others = day.labels
    usual = baseline.clicks / baseline.rows, sum(each.rows for each in before)
    yield from _rate_change("its click rate", main, day.labels[main], *usual, limits)
    for name in others:
        days = [each for each in before if name in each.labels and any(each.labels[name].known)]
        if not days or name in limits.ignore_columns:
            continue
        known = sum(sum(each.labels[name].known) for each in days)
        share = sum(day.labels[name].known) / day.rows
        expected = known / sum(each.rows for each in days)
        has_moved = abs(share - expected) > limits.max_missing_change or not share
        is_far = has_moved and name not in optional
        if is_far and _is_beyond_chance(share, day.rows, expected, baseline.rows):
            text = (
                f"its label {name} is missing in {1 - share:.0%} of the rows, against the usual "
                f"{1 - expected:.0%} (checks.max_missing_change)"
            )
            yield Symptom(text, "missing", name)
        else:
            usual = sum(sum(each.labels[name].ones) for each in days) / known, known
            title = f"the rate of its label {name}"
            yield from _rate_change(title, name, day.labels[name], *usual, limits)


def value_symptoms(
    day: Profile, baseline: Profile, seen: Mapping[str, float], data: DataConfig
) -> Symptoms:
    """Values of the label that earlier days lacked. ``seen`` has each one's largest share."""
    positive = data.positive
    if not seen or (isinstance(positive, str) and len(seen) > _MOST_VALUES):
        return
    least = _RARE_VALUE if len(seen) > _MOST_VALUES else 0
    listed = {label_value(each, data.decimal) for each in positive or ()}
    # The chance that all rows of a value which the feed has always had fall on this day.
    odds = math.log(day.sampled / (day.sampled + baseline.sampled))
    new = [
        (value, share)
        for value, share in day.values.items()
        if share > max(_NEW_VALUE * seen.get(value, 0), least)
        and share * day.sampled * odds < math.log(_CHANCE_OF_VALUE)
        and (isinstance(positive, str) or label_value(value) not in listed)
    ]
    if new:
        values = ", ".join(repr(value[:40]) for value, _ in new[:3]) + (", …" if new[3:] else "")
        text = (
            f"in {sum(share for _, share in new):.1%} of its rows the label {data.label} has a "
            f"value that earlier days lacked: {values} (data.positive)"
        )
        yield Symptom(text, "value", data.label)


def late_symptoms(day: Profile, before: Profiles, on_time_days: Profiles) -> Symptoms:
    """Each label that seems to arrive late: it has too few 1s all day, or at the day's end.

    The day's end is compared with the ``on_time_days``, so that lateness never becomes usual.
    """
    for place, (name, label) in enumerate(day.labels.items()):
        earlier = [each.labels[name] for each in before if name in each.labels]
        on_time = [each.labels[name] for each in on_time_days if name in each.labels]
        sigmas = _LATE_SIGMAS_OF_OTHERS if place else _LATE_SIGMAS
        if found := _late_hours(label, on_time, sigmas) or _late_day(label, earlier, sigmas):
            where, rate, expected = found
            text = f"{name} is 1 in {rate:.2%} of the rows, where {expected:.2%} are expected"
            yield Symptom(f"{where}, {text}", "hours", name, expected - rate)


def strength_symptoms(day: Profile, before: Profiles, excused: set[str], sign: int) -> Symptoms:
    """Features that alone predict a label far better than on any earlier day, or with -1, worse."""
    for label, ours in day.labels.items():
        days = [each for each in before if label in each.labels]
        for name, strength in ours.strengths.items():
            known = [each for each in days if name in each.labels[label].strengths]
            if name in excused or name not in day.columns or not known:
                continue
            nearest = max(known, key=lambda each: sign * each.labels[label].strengths[name])
            theirs = nearest.labels[label]
            # An id's rate is learnt from other rows of the same day, so more rows make it stronger.
            doublings = max(sign * math.log2(ours.rarer_rows / theirs.rarer_rows), 0)
            allowance = 0 if day.columns[name].is_number else _PER_DOUBLING * doublings
            least = _STRENGTH_CHANGE + allowance
            least += 3 * math.sqrt((1 / ours.rarer_rows + 1 / theirs.rarer_rows) / 8)
            earlier = [each.labels[label].strengths[name] for each in known]
            if _has_moved(sign, strength, earlier, least):
                text = (
                    f"the feature {name} alone has an AUC of {strength:.3f} for {label}, against "
                    f"at {'most' if sign > 0 else 'least'} {theirs.strengths[name]:.3f} on the "
                    "days before"
                )
                change = abs(strength - median_low(earlier))
                yield Symptom(text, "strength", feature_for(name, label), change)


def _rate_change(
    title: str, name: str, label: LabelProfile, usual: float, usual_rows: int, limits: ChecksConfig
) -> Symptoms:
    rate, factor = label.rate, limits.max_click_rate_factor
    is_far = not usual / factor <= rate <= usual * factor
    if is_far and _is_beyond_chance(rate, sum(label.known), usual, usual_rows):
        text = f"{title} is {rate:.2%}, against the usual {usual:.2%}"
        yield Symptom(f"{text} (checks.max_click_rate_factor)", "rate", name, abs(rate - usual))


def _has_moved(sign: int, strength: float, earlier: Sequence[float], least: float) -> bool:
    """Whether a feature's AUC is ``least`` above the earlier days', or with -1, has gone."""
    if sign < 0:
        return min(earlier) - strength > least and strength - 0.5 < (min(earlier) - 0.5) / 3
    # A leak that grows a little each day shows only against the median day.
    middle, highest = median_low(earlier), max(earlier)
    has_crept = highest <= middle + least < strength and strength > highest + _STRENGTH_CHANGE / 3
    return has_crept or strength - highest > least


def _is_beyond_chance(rate: float, rows: int, usual: float, usual_rows: int) -> bool:
    """Whether two rates differ, by a likelihood-ratio test, which also suits a rare label."""
    pooled = (rate * rows + usual * usual_rows) / max(rows + usual_rows, 1)
    surprise = sum(
        count * own * math.log(own / common)
        for share, count in ((rate, rows), (usual, usual_rows))
        for own, common in ((share, pooled), (1 - share, 1 - pooled))
        if own > 0 and common > 0
    )
    return 2 * surprise > SIGMAS**2


def _late_hours(day: LabelProfile, earlier: list[LabelProfile], sigmas: float) -> Lateness | None:
    """The last hours that have too few 1s, if any."""
    # Real hours differ by more than chance. The earlier days show by how much.
    scores = [
        abs(score)
        for place, each in enumerate(earlier)
        for score, *_ in _day_ends(each, [*earlier[:place], *earlier[place + 1 :]])
    ]
    limit = sigmas * max(float(np.median(scores or [0])) / _USUAL_SCORE, 1)
    for score, hours, rows, ones, expected in sorted(_day_ends(day, earlier)):
        lacking = (expected - ones) / max(sum(day.ones), 1)
        # A small shortfall does little harm, and short stretches are many, so it needs more proof.
        is_real = score < -limit - (0.5 if lacking < 2 * _LATE_OF_DAY else 0)
        if is_real and lacking > _LATE_OF_DAY and ones < (1 - _LATE) * expected:
            return f"in about its last {hours} hour(s)", ones / rows, expected / rows
    return None


def _day_ends(
    day: LabelProfile, others: Sequence[LabelProfile]
) -> Iterator[tuple[float, int, int, int, float]]:
    """For each stretch at the day's end: its z-score, hours, rows, 1s and expected 1s.

    The expectation is the other days' rate in those hours, at the level of the rest of this day.
    """
    present = np.flatnonzero(day.known)
    for hours in _LAST_HOURS if others else ():
        parts = [_against(day, others, each) for each in (present[:-hours], present[-hours:])]
        if None in parts or 2 * hours > len(present) + 1:
            continue
        (_, head, usual_head, head_error), (rows, ones, usual, error) = parts  # type: ignore[misc]
        level = (head + ones) / (usual_head + usual)
        if level:
            score = (ones / usual - head / usual_head) / math.sqrt(level * (head_error + error))
            yield score, hours, rows, ones, usual * head / usual_head


def _late_day(day: LabelProfile, earlier: list[LabelProfile], sigmas: float) -> Lateness | None:
    """The same for a whole day. It must be below all earlier days, so a lasting drop passes."""
    hours = np.flatnonzero(day.known)
    parts = [part for each in earlier if (part := _against(each, earlier, hours))]
    if len(parts) < 2 or not (ours := _against(day, earlier, hours)):
        return None
    rows, ones, usual, error = ours
    lowest = min(theirs / expected for _, theirs, expected, _ in parts)
    if ones / usual < min(lowest * (1 - _LATE), lowest - sigmas * math.sqrt(error)):
        return "all through the day", ones / rows, usual / rows
    return None


def _against(
    day: LabelProfile, others: Sequence[LabelProfile], hours: np.ndarray
) -> tuple[int, int, float, float] | None:
    """In these hours: the day's rows, its 1s, those expected, and the variance of their ratio."""
    rows, ones = (int(np.take(each, hours).sum()) for each in (day.known, day.ones))
    their_rows = sum(int(np.take(each.known, hours).sum()) for each in others)
    their_ones = sum(int(np.take(each.ones, hours).sum()) for each in others)
    rate = their_ones / max(their_rows, 1)
    if min(rows * rate, their_ones) < _FEWEST_CLICKS or rate == 1:
        return None
    return rows, ones, rows * rate, (1 - rate) * (1 / (rows * rate) + 1 / their_ones)
