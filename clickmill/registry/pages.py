"""What MLflow's pages show of a run: its Datasets and Models columns, and a version's text."""

import json
import re
from collections.abc import Mapping, Sequence

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag

from clickmill.config.recipe import Recipe
from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import FeaturesManifest, Source
from clickmill.dataset.days import split_days

_CONTEXTS = {"train": "training", "val": "validation", "test": "test"}


def log_datasets(
    client: MlflowClient,
    run_id: str,
    recipe: Recipe,
    features: FeaturesManifest,
    sources: Sequence[Source],
) -> None:
    """Each split as a dataset, by which MLflow finds the runs that share it."""
    days, inputs = split_days(features, sources), []
    for split, context in _CONTEXTS.items():
        span = " to ".join(dict.fromkeys(days.get(split) or ()))
        dataset = Dataset(
            name=f"{split} {span}".strip(),
            digest=fingerprint(features.splits[split].to_json())[:8],
            source_type="local",
            source=json.dumps({"uri": ", ".join(recipe.data.paths)[:2000]}),
            profile=json.dumps(
                {"num_rows": features.rows[split], "clicks": features.clicks[split]}
            ),
        )
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
    client.log_inputs(run_id, inputs)


def version_description(facts: Mapping[str, str], run_link: str, report_link: str) -> str:
    """Markdown with the decision first. The links are relative, so they hold on any port."""
    ordered = {"Version": facts["Version"]} | dict(facts)
    lines = [f"- **{as_text(title)}:** {as_text(fact)}" for title, fact in ordered.items()]
    run, report = (link[link.index("#/") :] for link in (run_link, report_link))
    return "\n".join([f"[Open the report]({report}) · [Open the run]({run})", "", *lines])[:5000]


def as_text(text: str) -> str:
    """One line of Markdown that shows this text as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))
