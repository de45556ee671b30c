"""MLflow hands a served model only the columns that its signature names."""

from pathlib import Path

from mlflow import MlflowClient
from mlflow.models import Model

from clickmill import storage
from clickmill.formats.manifests import ExportManifest, to_record
from clickmill.operations.registry import uploads
from clickmill.schema.columns import Clock, Schema
from clickmill.schema.rules import RowRule
from clickmill.storage.store import MANIFEST, Output


def test_requests_send_the_time_and_may_lack_optional_columns(
    client: MlflowClient, tmp_path: Path
) -> None:
    schema = Schema.of("y", ["price"], ["city"]).with_clock(Clock("at", calendar=("hour",)))
    manifest = ExportManifest(["inputs.json"], 0, {}, 0.0, 0.0, schema, RowRule({}))
    (folder := tmp_path / "export").mkdir()
    storage.write_json(str(folder / MANIFEST), {"format_version": 1, **to_record(manifest)})
    storage.write_json(str(folder / "inputs.json"), {"files": {"optional_columns": ["city"]}})
    experiment = client.create_experiment("signature", str(tmp_path / "artifacts"))
    run_id = client.create_run(experiment).info.run_id
    uploads.upload_model(client, run_id, Output("export", "key", "id", str(folder)), tmp_path)
    (saved,) = (tmp_path / "artifacts").rglob("MLmodel")
    inputs = Model.load(str(saved)).get_input_schema()
    assert inputs.required_input_names() == ["price", "at"]
    assert inputs.optional_input_names() == ["city"]
