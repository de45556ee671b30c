"""What users of each release rely on must still be there: its surface, outputs and deployments.

Never rewrite a release's files: when a test here fails, the code has broken a promise.
"""

import json
import re
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
from prefect.flows import load_flow_from_entrypoint

from tests.commands import User
from tests.releases.surface import (
    ARCHIVES,
    POOL,
    WRITTEN_IN,
    beside,
    breaks,
    json_keys,
    prefect_with_pool,
    probe,
    unpack,
    without_interval,
)
from tests.servers import stopped_after


def read(archive, kind, folder=WRITTEN_IN):
    text = beside(archive, kind).read_text(encoding="utf-8")
    return json.loads(text.replace(str(WRITTEN_IN), str(folder)))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def archive(request):
    return request.param


@pytest.fixture(scope="module")
def prefect(tmp_path_factory):
    with prefect_with_pool(tmp_path_factory.mktemp("server")) as started:
        yield started


@pytest.fixture(scope="module")
def probed(archive, prefect, tmp_path_factory):
    """A future of the current surface and of what was printed. Tests go on beside the probe."""
    user = unpack(archive, tmp_path_factory.mktemp("probed"))
    user.settings.update(prefect[1])
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(probe, user)


@pytest.mark.usefixtures("probed")
def test_its_deployment_runs_on_a_worker(archive, prefect, tmp_path):
    (servers, settings), user = prefect, unpack(archive, tmp_path / "user")
    stored = read(archive, "deployment", user.folder)
    flow = servers.api("flows/", {"name": stored["flow"]})
    # Under its own name, the probe's `deploy` would replace it.
    body = stored["deployment"] | {"flow_id": flow["id"], "name": archive.name}
    deployment = servers.api("deployments/", body)
    created = servers.api(f"deployments/{deployment['id']}/create_flow_run", {})

    owner = User(tmp_path / "worker", settings)
    (owner.folder / "uvicorn.py").unlink()
    start = ("worker", "start", "--pool", POOL, "--type", "process")
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with stopped_after(owner.start(*start, program="prefect", **silent)):
        ended = servers.ended(created["id"])

    assert ended["state_name"] == "Completed", servers.logs(created["id"])
    (run,) = user.mlflow.search_runs(["1"], f"tags.`clickmill.flow_run_id` = '{created['id']}'")
    assert (run.info.status, run.data.tags["clickmill.trigger"]) == ("FINISHED", "deployment")
    assert user.mlflow.get_model_version_by_alias("criteo", "champion").version == 1


def test_its_work_folder_reruns_to_the_same_model_and_keeps_its_champion(probed):
    result, first = probed.result()[1]["run"], probed.result()[1]["runs"]["runs"][-1]
    assert result["test"]["auc"] == pytest.approx(first["test_auc"], abs=1e-3)
    assert (result["champion"], result["promoted"]) == (1, False)


def test_its_sweep_is_found_again(archive, probed):
    with tarfile.open(archive) as tar:
        records = [each for each in tar if re.search(r"/sweeps/.*\.json$", each.name)]
        then = [trial for each in records for trial in json.load(tar.extractfile(each))["trials"]]
    now = probed.result()[1].get("sweep", {"trials": []})["trials"]
    assert [each["mlflow_run_id"] for each in now] == [each["mlflow_run_id"] for each in then]
    assert then or archive.name.startswith("0.1.0")


def test_its_surface_is_still_there(archive, probed):
    then = read(archive, "surface")
    assert all(
        then[part] for part in ("commands", "recipe", "json", "components", "flow", "python")
    )
    now, printed = probed.result()
    too_few = {f"json {form} {key}" for form in printed for key in without_interval(printed[form])}
    found = [each for each in breaks(then, now) if each not in too_few]
    assert not found, "\n".join(found)


def test_its_other_deployments_find_their_flows_and_keep_valid_parameters(archive):
    for name, stored in read(archive, "deployment").get("others", {}).items():
        flow = load_flow_from_entrypoint(stored["entrypoint"])
        days = {"from_day": "2021-03-01", "to_day": "2021-03-02"} if "backfill" in name else {}
        valid = flow.validate_parameters(stored["parameters"] | days)
        assert (flow.name, valid["recipe"].name) == (name, "criteo")


def test_the_json_of_every_command_is_recorded(archive):
    surface = read(archive, "surface")
    recorded = {form.split()[0] for form in surface["json"]}
    with_json = {name for name, flags in surface["commands"].items() if "--json" in flags}
    # The demo would have to train, and prints the result of `run`.
    assert with_json - recorded == {"demo"}


def test_only_additions_pass(archive):
    then = read(archive, "surface")
    now = deepcopy(then)
    now["commands"]["new"] = {"argument 1": {"required": True}}
    now["commands"]["run"]["--new"] = {"required": False}
    now["recipe"]["model.kind"]["takes"].append('"wide"')
    assert breaks(then, now) == []

    del now["commands"]["run"]["--promote"]
    now["commands"]["run"]["--new"]["required"] = True
    now["recipe"]["model.kind"]["takes"].remove('"dlrm"')
    now["recipe"]["train.epochs"]["default"] = "2"
    assert sorted(breaks(then, now)) == [
        "commands run --new is new and required",
        "commands run --promote is gone",
        'recipe model.kind takes has lost "dlrm"',
        "recipe train.epochs default was 1 and is 2",
    ]


def test_a_nested_json_key_is_missed_and_so_is_its_type():
    then = json_keys({"runs": [{"version": 1, "error": None, "user": "ann"}]})
    now = json_keys({"runs": [{"version": "1", "error": "failed"}]})
    assert breaks(then, now) == ["runs[].version has lost integer", "runs[].user is gone"]
