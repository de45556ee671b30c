"""Opening and verifying exports, with errors for users. With ONNX, nothing here imports torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from clickmill import storage
from clickmill.core.errors import DamagedError, UserError
from clickmill.scorer.conversion import BadInput
from clickmill.scorer.integrity import EXAMPLES_FILE, INPUTS_FILE, DamagedExport, verify_export
from clickmill.scorer.runtimes import MODEL_FILE
from clickmill.scorer.scorer import FORMAT_VERSION, Scorer, score_columns


def open_export(export: str, device: str = "cpu", threads: int | None = None) -> Scorer:
    """The scorer of a local folder, or an error that says what is wrong with it."""
    for name in (MODEL_FILE, INPUTS_FILE):
        if not os.path.isfile(os.path.join(export, name)):
            raise UserError(
                f"{export} is not a whole export: it has no {name}. Give the folder of the export "
                "stage, or an MLflow URI such as models:/criteo@champion."
            )
    storage.read_versioned(os.path.join(export, INPUTS_FILE), FORMAT_VERSION)
    try:
        if device == "cpu":
            return Scorer(export, device=device, threads=threads)
        from clickmill.modeling.evaluation.measuring import scoring_on

        with scoring_on(device):
            return Scorer(export, device=device, threads=threads)
    except DamagedExport as error:
        raise DamagedError(str(error)) from None
    except Exception as error:
        if not (isinstance(error, RuntimeError) or "onnxruntime" in type(error).__module__):
            raise
        problem = f"The model in {export} is damaged ({str(error).splitlines()[0]})."
        raise DamagedError(f"{problem} Fetch it again.") from None


def check_examples(scorer: Scorer, export: str) -> list[dict]:
    """Check that the scorer reproduces the export's examples, and return their raw rows."""
    path = os.path.join(export, EXAMPLES_FILE)
    try:
        verify_export(export, [EXAMPLES_FILE])
        examples = storage.read_versioned(path, 1)["examples"]
        rows = [example["raw"] for example in examples]
        found = np.stack([*scorer.probabilities(rows).values()], axis=1)
    except DamagedExport as error:
        raise DamagedError(str(error)) from None
    except (FileNotFoundError, BadInput) as error:
        raise DamagedError(f"{path} cannot be scored: {error}") from None
    expected = [[example[name] for name in score_columns(scorer.labels)] for example in examples]
    if not (gap := np.abs(found - expected).max()) <= scorer.inputs["tolerance"]:
        problem = f"it scores its own examples {gap:.2g} off"
        raise DamagedError(f"The model in {export} is damaged: {problem}. Fetch it again.")
    return rows


@contextmanager
def damage_named(export: str) -> Iterator[None]:
    """Raise damage that the block finds, perhaps in a local copy, with the stored file's name."""
    try:
        yield
    except DamagedExport as error:
        raise DamagedError.at(storage.join(export, error.name), error.reason) from None


def verify_stored(export: str) -> None:
    """Verify all files of an export on a local disk. S3 looks after its own."""
    if storage.is_local(export):
        with damage_named(export):
            verify_export(export)
