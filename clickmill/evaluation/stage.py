"""The evaluate stage: measure the stored checkpoint, in fp32, on validation and test rows."""

from clickmill.core.events import Events
from clickmill.core.manifests import EvaluateManifest
from clickmill.evaluation.scoring import measure_split, scores_of
from clickmill.evaluation.trained import load_model, trained_checkpoint
from clickmill.storage.spec import Spec


def run(spec: Spec, events: Events) -> EvaluateManifest:
    """In a job, the ranks share the rows."""
    score = scores_of(load_model(trained_checkpoint(spec)))
    val = measure_split(score, spec, "val", events)
    test = measure_split(score, spec, "test", events)
    return EvaluateManifest(val.metrics(), test.metrics(), test.curves())
