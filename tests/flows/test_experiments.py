"""Sweeps, and runs from Python."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import clickmill
from clickmill.core.errors import UserError
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.experiments.sweep import Search, with_settings
from clickmill.operations.recipes import load_recipe
from clickmill.operations.run import Run
from clickmill.storage.workspace import Journal, Workspace
from flows.sweep import sweep
from tasks.sweep import free
from tests.commands import PROGRAMS, eventually, reused

NOTEBOOK = Path(__file__).parents[2] / "examples" / "from_logs_to_ranking.ipynb"


def test_a_sweep_outlives_a_diverged_trial_and_registers_nothing(user, run_flow, prefect):
    write_criteo(data := user.folder / "clicks.tsv", 12_000)
    settings = ["train.dense_optimizer=sgd", "train.dense_lr=1e30", "train.rehearsals=0"]
    recipe = load_recipe(None, [str(data)], [*settings, 'sweep.space={"train.dense_lr"=[0.05]}'])
    result = sweep(recipe=recipe, trials=2, parallel=2)
    diverged, best = result["trials"]
    assert "diverged" in diverged["error"]
    assert (best, best["settings"]) == (result["best"], {"train.dense_lr": 0.05})
    run = user.mlflow.get_run(best["mlflow_run_id"]).data
    assert run.tags["mlflow.parentRunId"] == result["mlflow_run_id"]
    assert run.metrics["result_val_auc"] == best["val"]["auc"]
    assert user.mlflow.search_registered_models() == []
    flow_run = {"flow_runs": {"id": {"any_": [run.tags["clickmill.flow_run_id"]]}}}
    shown = {each["key"]: each for each in prefect.api("artifacts/filter", flow_run)}
    assert shown["trials"]["data"] == 100
    assert shown["trials"]["description"] == f"2 of 2 done, best AUC {best['val']['auc']:.4f}"
    linked = re.findall(rf"{result['mlflow_run_id']}/artifacts/([\w.]+)", shown["sweep"]["data"])
    stored = {each.path for each in user.mlflow.list_artifacts(result["mlflow_run_id"])}
    assert {*linked} == {"trials.svg", "best.toml"} <= stored
    assert "<svg" in Path(result["chart"]).read_text()
    assert load_recipe(result["recipe"]).train.dense_lr == 0.05
    assert len([*user.workdir.glob("stages/train/*/*/spec.json")]) == 1
    assert "train" in reused(run_flow(data, *settings, "train.dense_lr=0.05", until="train"))


def test_one_test_click_gives_no_interval_and_no_verdict_anywhere(user, run_flow):
    write_criteo(data := user.folder / "clicks.tsv", 12_000)
    lines = data.read_text().splitlines(keepends=True)
    data.write_text("".join(lines[:-2000]))
    test = [f"{int(n == 0)}{line[1:]}" for n, line in enumerate(lines[-2000:])]
    (user.folder / "test.tsv").write_text("".join(test))
    result = run_flow(data, f'data.test_paths=["{user.folder}/test.tsv"]', "checks.enabled=false")
    assert result["val"]["auc_stderr"] > 0
    assert result["test"]["auc_stderr"] is result["exported_test"]["auc_stderr"] is None
    assert result["promoted"]
    assert any("only 1 click" in finding["message"] for finding in result["findings"])
    logged = user.mlflow.get_run(result["mlflow_run_id"]).data.metrics
    errors = [key for key in logged if key.endswith("stderr")]
    assert [key for key in errors if "result_val_unseen" not in key] == ["result_val_auc_stderr"]
    report = Path(result["report"]).read_text()
    assert "No verdict: the 2,000 test rows cannot rank the two (only 1 click)." in report
    assert not re.search(r'This model is|class="n (better|worse)', report)
    export = result["stages"]["export"]["path"]
    printed = user.run("compare", export, export, "test.tsv").stdout
    assert printed.count("not judged (only 1 click)") == 2


def search_on(recipe, record, trials):
    """Each trial's AUC is a known function of its table_lr, at every look."""
    search = Search(recipe, str(record), trials)
    while trial := search.ask():
        auc = 0.8 - 0.1 * abs(trial.settings["train.table_lr"] - 0.3)
        if any(search.should_prune(trial, n / 8, auc) for n in range(1, 9)):
            trial.state = "pruned"
        else:
            trial.state, trial.val = "finished", {"auc": auc, "auc_stderr": 0.001}
        search.tell(trial)
    return search


def test_a_search_prunes_and_goes_on_after_a_kill(tmp_path):
    recipe, record = load_recipe(settings=["train.table_lr=5"]), tmp_path / "search.json"
    before = search_on(recipe, record, 5).trials
    killed = Search(recipe, str(record), 20).ask()
    search = search_on(recipe, record, 20)
    assert search.trials[:5] == before
    assert (search.trials[5].settings, len(search.trials)) == (killed.settings, 20)
    assert before[0].settings["train.table_lr"] == 5
    assert search.best.val["auc"] > 0.79
    assert [trial.state for trial in search.trials].count("pruned") >= 3


def test_a_ranges_kind_is_its_settings(tmp_path):
    space = '{"train.decay_fraction"={low=0, high=1}, "train.batch_size"={low=64.0, high=512.0}}'
    search = Search(load_recipe(settings=[f"sweep.space={space}"]), str(tmp_path / "s"), 2)
    (own := search.ask()).state = "failed"
    search.tell(own)
    assert [*map(type, search.ask().settings.values())] == [float, int]


def test_a_table_s_entry_can_be_searched_though_the_recipe_lacks_it(tmp_path):
    (model := tmp_path / "net.py").write_text("")
    space = '{"model.params.depth"={low=1, high=4}, "model.params.rate"={low=0, high=0.5}}'
    recipe = load_recipe(settings=[f"model.import_path={model}:Net", f"sweep.space={space}"])
    search = Search(recipe, str(tmp_path / "s"), 2)
    (own := search.ask()).state = "failed"
    assert with_settings(recipe, own.settings).model.params == {}
    search.tell(own)
    drawn = with_settings(recipe, search.ask().settings).model.params
    assert {key: type(value) for key, value in drawn.items()} == {"depth": int, "rate": float}


@pytest.mark.parametrize("key", ["model.top_layers", "train.precision", "train.label_weights"])
def test_only_a_number_has_a_range(key):
    with pytest.raises(UserError, match="give a list of values"):
        load_recipe(settings=[f'sweep.space={{"{key}"={{low=1, high=2}}}}'])


def test_a_sweep_frees_nothing_in_a_store_that_others_may_use(tmp_path, monkeypatch):
    monkeypatch.setenv("CLICKMILL_STORE", str(tmp_path / "store"))
    workspace = Workspace.current(tmp_path / "work")
    output = Journal(workspace, "ours").store.produce("train", "key", lambda folder: {})
    free(Run(Journal(workspace, "ours"), load_recipe(), (), "", "sweep", None), "key")
    assert workspace.store.find("train", "key").id == output.id


@pytest.mark.parametrize("key", ["launch.image", "model.import_path", "train.nope", "train"])
def test_a_sweep_cannot_choose_code_or_rows(key):
    with pytest.raises(UserError, match="cannot be searched"):
        load_recipe(settings=[f'sweep.space={{"{key}"=["x"]}}'])


@pytest.mark.long
def test_the_notebook_runs(user, run_flow, monkeypatch):
    """In a folder with its own flows/ and tasks.py."""
    monkeypatch.setenv("PATH", f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": user.folder}}).execute()
    shown = "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", ()))
    assert re.search(r"^train +\d", shown, re.MULTILINE)
    assert 'data.categories from ["user"] to ["user", "item"]' in shown
    assert re.search(r"AUC within groups .* better", shown)
    assert float(re.search(r"true appeal: (\S+)", shown)[1]) > 0.8


def test_run_raises_the_runs_error(user, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # As in a notebook.
    with pytest.raises(ValueError, match="did you mean 'epochs'"):
        clickmill.run(data="clicks.tsv", settings={"train": {"epoch": 2}}, workdir=user.workdir)


@pytest.mark.long
def test_an_interrupt_stops_the_workers_and_a_killed_sweep_resumes(user, clicks):
    code = f"import clickmill; clickmill.run(data={str(clicks)!r}, settings=['train.epochs=5000'])"
    caller = user.start("-c", code, program=Path(sys.executable).name)
    eventually(user.workers)
    caller.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in caller.communicate(timeout=60)[1]
    assert not user.workers()

    words = ("sweep", "--data", clicks, "--trials", 3)
    killed = user.start(*words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def trials():
        return [
            t
            for f in user.workdir.glob("sweeps/*.json")
            for t in json.loads(f.read_text())["trials"]
        ]

    eventually(lambda: len(trials()) == 2 and user.workers())
    killed.kill()
    first, second = trials()
    resumed = user.json(*words)["trials"]
    assert {"settings", "val", "mlflow_run_id"} <= resumed[0].keys()
    assert resumed[0] == {key: first[key] for key in resumed[0]}
    assert (resumed[1]["settings"], len(resumed)) == (second["settings"], 3)
