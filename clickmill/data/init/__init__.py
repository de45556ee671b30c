"""``clickmill init``: writing a commented recipe from a sample of a log's rows."""

from dataclasses import dataclass

import numpy as np

from clickmill.config.data import FORM_KEYS, DataConfig
from clickmill.core import urls
from clickmill.data.files.listing import fixed_folder
from clickmill.data.init.label import find_label
from clickmill.data.init.proposal import of_criteo, of_own_columns
from clickmill.data.init.raw_sample import take_sample
from clickmill.data.init.recipe_text import decisions, recipe_text
from clickmill.data.sources.discovery import expand

#: What ``--set`` may settle, besides a file's form and its label.
TIME_KEYS = ("time", "time_format", "timezone")


@dataclass(frozen=True)
class Draft:
    """A recipe's text, and what its user should check."""

    text: str
    warnings: list[str]
    #: For each column: its name, its use, and the reason.
    decisions: list[tuple[str, str, str]]


def draft_recipe(pattern: str, folder: str, config: DataConfig) -> Draft:
    """``folder`` is where the recipe will lie, and ``config`` what the user has settled."""
    pattern = urls.conceal([pattern])[0]
    sample = take_sample(expand([pattern]), config)
    given = config.model_dump(exclude_unset=True)
    settings = {key: value for key, value in sample.settings.items() if value}
    kept = (*FORM_KEYS, "list_separator", "positive", "timezone")
    settings |= {key: given[key] for key in kept if key in given}

    if sample.is_criteo and not config.time:
        found = of_criteo(sample, config.label, settings, pattern)
    else:
        label = find_label(sample.columns, given.get("label"), pattern)
        unlabelled = [file for file, own in sample.files.items() if label not in own]
        sample = sample.of_files_with(label)
        found = of_own_columns(sample, label, config, settings, pattern)
        if unlabelled:
            # With its folders, as a part of every other partition may have the same name.
            root = f"{fixed_folder(pattern)}/"
            found.settings["exclude"] = [file.removeprefix(root) for file in unlabelled]
            listed = ", ".join(found.settings["exclude"])
            found.warnings.append(f"data.exclude leaves out {listed}, for lack of {label}.")
    if sample.settings:
        found.warnings.insert(0, f"{pattern} seems to have no header, so its columns are numbered.")
    # Many files stand for the log even if only their starts do for them.
    if sample.unfinished and len(sample.files) < 3:
        found.warnings.append(f"Only the start of {sample.unfinished[0]} was read, as it is long.")
    if bad := np.count_nonzero(found.labels < 0):
        found.warnings.append(
            f"{bad:,} of the sample's rows have no label. A run stops at the first such row, "
            "unless data.max_bad_rows allows for them."
        )

    return Draft(recipe_text(found, sample, pattern, folder), found.warnings, [*decisions(found)])
