"""Evaluating a stored checkpoint on other files than those of its run."""

from collections.abc import Sequence
from typing import Any

from clickmill.checkpoints.reading import Checkpoint, load_model
from clickmill.data.config import INHERITED_KEYS, DataConfig
from clickmill.data.schema import Schema
from clickmill.data.settings import form_settings
from clickmill.errors import UserError
from clickmill.evaluation.metrics import ScoreCounts
from clickmill.evaluation.scoring import scores_of
from clickmill.events import Events
from clickmill.scoring.streaming import reading_config, scored_batches


def evaluate_files(
    folder: str, files: Sequence[str], events: Events, settings: Sequence[str] = ()
) -> dict[str, Any]:
    """The checkpoint's metrics on every row of the files. ``settings`` describe those."""
    checkpoint = Checkpoint.open(folder)
    config = reading_for(checkpoint, form_settings(settings, "logged_negatives"))
    warn_of_learnt(checkpoint, files, events)
    counts, score = ScoreCounts(1 / config.logged_negatives), scores_of(load_model(checkpoint))
    for scored in scored_batches(score, files, config, events, labelled=True):
        counts.add(scored.labels, scored.probabilities)
    if not (metrics := counts.metrics())["rows"]:
        raise UserError(f"There are no rows in {files[0]}. Give files of labelled rows.")
    return metrics


def reading_for(checkpoint: Checkpoint, given: dict[str, Any]) -> DataConfig:
    trained = checkpoint.index.recipe["data"]
    inherited = {key: trained[key] for key in ("format", *INHERITED_KEYS) if key in trained}
    return reading_config(Schema.from_json(checkpoint.index.schema), inherited, given)


def warn_of_learnt(checkpoint: Checkpoint, files: Sequence[str], events: Events) -> None:
    if learnt := [file for file in files if file in checkpoint.index.sources]:
        events.warn(f"The checkpoint learnt from {learnt[0]}, so metrics on it flatter the model.")
