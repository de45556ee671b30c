"""The evaluate stage: measure the stored checkpoint, in fp32, on validation and test rows."""

from typing import Any

from clickmill.core.events import Events
from clickmill.evaluation.scoring import measure_split, scores_of
from clickmill.evaluation.trained import load_model, trained_checkpoint
from clickmill.storage.spec import Spec


def run(spec: Spec, events: Events) -> dict[str, Any]:
    score = scores_of(load_model(trained_checkpoint(spec)))
    val = measure_split(score, spec, "val", events)
    test = measure_split(score, spec, "test", events)
    return {"val": val.metrics(), "test": test.metrics(), "curves": test.curves()}
