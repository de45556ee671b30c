"""``clickmill compare``: two finished models on rows that neither has learnt."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from clickmill import storage
from clickmill.config.recipe import Recipe, form_settings, reading_config
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.shards import preprocess
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.row_sets import RowSet, Selection
from clickmill.data.shards.timeline import whole_files
from clickmill.data.sources.discovery import find_sources
from clickmill.formats.manifests import Header, to_record
from clickmill.operations.experiments.origins import Origin, changes, settings_of
from clickmill.operations.promotion.other_versions import Model, compare_models, stand_in
from clickmill.operations.registry import references
from clickmill.operations.registry.client import connect_existing
from clickmill.operations.registry.locating import export_at, is_in_mlflow
from clickmill.operations.run import Run
from clickmill.scorer.integrity import INPUTS_FILE
from clickmill.scorer.scorer import FORMAT_VERSION
from clickmill.storage.store import MANIFEST, Manifests, Spec, load_manifest
from clickmill.storage.workspace import Journal, Workspace

_MOST_ROWS = 2**21


@dataclass(frozen=True)
class _Side:
    """One of the two models: its export, and the run that it came from."""

    folder: str
    model: Model
    origin: Origin


def compare(
    workspace: Workspace,
    first: str,
    second: str,
    files: Sequence[str],
    events: Events,
    settings: Sequence[str] = (),
) -> dict[str, Any]:
    """What ``compare --json`` prints. Without files, the rows are either model's test rows."""
    journal = Journal(workspace, str(uuid.uuid4()))
    with ExitStack() as stack:
        sides = [stack.enter_context(_side(workspace, name)) for name in (first, second)]
        stack.callback(storage.remove, str(journal.folder))
        stack.enter_context(journal.running())
        if files:
            choices = [_rows_of_files(journal, sides[1], files, settings, events)]
        else:
            choices = [*filter(None, (_test_rows(journal, side) for side in sides[::-1]))]
        if not choices:
            raise UserError(
                "The test rows of these models are not in this work folder. Give files of "
                "labelled rows after the two models."
            )
        candidates = []
        for run, whole in choices:
            a, b = (s.model if files else stand_in(run, s.folder, whole)[0] for s in sides)
            candidates.append((a.unseen(b.unseen(whole)), whole, run, (a, b)))
        rows, whole, run, models = max(candidates, key=lambda each: each[0].rows)
        earlier = [
            name
            for name, side, model in zip((first, second), sides, models, strict=True)
            if model.unseen(whole).rows > side.model.unseen(whole).rows
        ]
        if not rows.rows:
            raise UserError(
                f"One of the models has learnt all {whole.rows:,} of these rows. Give files of "
                "later rows after the two models."
            )
        if rows.rows < whole.rows:
            events.info(f"{whole.rows - rows.rows:,} rows are left out, which a model has learnt.")
        label = rows.shards.schema.label
        for name, model in zip((first, second), models, strict=True):
            if model.schema.label != label:
                events.warn(
                    f"{name} predicts {model.schema.label}, and is measured against {label}. "
                    "Unless the column was only renamed, that is no fair comparison."
                )
        paired = compare_models(run, rows.sample(_MOST_ROWS), *models)
    if (auc := paired.difference("auc")) is None:
        raise UserError("These rows are all clicks, or all not. Give files with both.")
    return {
        "models": [first, second],
        "before_catch_up": earlier,
        "split": "files" if files else "test",
        "rows": len(paired.rows),
        "auc_difference": auc.change,
        "auc_interval": auc.interval,
        "metrics": [paired.before, paired.after],
        "differences": paired.lines(),
        **changes(sides[0].origin, sides[1].origin),
    }


@contextmanager
def _side(workspace: Workspace, name: str) -> Iterator[_Side]:
    origin, place = None, name
    if is_in_mlflow(name) or not (os.path.exists(name) or name.startswith(("s3:", ".", "/"))):
        client = connect_existing(workspace)
        target = references.resolve(client, name)
        origin, place = Origin.of_run(client, target.run), f"runs:/{target.run_id}/export"
    with export_at(place, workspace) as folder:
        if not os.path.exists(os.path.join(folder, MANIFEST)):
            raise UserError(
                f"{name} has no {MANIFEST}, which says what it has learnt. Give an export that a "
                "run has made."
            )
        if origin is None:
            spec = storage.read_optional(os.path.join(folder, "spec.json"), 1)
            files = {source["path"]: source["digest"] for source in spec.get("sources", ())}
            origin = Origin(settings_of(spec["recipe"]) if spec else {}, files, {})
        model = Model.exported(folder)
        yield _Side(folder, model, replace(origin, learnt=model.trained_on.ranges))


def _test_rows(journal: Journal, side: _Side) -> tuple[Run, RowSet] | None:
    inputs, store = load_manifest(side.folder, Header).inputs, journal.store
    shards, features = (store.locate(s, inputs.get(s, "")) for s in ("preprocess", "features"))
    if shards is None or features is None:
        return None
    spec = Spec.read(storage.join(shards, "spec.json"))
    negatives = side.origin.settings.get("data.logged_negatives", spec.recipe.data.logged_negatives)
    recipe = spec.recipe.changed("data", logged_negatives=negatives)
    run = Run(journal, recipe, spec.sources, "", "command", None)
    return run, RowSet.open(shards, features, "test")


def _rows_of_files(
    journal: Journal, side: _Side, files: Sequence[str], settings: Sequence[str], events: Events
) -> tuple[Run, RowSet]:
    """The files' rows as shards, in which the rows that a model has learnt can be found."""
    schema, store = side.model.schema, journal.store
    form = storage.read_required(os.path.join(side.folder, INPUTS_FILE), FORMAT_VERSION)["files"]
    paths = [file if "://" in file else os.path.abspath(file) for file in files]
    chosen = form_settings(settings, "logged_negatives", "max_bad_rows", "exclude")
    config = reading_config(schema, form, {"paths": paths, "id_rule": None}, chosen)
    if schema.format != "torchrec":
        config = config.model_copy(update={"id_rule": schema.id_rule})
    recipe = Recipe().model_copy(update={"data": config})
    sources = tuple(find_sources(recipe.data, store.root))
    columns = config.columns
    if schema.calendar and schema.clock and columns.clock:  # Refuse the times that scoring does.
        columns = columns.with_clock(replace(columns.clock, traits=schema.clock.traits))

    def build(folder: str) -> dict[str, Any]:
        spec = Spec("preprocess", recipe, store.root, folder, sources=sources)
        parsed = preprocess.parse_files(spec, columns, events)
        return to_record(preprocess.list_shards(spec, columns, parsed, events))

    contents = [source.content for source in sources]
    key = fingerprint(["compare", contents, config.parse_key(columns), config.max_bad_rows])
    manifests = Manifests({"preprocess": store.produce("columns", key, build).path})
    shards = Shards.of(manifests)
    shards.schema = replace(shards.schema, segment_values=schema.segment_values)
    rows = RowSet(shards, Selection(whole_files(manifests.preprocess.files)), shards.block_rows)
    return Run(journal, recipe, sources, "", "command", None), rows
