"""A run's result: the record that ``--json`` prints, and the same in words."""

from typing import TYPE_CHECKING, Any

from clickmill.core.resources import describe_bytes

if TYPE_CHECKING:  # It imports MLflow, which a command that only prints metrics must not.
    from clickmill.runtime.run import Run

FORMAT_VERSION = 1


def highlights(result: dict[str, Any]) -> dict[str, str]:
    """The few lines that a person wants from a result."""
    rows = result["rows"]
    lines = {"Rows": f"{rows['read']:,} read, {rows['clicks']:,} clicks"}
    if rows["rejected"]:
        lines["Rows"] += f", {rows['rejected']:,} rejected"
    if "train" in rows:
        lines["Split"] = (
            f"{rows['train']:,} train, {rows['val']:,} validation, {rows['test']:,} test"
        )
    for title, key in (("Test", "test"), ("Exported", "exported_test")):
        if key in result:
            lines[title] = describe_metrics(result[key])
    if tables := result.get("quantized"):
        lines["Tables"] = (
            f"{describe_bytes(tables['table_bytes'])} as {tables['precision']}, "
            f"{describe_bytes(tables['fp32_table_bytes'])} as fp32"
        )
    if "model_bytes" in result:
        lines["Model size"] = describe_bytes(result["model_bytes"])
    if "nothing_new" in result:
        lines["Nothing new"] = result["nothing_new"]
    if result["model_uri"]:
        lines["Version"] = f"{result['model_uri']} ({result['decision']})"
    return lines


def quantized_record(manifest: dict[str, Any]) -> dict[str, Any]:
    """What ``--json`` says of quantization."""
    costs = ("auc_loss", "calibration_shift", "table_bytes", "fp32_table_bytes")
    return {key: manifest[key] for key in ("precision", "dense_precision", "tables", *costs)}


def describe_metrics(metrics: dict[str, Any]) -> str:
    figures = (("AUC", "auc", 4), ("log loss", "logloss", 4), ("calibration", "calibration", 3))
    return ", ".join(
        f"{title} undefined" if metrics[key] is None else f"{title} {metrics[key]:.{digits}f}"
        for title, key, digits in figures
    )


def metric_fields(metrics: dict[str, Any]) -> dict[str, str]:
    def figure(key: str) -> str:
        return "undefined" if metrics[key] is None else f"{metrics[key]:.4f}"

    return {
        "Rows": f"{metrics['rows']:,}, with {metrics['clicks']:,} clicks",
        "AUC": figure("auc") + ("" if metrics["auc"] is None else f" ± {figure('auc_stderr')}"),
        "Log loss": figure("logloss"),
        "Normalised entropy": figure("normalized_entropy"),
        "Calibration": figure("calibration"),
    }


def result_of(run: "Run") -> dict[str, Any]:
    outputs = run.journal.outputs()
    manifests = {stage: output.manifest for stage, output in outputs.items()}
    data = manifests["preprocess"]
    result: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "name": run.recipe.name,
        "mlflow_run_id": run.mlflow_run_id,
        "mlflow_url": run.link(),
        "flow_run_id": run.journal.flow_run_id,
        "model_uri": None,
        "promoted": False,
        "rows": {"read": data["rows"], "clicks": data["clicks"], "rejected": data["rejected"]},
        "stages": {
            stage: {
                "path": output.path,
                "reused": output.reused,
                "seconds": 0.0 if output.reused else manifests[stage]["seconds"],
            }
            for stage, output in outputs.items()
        },
    }
    if "features" in manifests:
        result["rows"] |= manifests["features"]["rows"]
    if "train" in manifests:
        for key in ("resumed_from_step", "steps", "restarts", "world_size", "device", "precision"):
            result["stages"]["train"][key] = manifests["train"][key]
    if "evaluate" in manifests:
        result["test"] = manifests["evaluate"]["test"]
    if "quantize" in manifests:
        result["quantized"] = quantized_record(manifests["quantize"])
    if "export" in manifests:
        result["exported_test"] = manifests["export"]["test"]
        result["model_bytes"] = manifests["export"]["model_bytes"]
    if reason := run.journal.read().get("nothing_new"):
        result["nothing_new"] = reason
    if made := run.journal.read().get("registration"):
        result["model_uri"] = f"models:/{run.recipe.name}/{made['version']}"
        result |= {key: made[key] for key in ("promoted", "champion", "decision")}
        result["stages"]["register"] = {
            "path": str(run.journal.folder),
            "reused": made["reused"],
            "seconds": made["seconds"],
        }
    if (report := run.journal.folder / "report.html").exists():
        result["report"] = str(report)
    return result
