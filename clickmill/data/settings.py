"""``--set`` for the commands that read files without a recipe."""

from collections.abc import Sequence
from typing import Any

from clickmill.data.config import FORM_KEYS
from clickmill.errors import UserError
from clickmill.recipe import load_recipe


def form_settings(settings: Sequence[str], *others: str) -> dict[str, Any]:
    """The values of ``[data]`` that are given. Only those on a file's form, and ``others``."""
    allowed = [f"data.{key}" for key in (*FORM_KEYS, "list_separator", "label", *others)]
    for setting in settings:
        if (key := setting.partition("=")[0].strip()) not in allowed:
            raise UserError(f"--set {key}: this command takes only {', '.join(allowed)}.")
    return load_recipe(None, (), settings).data.model_dump(exclude_unset=True)
