"""What MLflow's pages show of a run: its Datasets and Models columns, and a version's text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag

from clickmill.config.recipe import Recipe
from clickmill.core.findings import brief_decision, describe_finding
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.days import split_days
from clickmill.formats.manifests import FeaturesManifest, Source
from clickmill.operations.registry import versions

_DECISION = "**Decision:** "
_CONTEXTS = {"train": "training", "val": "validation", "test": "test"}


def log_datasets(
    client: MlflowClient,
    run_id: str,
    recipe: Recipe,
    features: FeaturesManifest,
    sources: Sequence[Source],
) -> None:
    """Log each split as a dataset, by which MLflow finds the runs that share it."""
    days, inputs = split_days(features, sources), []
    for split, context in _CONTEXTS.items():
        span = " to ".join(dict.fromkeys(days.get(split) or ()))
        profile = {"num_rows": features.rows[split], "clicks": features.clicks[split]}
        dataset = Dataset(
            name=f"{split} {span}".strip(),
            digest=fingerprint(features.splits[split].to_json())[:8],
            source_type="local",
            source=json.dumps({"uri": ", ".join(recipe.data.paths)[:2000]}),
            profile=json.dumps(profile),
        )
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
    client.log_inputs(run_id, inputs)


def version_description(
    decision: str,
    findings: Sequence[Mapping[str, Any]],
    facts: Mapping[str, str],
    run_link: str,
    report_link: str,
) -> str:
    """A version's description in Markdown. Its links are relative, so they work on any port."""
    lines = [f"- {as_text(describe_finding(finding))}" for finding in findings]
    lines += [f"- **{as_text(k)}:** {as_text(fact)}" for k, fact in facts.items() if k != "Version"]
    run, report = (link[link.index("#/") :] for link in (run_link, report_link))
    links = f"[Open the report]({report}) · [Open the run]({run})"
    head = _DECISION + as_text(brief_decision(decision))[:1000]
    return "\n".join([head, "", links, "", *lines])[:4000]


def record_decision(client: MlflowClient, name: str, number: int, decision: str) -> None:
    """Write a promotion's decision to the version's tag, and at the head of its description."""
    client.set_model_version_tag(name, str(number), versions.DECISION, decision)
    head, _, rest = (versions.get_version(client, name, number).description or "").partition("\n")
    if head.startswith(_DECISION):
        head = _DECISION + as_text(decision)[:1000]
        client.update_model_version(name, str(number), f"{head}\n{rest}")


def as_text(text: str) -> str:
    """One line of Markdown that shows this text as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))
