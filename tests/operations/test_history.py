"""Which journals, digests and logs retention frees, in a real work folder."""

import os
import time
from dataclasses import asdict, replace

import pytest

from clickmill.data.files.listing import ListedFile
from clickmill.data.sources.digests import identify
from clickmill.operations.history import Expiry, free_files, spent_journals
from clickmill.storage import logs
from clickmill.storage.workspace import Journal, Workspace

DAY = 86_400


@pytest.fixture
def workspace(tmp_path):
    (workspace := Workspace(tmp_path / "work")).logs.mkdir(parents=True)
    return workspace


def now(workspace, name="ctr", **options):
    # A file's time comes from a coarser clock.
    return Expiry(workspace, name, time.time() + 0.05, **options)


def ran(workspace, id, *keys, name="ctr", **fields):
    """The journal of a run that used the outputs with these keys, as ``STAGE/KEY``."""
    journal = Journal(workspace, id)
    journal.write(**{"name": name, "state": "finished"} | fields)
    for key in keys:
        journal.note(journal.store.produce(*key.split("/"), lambda _: {}))
    return journal


def log(workspace, name, days_old, text="line\n"):
    (path := workspace.logs / name).write_text(text)
    os.utime(path, (time.time() - days_old * DAY,) * 2)
    return path


def test_only_a_name_s_old_and_ended_journals_are_spent(workspace):
    old, other = ran(workspace, "old"), ran(workspace, "other", name="other")
    ran(workspace, "killed", state="running")
    with ran(workspace, "retried").running():
        assert spent_journals(Expiry(workspace, "ctr", time.time() - DAY)) == []
        assert spent_journals(now(workspace)) == [old]
        assert spent_journals(now(workspace, None)) == [other, old]


def test_a_journal_stays_while_it_is_the_newest_to_name_a_stored_output(workspace):
    repeated = ran(workspace, "first", "train/a")
    champion = ran(workspace, "champion", "train/a", "export/a")
    ran(workspace, "rival", "train/b").claim("export", "a")
    (stopped := ran(workspace, "stopped")).store.produce("profile", "day", lambda _: {})
    assert spent_journals(now(workspace)) == [repeated]

    gone = {output.path for output in champion.outputs().values()}
    gone.add(workspace.store.find("profile", "day").path)
    assert spent_journals(now(workspace), gone) == [stopped, champion, repeated]


def test_an_experiment_s_journal_does_not_replace_the_schedule_s(workspace):
    earlier = ran(workspace, "earlier", "preprocess/a", trigger="schedule")
    ran(workspace, "night", "preprocess/a", trigger="schedule")
    ran(workspace, "experiment", "preprocess/a", trigger="command")
    assert spent_journals(now(workspace)) == [earlier]


def test_digests_stay_while_a_journal_has_their_file(workspace, tmp_path):
    def digest(*names):
        files = [ListedFile(str(tmp_path / name)) for name in names]
        return [*map(asdict, identify(files, workspace.store.root, names).values())]

    for name in "abc":
        (tmp_path / name).write_text(name)
    ran(workspace, "other", name="other", sources=digest("c"))
    kept = {*workspace.root.glob("stages/digests/*")}
    old = ran(workspace, "old", sources=digest("a", "b"))

    freed = free_files(now(workspace), [old])

    assert [item.what for item in freed] == ["journal", "digest", "digest", "digest"]
    assert {*workspace.root.glob("stages/digests/*")} == kept


def test_an_old_log_goes_unless_it_is_in_use_or_a_kept_run_s(workspace):
    old, recent, in_use, theirs = (
        log(workspace, f"20300101-000000-{pid}.log", days) for pid, days in enumerate([9, 1, 9, 9])
    )
    own_notes = log(workspace, "notes.log", 9)
    ran(workspace, "other", name="other", log=theirs.name)
    expiry = Expiry(workspace, "ctr", time.time() - 7 * DAY)

    with logs.open_log(in_use):
        planned = free_files(replace(expiry, dry_run=True), [])
        assert free_files(expiry, []) == planned

    assert [(item.location, item.bytes) for item in planned] == [(str(old), 5)]
    assert {*workspace.logs.iterdir()} == {recent, in_use, theirs, own_notes}


@pytest.mark.parametrize("name", ["up.log", "prefect-server.log"])
def test_a_log_that_never_ends_keeps_only_its_recent_lines(workspace, monkeypatch, name):
    start, path = time.time(), workspace.logs / name
    with logs.open_log(path) as writer:
        for day in range(30):
            moment = start + day * DAY
            monkeypatch.setattr(time, "time", lambda moment=moment: moment)
            writer.write(f"{day}\n".encode())
            writer.flush()
            os.utime(path, (moment, moment))
            free_files(Expiry(workspace, "ctr", moment - 3.5 * DAY), [])
    lines = [line for each in sorted(workspace.logs.iterdir()) for line in each.read_text().split()]
    assert lines == ["26", "27", "28", "29"]
