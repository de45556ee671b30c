"""The export stage: write models that stand alone, and check each file before it is published."""

import errno
import gc
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from clickmill import storage
from clickmill.checkpoints.tensors import Checkpoint
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.schema import Schema
from clickmill.evaluation.scoring import Labelled, Score, scores_of
from clickmill.evaluation.trained import Excerpt, trained_checkpoint
from clickmill.export import description
from clickmill.export.formats import format_module
from clickmill.export.parity import PARITY_ROWS, TOLERANCES, Reference, made_up_rows
from clickmill.export.scoring import INPUTS_FILE, MODEL_FILE
from clickmill.quantization.model import Precisions, load_quantized
from clickmill.storage.spec import Spec

_LARGE_BYTES = 2**26

_STAGING = ".staging"


def run(spec: Spec, events: Events) -> dict[str, Any]:
    checkpoint, quantized = trained_checkpoint(spec), spec.inputs["quantize"]
    val, test = Labelled.of_split(spec, "val"), Labelled.of_split(spec, "test")
    result = export_checkpoint(checkpoint, quantized, spec.recipe, spec.folder, val, events, test)
    files = spec.manifest("preprocess")["files"]
    return result | {"data": [{"digest": file["digest"], "rows": file["rows"]} for file in files]}


def export_checkpoint(
    checkpoint: Checkpoint,
    quantized: str,
    recipe: Recipe,
    folder: str,
    rows: Labelled | None,
    events: Events,
    test: Labelled | None = None,
) -> dict[str, Any]:
    """Parity is checked on the first of ``rows``, or on made-up ones. ``test`` is only reported."""
    recipe.export.require_packages()
    plan, schema = Precisions.read(quantized), Schema.from_json(checkpoint.index.schema)
    made_up = made_up_rows(checkpoint, PARITY_ROWS)
    sample = made_up if rows is None else rows.first(PARITY_ROWS)
    reference = Reference.of(scores_of(load_quantized(checkpoint, quantized)), sample, plan.dense)
    result: dict[str, Any] = {
        "drift": reference.check_drift(Excerpt.read(checkpoint, sample).scores(), plan)
    }
    # TorchScript comes last, so that it can stay loaded with no other copy of the tables beside it.
    names = [*sorted({*recipe.export.formats} - {"torchscript"}), "torchscript"]
    formats = {}
    with staged(folder) as staging, _quiet():
        for name in names:
            saved = None
            formats[name], saved = _write(name, checkpoint, quantized, staging, reference)
        assert saved is not None
        inputs = description.describe_inputs(schema, recipe.data) | {
            "precision": {
                "tables": dict(zip(checkpoint.index.tables, plan.tables, strict=True)),
                "dense": plan.dense,
            },
            "formats": formats,
            "tolerance": TOLERANCES[plan.dense][0],
        }
        storage.write_json(storage.join(staging, INPUTS_FILE), inputs)
        examples = description.work_examples(schema, made_up, saved)
        storage.write_json(storage.join(staging, description.EXAMPLES_FILE), examples)
        scorer = description.standalone().encode()
        storage.write_bytes(storage.join(staging, description.SCORING_FILE), scorer)
        if test is not None:
            result["test"] = test.measure(saved, events, "export (test)").metrics()
        files = storage.files(staging)
    return result | {
        "files": [*files],
        "model_bytes": files[MODEL_FILE],
        "formats": formats,
        "max_difference": max(each["max_difference"] for each in formats.values()),
        "schema": checkpoint.index.schema,
        "trained_on": checkpoint.index.trained_on,
    }


def _write(
    name: str, checkpoint: Checkpoint, quantized: str, staging: str, reference: Reference
) -> tuple[dict[str, Any], Score]:
    form, earlier = format_module(name), storage.files(staging)
    with _blaming_plug_in(checkpoint, name):
        form.write(checkpoint, quantized, storage.join(staging, form.FILE))
    files = {file: size for file, size in storage.files(staging).items() if file not in earlier}
    if sum(files.values()) > _LARGE_BYTES:
        gc.collect()  # Captured graphs hold the tables in cycles.
    saved = form.load(storage.join(staging, form.FILE))
    record = {
        "files": [*files],
        "bytes": sum(files.values()),
        "checked_with": {each: description.runtime_version(each) for each in form.PACKAGES},
        "max_difference": reference.check(saved, form.FILE),
    }
    return record, saved


@contextmanager
def _blaming_plug_in(checkpoint: Checkpoint, name: str) -> Iterator[None]:
    """A user's model was only tried in TorchScript before it was trained."""
    try:
        yield
    except Exception as error:
        plug_in = checkpoint.config.import_path
        if plug_in is None or name not in ("pt2", "onnx") or isinstance(error, OSError):
            raise
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"The model {plug_in} cannot be exported as {name}: {reason} Its forward must pass "
            f"torch.export with any batch size. Change it, or take {name} out of export.formats."
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals, and of TorchScript's deprecation."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def staged(folder: str) -> Iterator[str]:
    """A local folder whose files move to ``folder`` if the block ends well."""
    local = storage.is_local(folder)
    staging = storage.join(folder, _STAGING) if local else tempfile.mkdtemp()
    storage.remove(staging)  # A killed attempt leaves it.
    try:
        with storage.explain_full_disk(staging):
            os.makedirs(staging)
            try:
                yield staging
            except RuntimeError:
                if shutil.disk_usage(staging).free < 2**20:  # torch's writers give no errno.
                    raise OSError(errno.ENOSPC, staging) from None
                raise
            for name in storage.names(staging):
                publish = _move if local else storage.copy
                publish(storage.join(staging, name), storage.join(folder, name))
    finally:
        storage.remove(staging)


def _move(source: str, target: str) -> None:
    with open(source, "rb") as file:
        os.fsync(file.fileno())
    os.replace(source, target)
