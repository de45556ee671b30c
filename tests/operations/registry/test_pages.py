"""The pages in MLflow after each way that a version's state changes, on a real store."""

import html
import json
import re
from dataclasses import asdict

import pytest
from mlflow import MlflowClient

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.findings import Finding
from clickmill.operations.registry import aliases, artifacts, lineage, pages, runs, series, versions
from clickmill.operations.registry.lock import locked
from clickmill.operations.registry.references import export_place, resolve

REPORT = "<style></style><h1>ctr</h1>\n<!--state--><!--/state-->\n<p>As of the run</p>"
NOTE = "mlflow.note.content"
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d UTC"


@pytest.fixture
def made(client, add_version):
    """The runs of three versions, of which none has an alias."""
    found = {number: add_version(f"export{number}") for number in (1, 2, 3)}
    for number, run_id in found.items():
        finish(client, run_id, number, "not considered for champion")
    return found


def finish(client, run_id, number, decision):
    runs.set_tags(client, run_id, {runs.VERSION: str(number), runs.DECISION: decision})
    client.log_text(run_id, REPORT, lineage.REPORT)
    client.set_terminated(run_id)
    pages.close_run(client, "ctr", run_id, ["Rows: 1,000"], pytest.fail)


def by_run(client, alias, number, reason, run_id="another"):
    with locked(client, "ctr") as lock:
        if alias == "champion":
            aliases.set_champion(lock, number, reason, run_id)
        else:
            aliases.move(lock, alias, number, reason, run_id)
        aliases.record_decision(lock, {number: reason}, pytest.fail)


def first_line(markdown):
    return markdown.partition(" <!--state-->\n")[0]


def state(client, number):
    """What a version's page says first. Its run and its report must begin with the same."""
    version = client.get_model_version("ctr", str(number))
    said = first_line(version.description)
    note = client.get_run(version.run_id).data.tags[NOTE]
    link = rf"\[open the report\]\(#/\S+/{version.run_id}/artifacts/report.html\S+\)"
    assert re.fullmatch(rf"Version {number} today \({link}\)\. {re.escape(said)}", first_line(note))
    report = artifacts.read(client, version.run_id, lineage.REPORT).decode()
    shown = re.search(r'</h1>\n<!--state--><p class="state">(.*)</p><!--/state-->\n', report)[1]
    assert html.unescape(shown) == f"<b>Version {number} today.</b> {said}"
    assert report.endswith("<p>As of the run</p>")
    assert version.description.count("Rows: 1,000") == 1
    return re.sub(TIME, "T", said).replace(aliases.user(), "me")


def model_page(client):
    return client.get_registered_model("ctr").description


def test_every_change_of_state_reaches_every_page(client, made):
    assert state(client, 1).startswith("Never the champion.")
    assert first_line(model_page(client)) == "No version serves, as there is no champion."

    by_run(client, "champion", 1, "it is the first version")
    by_run(client, "challenger", 2, "It is worse.")
    assert (
        state(client, 1) == "Champion since T. It was promoted by a run: it is the first version."
    )
    assert state(client, 2) == (
        "Challenger since T, and not serving. It was held back by a run: It is worse."
    )
    assert "Version 2: Challenger since" in model_page(client)

    by_run(client, "challenger", 3, "It leaks.")
    assert (
        state(client, 2) == "Held back on T by a run: It is worse. It is no longer the challenger."
    )

    aliases.promote(client, "ctr/2", "fine")
    aliases.promote(client, "ctr/3", "no leak")
    assert state(client, 1) == "Replaced by version 2 as the champion on T."
    assert state(client, 3) == "Champion since T. It was promoted by me: no leak."
    assert "Challenger" not in model_page(client)

    aliases.rollback(client, "ctr", "slow")
    assert state(client, 2) == "Champion again since T. Version 3 was rolled back by me: slow."
    assert re.match(r"Version 2 serves\..*: slow\.", model_page(client))

    aliases.rollback(client, "ctr", "")
    assert state(client, 1).startswith("Champion again since T. Version 2 was rolled back by me")
    assert state(client, 2).startswith("Rolled back on T by me: rolled back by hand. Version 1 ")
    assert state(client, 3) == "Rolled back on T by me: slow. Version 2 took its place."

    aliases.promote(client, "ctr/3", "it was the network")
    assert state(client, 3) == "Champion since T. It was promoted by me: it was the network."
    aliases.promote(client, "ctr/1", "caution")
    assert state(client, 3) == "Replaced by version 1 as the champion on T."
    known = versions.list_versions(client, "ctr")
    assert [len(version.tags) for version in known] == [4, 5, 4]
    assert known[1].tags["clickmill.decision"].startswith("rolled back by")


def test_a_version_links_to_the_report_of_the_run_that_promoted_it(client, workspace, made):
    later = runs.open_run(client, workspace, Recipe(name="ctr"), "later", {runs.FLOW_RUN: "later"})
    by_run(client, "champion", 2, "better", later.info.run_id)
    finish(client, later.info.run_id, 2, "promoted to champion: better")

    assert state(client, 2) == "Champion since T. It was promoted by a run: better."
    description = client.get_model_version("ctr", "2").description
    assert f"/runs/{later.info.run_id}/artifacts/report.html" in description
    assert "It was promoted by this run." in client.get_run(later.info.run_id).data.tags[NOTE]


def test_a_move_in_mlflow_s_own_ui_shows_at_the_next_refresh(client, made):
    aliases.promote(client, "ctr/1", "first")
    client.set_registered_model_alias("ctr", "champion", "2")
    aliases.promote(client, "ctr/2", "it is already")
    assert state(client, 1) == "Former champion, replaced by a move outside clickmill."
    assert state(client, 2) == "Champion, by a move that was made outside clickmill."


def test_what_users_wrote_in_a_description_stays(client, made):
    version = client.get_model_version("ctr", "1")
    client.update_model_version("ctr", "1", f"Above\r\n{version.description}\n\nBelow")
    client.update_registered_model("ctr", "Owned by the ads team")
    for number in (1, 2):
        aliases.promote(client, f"ctr/{number}", "<!--/state--> <!--state-->")

    description = client.get_model_version("ctr", "1").description
    assert state(client, 1) == "Replaced by version 2 as the champion on T."
    assert re.search("(?s)-->\n\nAbove.*Rows.*Below$", description)
    assert model_page(client).endswith("-->\n\nOwned by the ads team")
    assert description.count("<!--") == model_page(client).count("<!--") == 3


def test_a_page_that_cannot_be_written_stops_no_rollback_and_is_written_later(
    client, made, monkeypatch
):
    def refuse(*args):
        raise PermissionError("Permission denied")

    for number in (1, 2):
        aliases.promote(client, f"ctr/{number}", "better")
    with monkeypatch.context() as patched:
        patched.setattr(artifacts, "rewrite", refuse)
        assert aliases.rollback(client, "ctr", "slow", (warnings := []).append).version == 1
    assert "Permission denied" in warnings[0]
    assert client.get_model_version("ctr", "2").description.startswith("Rolled back on")

    aliases.promote(client, "ctr/1", "it is already", pytest.fail)
    assert state(client, 2).startswith("Rolled back on")


@pytest.mark.parametrize("alias_moves", [False, True])
def test_a_move_that_was_cut_short_is_logged_if_it_was_made(client, made, monkeypatch, alias_moves):
    aliases.promote(client, "ctr/1", "first")
    set_alias = MlflowClient.set_registered_model_alias

    def interrupted(*args):
        if alias_moves:
            set_alias(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(MlflowClient, "set_registered_model_alias", interrupted)
        aliases.promote(client, "ctr/2", "second")
    aliases.promote(client, "ctr/3", "third")

    expected = ["first", "second", "third"] if alias_moves else ["first", "third"]
    assert [move.reason for move in versions.history(client, "ctr")] == expected


def test_the_model_s_page_shows_the_champion_s_days_and_that_it_degraded(client, made):
    aliases.promote(client, "ctr/1", "first")
    assert "has not been measured on a new day" in model_page(client)
    for day, auc in ((1, 0.8), (2, 0.61)):
        point = series.Point(f"2030-01-0{day}", 1, 5000, auc, 0.01, 1.02, 4e9, clicks=900)
        series.add(client, "ctr", made[3], point)
    lineage.write_findings(client, made[3], [Finding("degraded", "note", "It has degraded.")])
    pages.close_run(client, "ctr", made[3], [], pytest.fail)

    page = model_page(client).replace("&emsp;", "")
    assert "version 1 on 2030-01-02: AUC 0.6100, calibration 1.020 on 5,000 rows" in page
    assert "**It has degraded.**" in page
    assert "| AUC | 0.8000 | 0.6100 |" in page


def test_a_version_with_a_tag_for_each_field_keeps_its_record_and_gets_today_s_pages(
    client, add_version
):
    client.create_registered_model("ctr")
    for number in (1, 2):
        run_id = add_version(f"export{number}", "other")
        move = versions.Move(number, "champion", number, number - 1 or None, "ann", "better")
        tags = {
            "clickmill.format": "1",
            "clickmill.data_time": "12.5",
            "clickmill.best": "1",
            "clickmill.decision": "promoted to champion by ann: better",
            "clickmill.rolled_back": "once, before it was promoted again",
            f"clickmill.move.champion.{number}000": json.dumps(asdict(move)),
        }
        text = "**Decision:** promoted\n\n[Open the report](#/a) · [Open the run](#/b)\n\n- Rows"
        client.create_model_version("ctr", "runs:/x/export", run_id, tags, description=text)
    client.set_registered_model_alias("ctr", "champion", "2")
    assert versions.rollback_reason(client.get_model_version("ctr", "1")) is None

    aliases.rollback(client, "ctr", "slow")

    first, second = versions.list_versions(client, "ctr")
    assert [move.version for move in versions.history(client, "ctr")] == [1, 2, 1]
    assert (versions.record_of(second).data_time, versions.record_of(second).best) == (12.5, 1)
    assert (versions.rollback_reason(first), versions.rollback_reason(second)) == (None, "slow")
    assert first.tags.keys() == {"clickmill.format", "clickmill.decision", "clickmill.record"}
    assert "promoted" not in second.description
    assert second.description.endswith("**When it was registered**\n\n- Rows")


def test_a_move_rewrites_its_own_versions_first_and_a_run_the_rest(client, made, monkeypatch):
    for number in (1, 2):
        aliases.promote(client, f"ctr/{number}", "better")
    described = client.get_model_version("ctr", "3").description
    client.update_model_version("ctr", "3", stale := f"Stale {described}")
    monkeypatch.setattr(pages, "_MOST_AT_A_MOVE", 2)
    aliases.rollback(client, "ctr", "slow")
    assert (state(client, 1)[:14], state(client, 2)[:11]) == ("Champion again", "Rolled back")
    assert client.get_model_version("ctr", "3").description == stale
    pages.close_run(client, "ctr", made[1], [], pytest.fail)
    assert client.get_model_version("ctr", "3").description == described


def test_a_stored_report_disowns_a_baseline_that_learnt_fewer_rows(client, made):
    for number, logged in ((1, {}), (2, {}), (3, {"baseline_train_rows": 21_000})):
        runs.log_metrics(client, made[number], {"baseline_test_auc": 0.6, **logged})
        if number > 1:
            client.set_tag(made[number], "clickmill.warm_start", made[1])
        aliases.promote(client, f"ctr/{number}", "better")
    reports = [artifacts.read(client, run_id, lineage.REPORT) for run_id in made.values()]
    assert [report.count(b"Ignore the logistic regression") for report in reports] == [0, 1, 0]


@pytest.mark.parametrize(
    ("tag", "edited", "advice", "mended"),
    [
        ("record", "{", "empty the tag", ""),
        ("record", '{"data_time": "today", "moves": []}', "empty the tag", ""),
        ("format", "two", "set its tag clickmill.format back to 2", "2"),
    ],
)
def test_the_advice_on_an_edited_tag_works(client, add_version, tag, edited, advice, mended):
    add_version("export")
    # This is how a user without the right to delete has left an earlier format's tag.
    client.set_model_version_tag("ctr", "1", "clickmill.move.champion.1000", "")
    client.set_model_version_tag("ctr", "1", f"clickmill.{tag}", edited)
    with pytest.raises(UserError, match=f"Version 1 of ctr .*{advice}"):
        aliases.promote(client, "ctr/1", "better")
    client.set_model_version_tag("ctr", "1", f"clickmill.{tag}", mended)
    assert aliases.promote(client, "ctr/1", "better")[1].version == 1


def test_a_version_belongs_to_its_run_and_outlives_the_one_that_holds_its_files(client, workspace):
    recipe = Recipe(name="ctr")
    killed, later = (
        runs.open_run(client, workspace, recipe, "x", {runs.FLOW_RUN: each}).info.run_id
        for each in ("killed", "later")
    )
    for run_id in (killed, later):
        held_by = artifacts.publish(client, "ctr", run_id, "export", "id", lambda: None)
    assert versions.register(client, "ctr", "id", held_by, 0.0, later).run_id == later
    client.delete_run(killed)
    assert export_place(client, resolve(client, "ctr/1"))[0] == killed


@pytest.mark.parametrize("title", ["2030-01-05", 'it\'s "100%" of_it\\ 夜', "x" * 300])
def test_runs_of_one_title_get_different_names(client, workspace, title):
    def name(flow_run):
        tags = {runs.FLOW_RUN: flow_run}
        return runs.open_run(client, workspace, Recipe(), title, tags, " ctr").info.run_name

    kept = title[:120]
    expected = [f"{kept} ctr", f"{kept} #2 ctr", f"{kept} #3 ctr", f"{kept} #2 ctr"]
    assert [name(flow_run) for flow_run in "abcb"] == expected
