"""``clickmill init``: writing a commented recipe from a sample of a log's rows."""

from dataclasses import dataclass

import numpy as np

from clickmill.config.data import DataConfig
from clickmill.config.file_form import FORM_KEYS
from clickmill.core import urls
from clickmill.data.files.listing import fixed_folder
from clickmill.data.init.label import find_label
from clickmill.data.init.proposal import propose_for_criteo, propose_for_own_columns
from clickmill.data.init.raw_sample import take_sample
from clickmill.data.init.recipe_text import decisions, recipe_text
from clickmill.data.sources.discovery import expand

#: The keys that ``--set`` may give, besides those of the file format and the label.
TIME_KEYS = ("time", "time_format", "timezone")


@dataclass(frozen=True)
class Draft:
    """A proposed recipe's text, and what its user should check."""

    text: str
    warnings: list[str]
    #: For each column: its name, its use, and the reason.
    decisions: list[tuple[str, str, str]]


def draft_recipe(pattern: str, folder: str, config: DataConfig) -> Draft:
    """Propose a recipe to be saved in ``folder``. ``config`` holds what the user has set."""
    pattern = urls.conceal([pattern])[0]
    sample = take_sample(expand([pattern]), config)
    given = config.model_dump(exclude_unset=True)
    settings = {key: value for key, value in sample.settings.items() if value}
    kept = (*FORM_KEYS, "list_separator", "positive", "timezone")
    settings |= {key: given[key] for key in kept if key in given}

    if sample.is_criteo and not config.time:
        proposal = propose_for_criteo(sample, config.label, settings, pattern)
    else:
        label = find_label(sample.columns, given.get("label"), pattern)
        unlabelled = [file for file, columns in sample.files.items() if label not in columns]
        sample = sample.of_files_with(label)
        proposal = propose_for_own_columns(sample, label, config, settings, pattern)
        if unlabelled:
            # Keep the folders, because files in other partitions may have the same name.
            root = f"{fixed_folder(pattern)}/"
            proposal.settings["exclude"] = [file.removeprefix(root) for file in unlabelled]
            listed = ", ".join(proposal.settings["exclude"])
            proposal.warnings.append(f"data.exclude leaves out {listed}, for lack of {label}.")
    if sample.settings:
        headless = f"{pattern} seems to have no header, so its columns are numbered."
        proposal.warnings.insert(0, headless)
    # With three or more files, their starts alone are a fair sample of the log.
    if sample.unfinished and len(sample.files) < 3:
        proposal.warnings.append(
            f"Only the start of {sample.unfinished[0]} was read, as it is long."
        )
    if bad := np.count_nonzero(proposal.labels < 0):
        proposal.warnings.append(
            f"{bad:,} of the sample's rows have no label. A run stops at the first such row, "
            "unless data.max_bad_rows allows for them."
        )

    text = recipe_text(proposal, sample, pattern, folder)
    return Draft(text, proposal.warnings, [*decisions(proposal)])
