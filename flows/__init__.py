"""Prefect flows and deployments. Their parameters are here, where `--help` needs no Prefect."""

from typing import Literal, get_args

from clickmill.core.errors import UserError

Stage = Literal["preprocess", "features", "train", "evaluate", "quantize", "export"]
Redo = Literal["nothing", Stage]
Until = Literal[Stage, "register"]


def check_choices(promote: bool, redo: Redo, until: Until) -> None:
    """Refuse parameters that contradict each other."""
    order = ["nothing", *get_args(Until)]
    if order.index(redo) > order.index(until):
        raise UserError(f"The run would stop after {until}, before it could redo {redo}.")
    if promote and until != "register":
        raise UserError(f"A run that stops after {until} has no version to promote.")
