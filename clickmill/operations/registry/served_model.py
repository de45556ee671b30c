"""The registered model's code. MLflow copies this file, and it must import nothing of ours."""

import importlib.util
import json
import os
import sys
import zlib
from pathlib import Path

import pandas as pd
from mlflow import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext


def _verify_code(folder: Path) -> None:
    """Verify the scorer's code before it is run. The scorer verifies the other files."""
    path = folder / "inputs.json"
    try:
        for name, known in json.loads(path.read_bytes())["checksums"].items():
            path = folder / name
            if path.suffix == ".py" and known["crc32"] != f"{zlib.crc32(path.read_bytes()):08x}":
                raise ValueError("it does not match its checksum")
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}. Download the model again.") from None


def _without_gaps(frame: pd.DataFrame, stored: list[str]) -> pd.DataFrame | list[dict]:
    """The rows without their nulls in stored columns, except in rows that spell everything out.

    MLflow makes a DataFrame of the records, in which a key that one of them left out is a null.
    """
    gaps = frame[[name for name in stored if name in frame]].isna()
    if len(gaps.columns) == len(stored):
        gaps.loc[~gaps.all(axis=1).to_numpy()] = False
    if not gaps.any(axis=None):
        return frame
    rows = frame.to_dict("records")
    for name in gaps:
        for index in gaps[name].to_numpy().nonzero()[0]:
            del rows[index][name]
    return rows


class ClickModel(PythonModel):
    """Takes raw columns, and gives each row a ``probability``, and one for each other label."""

    # The signature describes the input; MLflow would otherwise try to read it from annotations.
    _skip_type_hint_validation = True

    def load_context(self, context: PythonModelContext) -> None:
        source = context.artifacts["scoring.py"]
        _verify_code(Path(source).parent)
        spec = importlib.util.spec_from_file_location(f"clickmill_scoring_{id(self)}", source)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._scorer = module.Scorer(os.path.dirname(source))
        self._outputs = module.score_columns(self._scorer.labels)

    def predict(
        self, context: PythonModelContext, model_input: pd.DataFrame, params: dict | None = None
    ) -> pd.DataFrame:
        # The scorer of an export from before lookup tables does not list stored columns.
        stored = getattr(self._scorer, "stored_columns", None)
        try:
            rows = _without_gaps(model_input, stored) if stored else model_input
            probabilities = self._scorer.probabilities(rows)
        except ValueError as error:
            # The server would answer any other exception with a traceback in place of the cause.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return pd.DataFrame(
            dict(zip(self._outputs, probabilities.values(), strict=True)), model_input.index
        )


set_model(ClickModel())
