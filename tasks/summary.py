"""A run's result: the record that ``--json`` prints, and the summary in Prefect."""

import re
from typing import Any

from prefect.artifacts import create_markdown_artifact

from tasks.context import Run
from tasks.results import highlights, quantized_record

FORMAT_VERSION = 1


def result_of(run: Run) -> dict[str, Any]:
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


def post_summary(run: Run, result: dict[str, Any]) -> None:
    links = [f"[Open the run in MLflow]({run.link()})"]
    if "report" in result:
        links.append(f"[Open the report]({run.link('/artifacts/report.html')})")
    table = [f"| {title} | {_as_text(line)} |" for title, line in highlights(result).items()]
    markdown = "\n".join([" · ".join(links), "", "| Result | |", "|---|---|", *table])
    create_markdown_artifact(markdown, key="summary", description=_as_text(run.recipe.name))


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))
