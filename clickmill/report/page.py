"""Filling the report's template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup

from clickmill.events import EventReader
from clickmill.recipe import Recipe
from clickmill.report.charts import Series, chart
from clickmill.resources import describe_bytes
from clickmill.store import Output


@dataclass(frozen=True)
class Contender:
    """A model's line in the table of test metrics. Without metrics, the note says why."""

    title: str
    metrics: Mapping[str, Any] | None
    note: str = ""


def render_report(
    recipe: Recipe,
    outputs: Mapping[str, Output],
    others: Sequence[Contender],
    facts: Mapping[str, str],
    data: Mapping[str, Any],
) -> str:
    """The page of a run that got at least as far as ``evaluate``."""
    manifests = {stage: output.manifest for stage, output in outputs.items()}
    contenders = [Contender("Trained model", manifests["evaluate"]["test"])]
    if "export" in manifests:
        note = f"{manifests['quantize']['precision']} tables"
        contenders.append(Contender("Exported model", manifests["export"]["test"], note))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("clickmill.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["bytes"] = describe_bytes
    templates.filters["share"] = lambda value: "–" if value is None else f"{value:.1%}"
    templates.filters["count"] = "{:,}".format
    templates.filters["figure"] = lambda value, digits=4: (
        "–" if value is None else f"{value:.{digits}f}"
    )
    return templates.get_template("report.html.jinja").render(
        recipe=recipe,
        facts=facts,
        data=data,
        contenders=[*contenders, *others],
        charts=[Markup(svg) for svg in _charts(outputs["train"], manifests["evaluate"]["curves"])],
        outputs=outputs,
        manifests=manifests,
    )


def _charts(train: Output, curves: Mapping[str, Any]) -> list[str]:
    # After a restart, the steps that were trained again replace their earlier values.
    history: dict[str, dict[int, float]] = {}
    for event in EventReader(train.path).poll():
        if event["kind"] == "metrics":
            for name, value in event["values"].items():
                history.setdefault(name, {})[event["step"]] = value

    def series(name: str) -> Series:
        points = sorted(history.get(name, {}).items())
        return [step for step, _ in points], [value for _, value in points]

    losses = {"training": series("train_loss"), "validation": series("val_logloss")}
    roc, calibration = curves["roc"], curves["calibration"]
    return [
        chart("Learning curve", "step", "log loss", losses),
        chart("Validation AUC", "step", "AUC", {"": series("val_auc")}),
        chart(
            "ROC on the test rows",
            "false positive rate",
            "true positive rate",
            {"": (roc["fpr"], roc["tpr"])},
            diagonal=True,
        ),
        chart(
            "Calibration on the test rows",
            "predicted click rate",
            "observed click rate",
            {"": (calibration["predicted"], calibration["observed"])},
            diagonal=True,
        ),
    ]
