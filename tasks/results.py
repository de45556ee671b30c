"""A run's result in words."""

from typing import Any

from clickmill.resources import describe_bytes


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
