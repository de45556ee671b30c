import json
import tarfile
import threading
from pathlib import Path

import pytest

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.storage.event_log import EventReader, logged_events
from clickmill.storage.store import Store
from tests.releases.surface import ARCHIVES


def fail(folder):
    storage.write_bytes(storage.join(folder, "half"), b"done")
    raise KeyboardInterrupt


def test_an_unfinished_attempt_is_continued_and_a_finished_one_reused(tmp_path):
    store = Store(str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        store.produce("train", "k", fail)
    assert store.find("train", "k") is None
    output = store.produce("train", "k", lambda folder: {"found": storage.names(folder)})
    assert (output.manifest["found"], output.reused) == (["half"], False)
    again = store.produce("train", "k", fail)
    assert (again.id, again.reused) == (output.id, True)


def test_a_redo_overwrites_nothing_and_happens_once_for_each_token(tmp_path):
    store = Store(str(tmp_path))
    first = store.produce("train", "k", lambda _: {"value": 1})
    with pytest.raises(KeyboardInterrupt):
        store.produce("train", "k", fail, redo="interrupted")
    assert store.find("train", "k").id == first.id
    second = store.produce("train", "k", lambda folder: {"value": storage.names(folder)}, redo="a")
    assert (first.manifest["value"], second.manifest["value"]) == (1, ["half"])
    assert store.produce("train", "k", fail, redo="a").id == second.id
    assert store.find("train", "k").id == second.id


def test_a_second_run_waits_for_the_holder_and_reuses_its_work(tmp_path):
    store, waiting, results = Store(str(tmp_path)), threading.Event(), []
    second = threading.Thread(
        target=lambda: results.append(store.produce("train", "k", fail, on_wait=waiting.set))
    )

    def build(folder):
        second.start()
        assert waiting.wait(30)
        return {}

    first = store.produce("train", "k", build)
    second.join()
    assert [(output.id, output.reused) for output in results] == [(first.id, True)]


def test_a_later_format_is_refused(tmp_path):
    output = Store(str(tmp_path)).produce("train", "k", lambda _: {})
    Path(output.path, "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade clickmill"):
        _ = output.manifest


def test_the_event_log_survives_a_writer_killed_in_mid_line(tmp_path):
    events, reader = logged_events(str(tmp_path)), EventReader(str(tmp_path))
    events.info('a {"kind": "trap"}')
    storage.append(str(tmp_path / "events.jsonl"), b'{"kind": "log", "ti')
    assert [event["message"] for event in reader.poll()] == ['a {"kind": "trap"}']
    events.metrics(3, {"good": 1.0, "bad": float("nan")})
    assert [event["values"] for event in reader.poll()] == [{"good": 1.0}]


def test_an_output_is_located_by_its_id_without_a_scan(tmp_path, monkeypatch):
    store = Store(str(tmp_path))
    assert store.locate("train", "absent") is None
    first, redone = (store.produce("train", "k", lambda _: {}, redo) for redo in (None, "again"))
    with monkeypatch.context() as patch:
        patch.setattr(storage, "names", None)
        assert [store.locate("train", o.id) for o in (first, redone)] == [first.path, redone.path]
        store.delete("train", "k", first.id)
        assert store.locate("train", first.id) is None
    (tmp_path / "ids" / "train" / f"{redone.id}.json").write_text("{")
    assert store.locate("train", redone.id) == redone.path


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_release_s_outputs_are_located_after_one_scan(archive, tmp_path, monkeypatch):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    (root, *_) = sorted(tmp_path.glob("**/stages"))
    store, exports = Store(str(root)), [*root.glob("export/*/*/manifest.json")]
    assert store.locate("export", "absent") is None
    monkeypatch.setattr(storage, "names", None)
    assert exports
    for manifest in exports:
        assert store.locate("export", json.loads(manifest.read_text())["id"]) == str(
            manifest.parent
        )
