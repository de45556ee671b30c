"""Filling the report's template."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

import jinja2
from markupsafe import Markup

from clickmill.config.recipe import Recipe
from clickmill.core.resources import describe_bytes
from clickmill.modeling.evaluation.differences import in_words
from clickmill.operations.report.summary import Contents, check_of, summary
from clickmill.storage.store import Manifests, Output


def _figure(value: float | None, digits: int = 4) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def render_report(
    recipe: Recipe,
    outputs: Mapping[str, Output],
    contents: Contents,
    charts: Mapping[str, Sequence[str]],
) -> str:
    """The report as HTML. The run must have finished ``evaluate``."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("clickmill.operations.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "bytes": describe_bytes,
        "share": lambda value: "–" if value is None else f"{value:.1%}",
        "count": "{:,}".format,
        "figure": _figure,
        "signed": "{:+.4f}".format,
        "in_words": in_words,
        "verdict": check_of,
    }
    started = datetime.fromtimestamp(contents.started, ZoneInfo(recipe.schedule.timezone))
    return templates.get_template("report.html.jinja").render(
        vars(contents),
        recipe=recipe,
        date=f"{started:%Y-%m-%d %H:%M %Z}",
        summary=summary(contents),
        charts={section: [*map(Markup, drawn)] for section, drawn in charts.items()},
        outputs=outputs,
        manifests=Manifests.of(outputs),
    )
