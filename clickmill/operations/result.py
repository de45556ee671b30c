"""A run's result: the record that ``--json`` prints, and the same in words."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from clickmill.core.findings import brief_decision
from clickmill.core.resources import describe_bytes
from clickmill.data.shards.days import split_days
from clickmill.formats.manifests import QuantizeManifest
from clickmill.metrics.counts import describe_figure
from clickmill.metrics.evidence import shortage
from clickmill.metrics.paired import SampleRecord
from clickmill.storage.store import Manifests

if TYPE_CHECKING:  # It imports MLflow, which a command that only prints metrics must not.
    from clickmill.operations.run import Run

FORMAT_VERSION = 1
_SHOWN_UNSEEN = 2


def result_header(run: "Run") -> dict[str, Any]:
    """The first keys in the ``--json`` of a run, a backfill and a sweep."""
    return {
        "format_version": FORMAT_VERSION,
        "name": run.recipe.name,
        "mlflow_run_id": run.mlflow_run_id,
        "mlflow_url": run.link(),
    }


def result_of(run: "Run") -> dict[str, Any]:
    """What ``run --json`` prints, from the stages that the run has finished."""
    outputs, journal = run.journal.outputs(), run.journal.read()
    manifests = Manifests.of(outputs)
    data = manifests.preprocess
    result: dict[str, Any] = result_header(run) | {
        "flow_run_id": run.journal.flow_run_id,
        "model_uri": None,
        "promoted": False,
        "findings": journal.get("findings", []),
        "rows": {"read": data.rows, "clicks": data.clicks, "rejected": data.rejected},
        "stages": {
            stage: {
                "path": output.path,
                "reused": output.reused,
                "seconds": 0.0 if output.reused else output.header.seconds,
            }
            for stage, output in outputs.items()
        },
    }
    if "features" in manifests:
        result["rows"] |= manifests.features.rows
        if any((days := split_days(manifests.features, run.sources)).values()):
            result["days"] = days
    if "train" in manifests:
        for key in ("resumed_from_step", "steps", "restarts", "world_size", "device", "precision"):
            result["stages"]["train"][key] = getattr(manifests.train, key)
    if "evaluate" in manifests:
        result |= {"val": manifests.evaluate.val, "test": manifests.evaluate.test}
        if check := manifests.evaluate.check:
            result["checkpoint_check"] = asdict(check)
    if "quantize" in manifests:
        result["quantized"] = quantized_record(manifests.quantize)
    if "export" in manifests:
        result["exported_test"] = manifests.export.test
        if sample := manifests.export.sample:
            result["exported_test_sample"] = asdict(sample)
        result["model_bytes"] = manifests.export.model_bytes
        if rows := manifests.export.caught_up_rows:
            result["catch_up"] = {"rows": rows, "metrics_from": "before catch-up"}
    if reason := journal.get("nothing_new"):
        result["nothing_new"] = reason
    if made := journal.get("registration"):
        result["model_uri"] = f"models:/{run.recipe.name}/{made['version']}"
        result |= {key: made[key] for key in ("promoted", "champion", "decision")}
        effort = {"reused": made["reused"], "seconds": made["seconds"]}
        result["stages"]["register"] = {"path": str(run.journal.folder)} | effort
    if (report := run.journal.folder / "report.html").exists():
        result["report"] = str(report)
    return result


def highlights(result: dict[str, Any]) -> dict[str, str]:
    """The few lines that a person wants from a result."""
    rows = result["rows"]
    lines = {"Rows": f"{rows['read']:,} read, {rows['clicks']:,} clicks"}
    if rows["rejected"]:
        lines["Rows"] += f", {rows['rejected']:,} rejected"
    if "train" in rows:
        lines["Split"] = "{train:,} train, {val:,} validation, {test:,} test".format_map(rows)
    if days := result.get("days"):
        titled = zip(("train", "validation", "test"), days.values(), strict=True)
        spans = (f"{' to '.join(dict.fromkeys(ends))} {title}" for title, ends in titled if ends)
        lines["Days"] = ", ".join(spans)
    before = ", before catch-up" if "catch_up" in result else ""
    for title, key in (("Test", "test"), ("Exported", "exported_test")):
        if key in result:
            lines[title] = describe_metrics(result[key]) + before
    for name, metrics in result.get("test", {}).get("labels", {}).items():
        lines[f"Test, {name}"] = describe_metrics(metrics) + before
    if unseen := describe_unseen(result.get("test", {})):
        lines["Test, unseen ids"] = unseen
    if sample := result.get("exported_test_sample"):
        lines["Exported"] += f" (from {SampleRecord(**sample)})"
    if caught_up := result.get("catch_up"):
        lines["Catch-up"] = (
            f"the model that ships has also learnt {caught_up['rows']:,} held-out rows, so all "
            "metrics are from before"
        )
    if (check := result.get("checkpoint_check")) and sample:
        lines["Checkpoint"] = (
            f"the saved checkpoint reproduces training's scores on a sample of "
            f"{check['rows']:,} validation rows"
        )
    if tables := result.get("quantized"):
        if sample := tables.get("sample"):
            lines["Gate"] = f"AUC lost: {tables['auc_loss']:.6f} (from {SampleRecord(**sample)})"
        size, in_fp32 = (describe_bytes(tables[key]) for key in ("table_bytes", "fp32_table_bytes"))
        lines["Tables"] = f"{size} as {tables['precision']}, {in_fp32} as fp32"
    if "model_bytes" in result:
        lines["Model size"] = describe_bytes(result["model_bytes"])
    if "nothing_new" in result:
        lines["Nothing new"] = result["nothing_new"]
    if result["model_uri"]:
        lines["Version"] = f"{result['model_uri']} ({brief_decision(result['decision'])})"
    return lines


def backfill_table(result: dict[str, Any]) -> list[list[str]]:
    """A backfill's days, under a row of titles."""
    table = [["Day", "Version", "Next day's AUC", "Calibration", "Decision"]]
    for day in result["days"]:
        metrics = day["next_day"] or {}
        auc, calibration = (metrics.get(key) for key in ("auc", "calibration"))
        figures = [
            "–" if auc is None else f"{auc:.4f}{_caveat(metrics)}",
            f"{calibration:.3f}" if calibration else "–",
        ]
        decision = " ".join(day["decision"].split())
        table.append([day["day"], str(day["version"] or "–"), *figures, decision])
    return table


def sweep_table(result: dict[str, Any]) -> list[list[str]]:
    """A sweep's trials, under a row of titles."""
    keys = [*result["best"]["settings"]]
    table = [["Trial", *keys, "Validation AUC"]]
    for trial in result["trials"]:
        outcome = f"{trial['val']['auc']:.4f}" if trial["val"] else trial["state"]
        settings = [str(trial["settings"][key]) for key in keys]
        table.append([str(trial["number"]), *settings, outcome])
    return table


def describe_best(trial: Mapping[str, Any]) -> str:
    """The trial that a sweep keeps, and on what grounds."""
    if why := shortage(trial["val"]):
        return (
            f"none, as the validation rows cannot rank the trials ({why}); the settings of trial "
            f"{trial['number']} are kept"
        )
    return f"trial {trial['number']}, with a validation AUC of {trial['val']['auc']:.4f}"


def quantized_record(manifest: QuantizeManifest) -> dict[str, Any]:
    """What ``--json`` says of quantization."""
    costs = ("auc_loss", "calibration_shift", "table_bytes", "fp32_table_bytes")
    keys = ("precision", "dense_precision", "tables", *costs)
    sample = {"sample": asdict(manifest.sample)} if manifest.sample else {}
    return {key: getattr(manifest, key) for key in keys} | sample


def describe_metrics(metrics: Mapping[str, Any]) -> str:
    """The main metrics in one line."""
    figures = [("AUC", "auc", 4), ("log loss", "logloss", 4), ("calibration", "calibration", 3)]
    if "group_auc" in metrics:
        figures.insert(1, (_within(metrics), "group_auc", 4))
    text = ", ".join(f"{title} {describe_figure(metrics[key], n)}" for title, key, n in figures)
    return text + _caveat(metrics)


def describe_unseen(metrics: Mapping[str, Any]) -> str:
    """The AUC on rows with an unseen id, for the first few columns that have enough of them."""
    return "; ".join(
        [
            f"{name}: AUC {own['auc']:.4f} on {own['rows']:,} rows"
            for name, own in metrics.get("unseen", {}).items()
            if not shortage(own)
        ][:_SHOWN_UNSEEN]
    )


def _within(metrics: Mapping[str, Any]) -> str:
    return "within groups and days" if metrics.get("groups_by_day") else "within groups"


def _caveat(metrics: Mapping[str, Any]) -> str:
    """What follows an AUC whose rows are too few for an interval."""
    why = shortage(metrics)
    return f" (unreliable: {why})" if why and metrics["auc"] is not None else ""


def metric_fields(metrics: Mapping[str, Any]) -> dict[str, str]:
    """All metrics, by title."""

    def figure(key: str) -> str:
        return describe_figure(metrics[key])

    def with_error(key: str) -> str:
        has_error = metrics[f"{key}_stderr"] is not None
        return f"{figure(key)} ± {figure(f'{key}_stderr')}" if has_error else figure(key)

    fields = {
        "Rows": f"{metrics['rows']:,}, with {metrics['clicks']:,} clicks",
        "AUC": with_error("auc") + _caveat(metrics),
        "Log loss": figure("logloss"),
        "Normalised entropy": figure("normalized_entropy"),
        "Calibration": figure("calibration"),
    }
    if "group_auc" in metrics:
        fields[f"AUC {_within(metrics)}"] = f"{with_error('group_auc')}, in {metrics['groups']:,}"
    for name, own in metrics.get("labels", {}).items():
        fields[f"Label {name}"] = describe_metrics(own)
    for column, values in metrics.get("segments", {}).items():
        for value, own in values.items():
            fields[f"{column} = {value}"] = f"{describe_metrics(own)}, on {own['rows']:,} rows"
    for column, own in metrics.get("unseen", {}).items():
        fields[f"Unseen {column}"] = f"{describe_metrics(own)}, on {own['rows']:,} rows"
    return fields
