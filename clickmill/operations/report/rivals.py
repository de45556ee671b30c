"""The report's comparisons of the trained model: with the champion and with logistic regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.checkpoints.index import read_index
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import MetricSpec, of_label
from clickmill.operations.promotion.other_versions import Model, cached, compare_models, rival_of
from clickmill.operations.registry import versions
from clickmill.operations.registry.lineage import Chain
from clickmill.operations.run import Outputs, Run
from clickmill.storage.store import Manifests

#: The size of the sample of test rows on which the model is compared with the champion.
_COMPARED_ROWS = 2**18
#: Part of the baseline's cache key. Raise it when the same model would get another baseline.
_BASELINE_VERSION = 3
_REGRESSION = "Logistic regression"
#: A warm start tests on a share of its new rows. On fewer, two fits of one regression can differ
#: by over 0.01 of AUC.
_LEAST_WARM_TEST_ROWS = 2000


@dataclass(frozen=True)
class Rival:
    """Another model's ``Comparison.lines`` with this one. If there are none, the note says why."""

    title: str
    note: str
    lines: Sequence[Mapping[str, Any]] = ()


def against_champion(run: Run, outputs: Outputs) -> Rival:
    """The trained model against the version that was the champion when the run began."""
    if (number := run.champion) is None:
        return Rival("Champion", "there was none when this run began")

    def score() -> dict[str, Any]:
        model, rows, note = rival_of(run, number, RowSet.of(Manifests.of(outputs), "test"))
        trained = Model.measured(outputs["train"].path, None)
        paired = compare_models(run, rows.sample(_COMPARED_ROWS), model, trained)
        return {"lines": paired.lines(), "note": note}

    title = f"Version {number}"
    try:
        export = versions.get_version(run.client, run.recipe.name, number).tags.get(versions.EXPORT)
        if "export" in outputs and export == outputs["export"].id:
            return Rival(title, f"version {number} is this same model")
        measured = cached(run, "comparison", [outputs["train"].id, export or number], score)
    except UserError as error:
        return Rival(title, f"version {number} cannot be scored: {str(error).rstrip('.')}")
    if not measured["lines"]:
        return Rival(title, f"version {number} was trained on all of these test rows")
    note = f"version {number}, on the rows it was not trained on{measured['note']}"
    return Rival(title, note, measured["lines"])


def against_regression(run: Run, outputs: Outputs, chain: Chain) -> Rival:
    """The trained model against a logistic regression on the same rows, whose metrics it logs."""
    manifests = Manifests.of(outputs)
    if why := _unequal_rows(run, manifests, chain):
        return Rival(_REGRESSION, why)
    if chain.parent and (tested := manifests.features.rows["test"]) < _LEAST_WARM_TEST_ROWS:
        why = f"a warm start needs {_LEAST_WARM_TEST_ROWS:,} test rows for it, and has {tested:,}"
        return Rival(_REGRESSION, why)
    key = [outputs["train"].id, _BASELINE_VERSION]
    found = cached(run, "baseline", key, lambda: _measure_regression(run, manifests))
    rows = found["train_rows"]
    if "test" not in found:
        why = f"it is fitted on at most {found['most_rows']:,} rows, and this model learnt {rows:,}"
        return Rival(_REGRESSION, why)
    run.log_metrics("baseline_test", found["test"], only=("auc", "auc_stderr", "rows"))
    run.log_metrics("baseline_train", {"rows": rows})
    return Rival(_REGRESSION, f"Both learnt the same {rows:,} rows", found["lines"])


def _unequal_rows(run: Run, manifests: Manifests, chain: Chain) -> str | None:
    """Why the run cannot give a regression just the rows that its model has learnt."""
    features, read = manifests.features, {file.digest for file in manifests.preprocess.files}
    if absent := features.trained_on.ranges.keys() - read:
        return (
            f"this model has also learnt {len(absent):,} earlier file(s) that this run does not "
            "read, so the two would not have learnt the same rows"
        )
    checkpoint = storage.join(manifests.folders["train"], manifests.train.checkpoint)
    if not read_index(checkpoint).progress["whole_epoch"]:
        return "this model did not finish an epoch, so the two would not have learnt the same rows"
    shares = {*chain.keep_negatives}
    if chain.parent and not chain.parent["mlflow_run_id"] and (at := run.resolved.train.warm_start):
        shares.add(read_index(at).settings("train")["keep_negatives"])
    if len(shares) > 1:
        return (
            "this model's ancestors had another train.keep_negatives, so the two would not have "
            "learnt the same rows"
        )
    return None


def _measure_regression(run: Run, manifests: Manifests) -> dict[str, Any]:
    from clickmill.modeling.evaluation.baseline import fit_baseline, learnt_rows, most_rows
    from clickmill.modeling.evaluation.measuring import LabelledRows
    from clickmill.modeling.evaluation.stored_scores import held_out_sample, read_scores
    from clickmill.modeling.features.encoder import load_encoder

    encoder, learnt = load_encoder(manifests.folders["features"]), learnt_rows(manifests)
    if learnt.rows > (most := most_rows(encoder, learnt)):
        return {"train_rows": learnt.rows, "most_rows": most}
    logged = run.recipe.data.logged_negatives
    score = fit_baseline(encoder, learnt, RowSet.of(manifests, "val"), logged)
    rows = LabelledRows.of(held_out_sample(manifests, "test"), run.recipe)
    schema = rows.spec.schema
    spec = MetricSpec(schema.with_extras(filter(None, [schema.weight, schema.group])), 1 / logged)
    scored, baseline = rows.scores(score, Events(), "")
    trained = of_label(read_scores(manifests, "test"))
    paired = Comparison(spec, scored, (baseline, trained), rows.drawn_from)
    test = paired.before
    if rows.drawn_from:  # In MLflow it stands beside test_auc, which is of all test rows.
        swapped = Comparison(spec, scored, (trained, baseline), rows.drawn_from)
        test = swapped.estimate(manifests.evaluate.test)
    return {"train_rows": learnt.rows, "test": test, "lines": paired.lines()}
