"""The settings that the user gives ``init``: all that its own messages and its trial advise."""

from collections.abc import Sequence

from clickmill.config.data import DataConfig
from clickmill.config.file_form import FileForm
from clickmill.config.operations import ChecksConfig
from clickmill.config.recipe import parse_recipe, read_values
from clickmill.core.errors import UserError

_DATA_KEYS = (
    *(key for key in FileForm.model_fields if key != "id_column"),
    *("time", "time_format", "timezone", "weight", "exclude", "last_days", "label_delay_hours"),
    *("split", "val_fraction", "test_fraction"),
)


def given_settings(settings: Sequence[str], label: str | None) -> tuple[DataConfig, ChecksConfig]:
    """Validate the ``--set`` options and ``--label``."""
    allowed = [f"data.{key}" for key in _DATA_KEYS]
    for key in (setting.partition("=")[0].strip() for setting in settings):
        if key not in allowed and not key.startswith("checks."):
            raise UserError(f"--set {key}: init takes only checks.*, {', '.join(allowed)}.")
    values = read_values(settings=settings)
    data = values.setdefault("data", {})
    data |= {"label": label} if label else {}
    # These describe columns that are yet to be chosen, which a whole recipe would have to name.
    early = {key: data.pop(key) for key in ("time_format", "optional_columns") if key in data}
    columns = early.get("optional_columns", [])
    parse_recipe({"data": early | {"time": "\0", "categories": columns}}, "the settings")
    recipe = parse_recipe(values, "the settings")
    return recipe.data.model_copy(update=early), recipe.checks
