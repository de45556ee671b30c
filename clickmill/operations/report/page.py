"""Filling the report's template."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

import jinja2
from markupsafe import Markup

from clickmill.config.recipe import Recipe
from clickmill.core.resources import describe_bytes
from clickmill.metrics.differences import in_words
from clickmill.operations.report.summary import Contents, check_of, summary
from clickmill.storage.store import Manifests, Output


def render_report(
    recipe: Recipe,
    outputs: Mapping[str, Output],
    contents: Contents,
    charts: Mapping[str, Sequence[str]],
) -> str:
    """The page of a run that got at least as far as ``evaluate``."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("clickmill.operations.report", "."),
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
    templates.filters["signed"] = "{:+.4f}".format
    templates.filters["in_words"] = in_words
    templates.filters["verdict"] = check_of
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
