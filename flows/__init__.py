"""Prefect flows and deployments. Their parameter types are here, so `--help` needs no Prefect."""

from datetime import date
from typing import Literal, get_args

from clickmill.core.errors import UserError
from clickmill.core.stage_names import StageName

Redo = Literal["nothing", StageName]
Until = Literal[StageName, "register"]


def check_choices(promote: bool, redo: Redo, until: Until) -> None:
    """Refuse parameters that contradict each other."""
    order = ["nothing", *get_args(Until)]
    if redo not in order[:-1] or until not in get_args(Until):
        raise UserError(f"redo and until each name a stage: {', '.join(order[1:])}.")
    if not isinstance(promote, bool):
        raise UserError("promote must be true or false.")
    if order.index(redo) > order.index(until):
        raise UserError(f"The run would stop after {until}, before it could redo {redo}.")
    if promote and until != "register":
        raise UserError(f"A run that stops after {until} has no version to promote.")


def parse_day(name: str, day: date | str) -> date:
    """Parse a date from the flag or form field called ``name``."""
    if not day:
        raise UserError(f"{name} is missing. Give a day, such as 2030-02-01.")
    try:
        return date.fromisoformat(str(day))
    except ValueError:
        raise UserError(f"{name} {day} is no day. Write it as 2030-02-01.") from None
