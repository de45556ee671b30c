"""Opening an export, with errors for the user. With ONNX, nothing here imports torch."""

import os

import numpy as np

from clickmill import storage
from clickmill.core.errors import DamagedError, UserError
from clickmill.scorer.conversion import BadInput
from clickmill.scorer.integrity import INPUTS_FILE, DamagedExport, verify_export
from clickmill.scorer.runtimes import MODEL_FILE
from clickmill.scorer.scorer import FORMAT_VERSION, Scorer, score_columns

_EXAMPLES_FILE = "examples.json"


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
        from clickmill.modeling.evaluation.measuring import explain_full_gpu, require_device

        require_device(device)
        with explain_full_gpu():
            return Scorer(export, device=device, threads=threads)
    except DamagedExport as error:
        raise DamagedError(str(error)) from None
    except Exception as error:
        if not (isinstance(error, RuntimeError) or "onnxruntime" in type(error).__module__):
            raise
        reason = str(error).splitlines()[0]
        raise DamagedError(
            f"The model in {export} is damaged ({reason}). Fetch it again."
        ) from None


def check_examples(scorer: Scorer, export: str) -> list[dict]:
    """The raw rows of an export's examples, once the scorer has given their probabilities."""
    path = os.path.join(export, _EXAMPLES_FILE)
    try:
        verify_export(export, [_EXAMPLES_FILE])
        examples = storage.read_versioned(path, 1)["examples"]
        rows = [example["raw"] for example in examples]
        found = np.stack([*scorer.probabilities(rows).values()], axis=1)
    except DamagedExport as error:
        raise DamagedError(str(error)) from None
    except (FileNotFoundError, BadInput) as error:
        raise DamagedError(f"{path} cannot be scored: {error}") from None
    expected = [[example[name] for name in score_columns(scorer.labels)] for example in examples]
    if not (gap := np.abs(found - expected).max()) <= scorer.inputs["tolerance"]:
        raise DamagedError(
            f"The model in {export} is damaged: it scores its own examples {gap:.2g} off. Fetch "
            "it again."
        )
    return rows
