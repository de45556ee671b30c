"""Registers, looks up and describes model versions in MLflow."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_MODELS

from clickmill.core.errors import UserError
from clickmill.core.findings import Finding, brief_decision, describe_finding
from clickmill.operations.registry.client import FORMAT_TAGS, equals, every, ignoring, tag_equals
from clickmill.operations.registry.lock import locked

CHAMPION = "champion"
CHALLENGER = "challenger"
EXPORT = "clickmill.export_id"
REGISTERED_BY = "clickmill.registered_by"
DATA_TIME = "clickmill.data_time"
DECISION = "clickmill.decision"
ROLLED_BACK = "clickmill.rolled_back"
#: The earlier version that this one has not clearly beaten, and that its successors must meet too.
BEST = "clickmill.best"
FREED = "clickmill.freed"
#: ``ENDED + alias``, on the model: the version whose alias a user lacked the rights to delete.
ENDED = "clickmill.ended."
_DECISION_HEAD = "**Decision:** "


def list_versions(client: MlflowClient, name: str, *filters: str) -> list[ModelVersion]:
    """A model's versions, oldest first."""
    found = every(client.search_model_versions, " and ".join([equals("name", name), *filters]))
    return sorted(found, key=lambda version: int(version.version))


def get_version(client: MlflowClient, name: str, number: int) -> ModelVersion:
    """A model's version. Raises ``UserError`` if there is none of that number."""
    with ignoring("DOES_NOT_EXIST"):
        return client.get_model_version(name, str(number))
    raise UserError(f"There is no version {number} of {name}. `clickmill runs` lists them.")


def best_before(client: MlflowClient, name: str, number: int) -> int:
    """The best version up to this one, which a successor must also keep up with."""
    return int(get_version(client, name, number).tags.get(BEST, number))


def aliases(client: MlflowClient, name: str) -> dict[str, int]:
    """The version that each alias of a model names now."""
    with ignoring("DOES_NOT_EXIST"):
        model = client.get_registered_model(name)
        held = model.aliases.items()
        return {a: int(v) for a, v in held if model.tags.get(ENDED + a) != str(v)}
    return {}


def register(
    client: MlflowClient, name: str, export_id: str, held_by: str, data_time: float, run_id: str
) -> ModelVersion:
    """The version of this export, created unless it exists."""
    with locked(client, name) as lock:
        for version in list_versions(client, name, tag_equals(EXPORT, export_id)):
            if FREED not in version.tags and version.run_id == held_by:
                return version
        tags = {**FORMAT_TAGS, EXPORT: export_id, DATA_TIME: repr(data_time), REGISTERED_BY: run_id}
        # The table of runs fills its Models column only for a run with this tag.
        logged = {"run_id": held_by, "artifact_path": "export", "flavors": {"python_function": {}}}
        logged["utc_time_created"] = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
        client.set_tag(held_by, MLFLOW_LOGGED_MODELS, json.dumps([logged]))
        lock.renew()
        return client.create_model_version(name, f"runs:/{held_by}/export", held_by, tags)


def description(
    decision: str, findings: Sequence[Finding], facts: Mapping[str, str], link: Callable[[str], str]
) -> str:
    """A version's description in Markdown. Its links are relative, so they work on any port."""
    lines = [f"- {as_text(describe_finding(finding.to_json()))}" for finding in findings]
    lines += [f"- **{as_text(k)}:** {as_text(fact)}" for k, fact in facts.items() if k != "Version"]
    run, report = (url[url.index("#/") :] for url in (link(""), link("/artifacts/report.html")))
    links = f"[Open the report]({report}) · [Open the run]({run})"
    head = _DECISION_HEAD + as_text(brief_decision(decision))[:1000]
    return "\n".join([head, "", links, "", *lines])[:4000]


def record_decision(client: MlflowClient, name: str, number: int, decision: str) -> None:
    """Write a promotion's decision to the version's tag, and at the head of its description."""
    client.set_model_version_tag(name, str(number), DECISION, decision)
    head, _, rest = (get_version(client, name, number).description or "").partition("\n")
    if head.startswith(_DECISION_HEAD):
        head = _DECISION_HEAD + as_text(decision)[:1000]
        client.update_model_version(name, str(number), f"{head}\n{rest}")


def as_text(text: str) -> str:
    """One line of Markdown that shows this text as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))
