"""Filling the report's template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup

from clickmill.config.recipe import Recipe
from clickmill.core.metrics import Metrics
from clickmill.core.resources import describe_bytes
from clickmill.storage.store import Manifests, Output


@dataclass(frozen=True)
class Contender:
    """A model's line in the table of test metrics. Without metrics, the note says why."""

    title: str
    metrics: Metrics | None
    note: str = ""


def render_report(
    recipe: Recipe,
    outputs: Mapping[str, Output],
    others: Sequence[Contender],
    facts: Mapping[str, str],
    data: Mapping[str, Any],
    charts: Mapping[str, Sequence[str]],
    warnings: Sequence[str],
) -> str:
    """The page of a run that got at least as far as ``evaluate``."""
    manifests = Manifests.of(outputs)
    contenders = [Contender("Trained model", manifests.evaluate.test)]
    if "export" in manifests:
        note = manifests.quantize.summary
        if sample := manifests.export.sample:
            note += f"; estimated from the trained model's figures and {sample}"
        contenders.append(Contender("Exported model", manifests.export.test, note))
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
        warnings=warnings,
        data=data,
        contenders=[*contenders, *others],
        charts={section: [*map(Markup, drawn)] for section, drawn in charts.items()},
        outputs=outputs,
        manifests=manifests,
    )
