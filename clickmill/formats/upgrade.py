"""Upgrades of the records that earlier releases stored, applied as they are read.

Each function takes a plain record and returns it in today's format. A current record passes
through unchanged. Only this module, and the scorer for exports, knows the earlier formats.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from clickmill.core.hashing import fingerprint
from clickmill.metrics.evidence import is_enough

Record = dict[str, Any]

_CRITEO_COLUMNS = {
    "label": "label",
    "numbers": [f"I{i}" for i in range(1, 14)],
    "categories": [f"C{i}" for i in range(1, 27)],
    "lists": {},
}
#: The settings that releases 0.1.0 and 0.2.0 hashed even where they had their defaults.
_HASHED_DEFAULTS = {
    "data": (
        "exclude last_days format label numbers categories lists id_column split val_fraction "
        "test_fraction val_days test_days max_val_rows max_test_rows logged_negatives "
        "max_bad_rows separator list_separator quoted decimal encoding skip_lines column_names "
        "member"
    ),
    "features": (
        "ids min_count max_ids max_ids_by_column drop_stale_ids hash_rows hash_rows_by_column "
        "number_buckets bucket_edges multi_hot_sizes multi_hot_distribution"
    ),
    "model": (
        "kind embedding_dim bottom_layers top_layers cross_layers cross_rank projection_layers_1 "
        "projection_layers_2 transformer_layers transformer_width dropout import_path source_code"
    ),
    "train": (
        "epochs rehearsals batch_size max_steps_per_epoch drop_last shuffle micro_batches "
        "precision tf32 table_optimizer table_lr table_damping dense_optimizer dense_lr epsilon "
        "embedding_l2 warmup_fraction decay_fraction warmup_steps decay_start decay_steps "
        "keep_negatives validate_every patience target_auc keep_best compact_checkpoint "
        "only_new_rows sharding collectives"
    ),
    "quantize": "precision dense_precision max_auc_loss max_calibration_shift",
    "export": "formats",
    "promotion": "max_auc_loss max_calibration_loss min_rows",
}


def schema(record: Mapping[str, Any]) -> Record:
    """A stored schema. Release 0.1.0 stored no id rule: its format and its columns implied one."""
    if record.get("format") == "torchrec":
        rule = "torchrec"
    elif all(record.get(key) == columns for key, columns in _CRITEO_COLUMNS.items()):
        rule = "criteo"
    else:
        rule = "fnv1a-63"
    return {"id_rule": rule, **record}


def manifest(record: Record) -> Record:
    """The manifest of a stage's output, or of an export."""
    if isinstance(record.get("schema"), dict):
        record = record | {"schema": schema(record["schema"])}
    if record.get("stage") in ("train", "catch_up"):
        record = {"tables": "torchrec"} | record  # There was no other back end.
    return with_metrics(record)


def with_metrics(record: Record) -> Record:
    """A record that may have metrics as ``val`` and ``test``: a manifest, or a sweep's trial."""
    measured = (key for key in ("val", "test") if isinstance(record.get(key), dict))
    return record | {key: metrics(record[key]) for key in measured}


def metrics(record: Record) -> Record:
    """Stored metrics. Up to release 0.2.0 they had standard errors however few the clicks were."""
    if not record.keys() >= {"rows", "clicks", "auc_stderr"}:
        return record
    record, clicks = dict(record), record["clicks"]
    if record["auc_stderr"] == 0 or not is_enough(min(clicks, record["rows"] - clicks)):
        record["auc_stderr"] = None
    if "groups" in record and not (record["auc_stderr"] and is_enough(record["groups"])):
        record["group_auc_stderr"] = None
    if "intervals" in record:
        record["intervals"] = {
            key: interval
            for key, interval in record["intervals"].items()
            if record.get(f"{key}_stderr", record["auc_stderr"]) is not None
        }
    if "labels" in record:
        record["labels"] = {name: metrics(own) for name, own in record["labels"].items()}
    if "segments" in record:
        record["segments"] = {
            column: {value: metrics(own) for value, own in values.items()}
            for column, values in record["segments"].items()
        }
    return record


def logged_metrics(logged: Mapping[str, float]) -> dict[str, float]:
    """A run's metrics in MLflow, without the standard errors that ``metrics`` would drop."""

    def is_kept(key: str) -> bool:
        if not (found := re.fullmatch(r"(?:baseline_)?(.*?)((?:group_)?auc_stderr)", key)):
            return True
        prefix, name = found.groups()
        own = {k.removeprefix(prefix): v for k, v in logged.items() if k.startswith(prefix)}
        return metrics(own).get(name) is not None

    return {key: value for key, value in logged.items() if is_kept(key)}


def comparable_metrics(logged: Mapping[str, float], is_warm: bool) -> dict[str, float]:
    """A run's metrics in MLflow, without a baseline that learnt fewer rows than the model.

    A baseline without ``baseline_train_rows`` learnt only the run's last 500,000 training rows.
    """
    is_equal = "baseline_train_rows" in logged or not (is_warm or logged.get("rows_train", 0) > 5e5)
    return {k: v for k, v in logged.items() if is_equal or not k.startswith("baseline_")}


def lineage(record: Record, describe_chain: Callable[[], Record]) -> Record:
    """A run's ``lineage.json``, with the files that its warm starts have learnt.

    ``describe_chain`` finds the fields that it may lack. Its ``files`` are all the learnt ones that
    the run's checkpoint names, or none if that was freed.
    """
    if "parent" in record:
        return record
    chain, read = describe_chain(), {file["digest"] for file in record["files"]}
    learnt = {file["digest"]: file for file in chain["files"]}
    own = [
        file | {"read": True, "learnt": file["digest"] in learnt if learnt else None}
        for file in record["files"]
    ]
    inherited = [file for digest, file in learnt.items() if digest not in read]
    return record | chain | {"files": [*inherited, *own]}


def series_point(record: Record) -> Record:
    """A day of the champion's series, with its other labels' metrics."""
    labels = {name: metrics(own) for name, own in record.get("labels", {}).items()}
    return record | {"labels": labels}


def checkpoint_index(record: Record) -> Record:
    """A checkpoint's index, once its checksum has been verified.

    Format version 1 has no plan. Today's rules give the same one, unless ``validate_every`` is set:
    that ruled out automatic rehearsals, and let a validation within an epoch be the best.
    """
    train = record["recipe"].get("train", {})
    if "plan" not in record and train.get("validate_every"):
        plan = {"batch_size": 0, "rehearsals": train["rehearsals"] or 0, "best_within_epochs": True}
        record = record | {"plan": plan}
    return record | {"schema": schema(record["schema"])}


def data_profile(record: Record, positive: list[str] | None) -> Record:
    """The data checks' record. One that does not say what its label means gets ``positive``."""
    added: Record = {"positive": positive, "values": {}, "sketches": []}
    return added | record | {"schema": schema(record["schema"])}


def backfill_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """The MLflow tags of a backfill's run. In release 0.2.0, every version counted as passed."""
    return {"clickmill.backfill_passed": tags.get("clickmill.version", "0"), **tags}


def version_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """A model version's tags. Format 1 had one for each field of the record, and for each move."""
    fields = ("data_time", "best", "registered_by", "metrics_from")
    moves = {key: value for key, value in tags.items() if key.startswith("clickmill.move.")}
    folded = {*moves, *(f"clickmill.{field}" for field in fields)}
    kept = {key: value for key, value in tags.items() if key not in folded}
    if tags.get("clickmill.record"):
        return kept
    data_time, best = (tags.get(f"clickmill.{field}") for field in fields[:2])
    logged = map(json.loads, filter(None, moves.values()))  # Those who may not delete, empty.
    record = {
        "data_time": float(data_time or 0),
        "best": int(best) if best else None,
        "moves": sorted(logged, key=lambda move: move["time"]),
    }
    # The reason could be empty, and the tag outlived a later promotion by hand.
    reason, decision = kept.pop("clickmill.rolled_back", None), tags.get("clickmill.decision", "")
    if reason is not None and not decision.startswith("promoted to champion by"):
        kept["clickmill.rolled_back"] = reason or "rolled back by hand"
    return kept | {"clickmill.record": json.dumps(record)}


def description(text: str) -> str:
    """A run's or a version's description, without the unmarked head that releases to 0.2.0 gave."""
    head = r"\A\*\*Decision:\*\* .*\n\n\[Open the report\].*\n"
    text = re.sub(head, "**When it was registered**\n", text)
    return re.sub(r"\A\[Open the flow run in Prefect\]\(\S*\)", "", text)


def report(page: str) -> str:
    """A stored report. Up to release 0.2.0 it had no block for its version's present state."""
    if "<!--state-->" in page:
        return page
    style = ".state { background: #eff6ff; border-left: 4px solid #2563eb; padding: .4rem .75rem; }"
    page = page.replace("</style>", f"{style}\n</style>", 1)
    return page.replace("</h1>", "</h1>\n<!--state--><!--/state-->", 1)


def former_fingerprint(chosen: Record, keyed: Mapping[str, Record]) -> str:
    """The hash of a recipe by which releases 0.1.0 and 0.2.0 named runs, backfills and sweeps.

    ``chosen`` is what today's fingerprint hashes, and ``keyed`` has each section's full settings.
    """
    sections = [
        {key: keyed[name][key] for key in keys.split()} | chosen[name]
        for name, keys in _HASHED_DEFAULTS.items()
    ]
    catch_up = ["catch_up"] if chosen["catch_up"] else []
    others = [*sorted(chosen["time"].items()), *sorted(chosen["checks"].items())]
    return fingerprint([chosen["seed"], chosen["warm_start"], sections, *catch_up, *others])


def journal_claims(record: Record) -> set[tuple[str, str]]:
    """The claims inside a run's journal, where releases up to 0.2.0 kept one for each stage."""
    return set(record.get("keys", {}).items())
