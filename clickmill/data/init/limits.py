"""Fitting ``[checks]`` to a log whose days the default limits would take for broken ones."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from statistics import median_low
from typing import Any

from clickmill.config.data import DataConfig
from clickmill.config.operations import ChecksConfig
from clickmill.core.errors import UserError
from clickmill.data.init import names
from clickmill.data.quality.anomalies import PARTIAL_TURNOVER, SIGMAS, Symptom, shift
from clickmill.data.quality.checked_days import CheckedDay
from clickmill.data.quality.day_checks import BASELINE_DAYS, DayChecks, History
from clickmill.data.quality.profiles import Profile

#: A symptom on this many days is the feed's nature. One fault shows on two: as it comes and goes.
_RECURRING = 3
#: Ids that are hashed or spelt anew lose all their rows. Those that age lose fewer.
_ALL_IDS = 0.99
#: With fewer users than this, by their shares of the rows, a day is whoever happened to come.
_MANY_USERS = 100

Odd = dict[CheckedDay, list[Symptom]]


def settle(
    profiles: dict[CheckedDay, Profile], limits: ChecksConfig, data: DataConfig
) -> tuple[ChecksConfig, dict[str, str]]:
    """Loosen the limits that the feed keeps passing, and accept the days of single changes.

    Returns the reason for each changed key too. Raises if a recent day does look broken.
    """
    days, by_chance = [*profiles], _of_few_users(profiles, limits.ignore_columns)

    def is_harmless(day: CheckedDay, symptoms: list[Symptom]) -> bool:
        return all(_is_harmless(s, day, profiles, by_chance.get(day, 0)) for s in symptoms)

    accepted: Odd = {}
    reasons: dict[str, str] = {}
    while True:
        accept = [*limits.accept, *(day.name for day in accepted)]
        tried = limits.model_copy(update={"accept": accept})
        (checks := DayChecks(profiles, History(), tried, data)).run()
        held = checks.days_with("leak", "lost signal", "late labels")
        odd = checks.days_with("broken day")
        odd |= {day: own for day, own in held.items() if is_harmless(day, own)}
        if not odd:
            break
        first = min(odd, key=days.index)
        accepted[first] = odd[first]
        if looser := next(_looser(limits, accepted, odd, days), None):
            key, value, reasons[key] = looser
            limits, accepted = limits.model_copy(update={key: value}), {}
    for day, symptoms in accepted.items():
        listed = "; ".join(symptom.text for symptom in symptoms[:3])
        if day in days[-BASELINE_DAYS:] and not is_harmless(day, symptoms):
            ids = [*limits.ignore_columns, *(s.name for s in symptoms if s.measure == "ids")]
            daily = f" If ids change every day, --set 'checks.ignore_columns={json.dumps(ids)}'."
            raise UserError(
                f"{day.place} looks broken: {listed}. Repair it or leave it out. If the change is "
                f"real, give --set 'checks.accept={json.dumps(accept)}'."
                + (daily if ids != limits.ignore_columns else "")
            )
        reasons.setdefault("accept", f"{day.name} is unlike the days before it: {listed}")
    return tried, reasons


def _looser(
    limits: ChecksConfig, accepted: Odd, odd: Odd, days: list[CheckedDay]
) -> Iterator[tuple[str, Any, str]]:
    """Yield a key of ``[checks]``, a looser value and the reason, for each recurring symptom."""
    small = [day.rows for day, own in (odd | accepted).items() if own[0].measure == "rows"]
    if len(small) > 1:
        share = min(small) / max(day.rows for day in days) / 2
        yield "min_rows_share", float(f"{share:.1g}"), f"{len(small):,} days have few rows"
    symptoms = [(days.index(day), each) for day, own in accepted.items() for each in own]
    for _, each in symptoms:
        places = [n for n, s in symptoms if (s.measure, s.name) == (each.measure, each.name)]
        recurs = len(places) >= _RECURRING
        if each.measure == "ids" and len(places) > 1:
            are_apart = max(places) - min(places) > 1
            recurs |= (each.distance < _ALL_IDS and are_apart) or len(places) == len(days) - 1
        if recurs and each.measure == "rate":
            factor = 2 * limits.max_click_rate_factor
            yield "max_click_rate_factor", factor, "the click rate often swings"
        elif recurs and each.measure in ("missing", "shift", "ids"):
            ignored = [*limits.ignore_columns, each.name]
            yield "ignore_columns", ignored, f"the values of {', '.join(ignored)} keep changing"


def _of_few_users(
    profiles: Mapping[CheckedDay, Profile], drifting: list[str]
) -> dict[CheckedDay, float]:
    """The days that a few changing users fill, each with the most that chance moves a share."""
    days = [*profiles]
    found: dict[CheckedDay, float] = {}
    for name in (name for name, own in profiles[days[0]].columns.items() if not own.is_number):
        columns = [profile.columns[name] for profile in profiles.values()]
        moves = [max(shift(a, b) or 0, shift(b, a) or 0) for a, b in pairwise(columns)]
        turns_over = moves[1:] and median_low(moves) > PARTIAL_TURNOVER and name not in drifting
        if not (names.is_person(name) or turns_over):
            continue
        # One over the number of users, if they all had equally many rows.
        shares = [sum(share**2 for share in column.shares.values()) for column in columns]
        for place, day in enumerate(days[1:]):
            is_changing = max(moves[max(place - BASELINE_DAYS, 0) : place + 1]) > PARTIAL_TURNOVER
            if is_changing and (both := shares[place] + shares[place + 1]) > 2 / _MANY_USERS:
                found[day] = max(SIGMAS * 0.5 * math.sqrt(both), found.get(day, 0))
    return found


def _is_harmless(
    symptom: Symptom, day: CheckedDay, profiles: Mapping[CheckedDay, Profile], by_chance: float
) -> bool:
    """Whether it is only a small day, or a change that the day's few users can explain."""
    if symptom.measure == "missing":  # No user lacks a value that all others have.
        others = (profile for each, profile in profiles.items() if each is not day)
        if not any(other.columns[symptom.name].missing for other in others):
            return False
    if symptom.measure == "rate" and not profiles[day].clicks and by_chance < SIGMAS / 2:
        return False
    return symptom.measure == "rows" or symptom.distance < by_chance
