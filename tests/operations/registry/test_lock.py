"""The lock on a registered model's name, on a real MLflow store."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient

from clickmill.operations.registry import aliases, versions
from clickmill.operations.registry.lock import Lock, LockLost, locked
from tests.commands import eventually


@pytest.fixture
def short_lease(monkeypatch):
    """A lock lapses after five looks at it."""
    monkeypatch.setattr("clickmill.operations.registry.lock.LOCK_SECONDS", 0.9)


def silent_holder(client):
    lock = Lock(client, "ctr")
    lock.acquire()
    return lock


def test_contenders_take_turns_and_leave_no_tags(client, monkeypatch):
    monkeypatch.setattr("clickmill.operations.registry.lock._POLL_SECONDS", 0.01)
    client.create_registered_model("ctr", {"count": "0"})

    def count(_):
        with locked(client, "ctr"):
            seen = int(client.get_registered_model("ctr").tags["count"])
            client.set_registered_model_tag("ctr", "count", str(seen + 1))

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(count, range(24))]
    assert client.get_registered_model("ctr").tags == {"count": "24"}


def test_a_live_holder_keeps_the_lock_however_slow(client, short_lease, monkeypatch):
    waiting = MlflowClient(client.tracking_uri, client.tracking_uri)
    look, looks, beat = waiting.get_registered_model, [], client.set_registered_model_tag
    beaten = threading.Semaphore(0)

    def look_after_a_beat(name):
        # On a busy machine the heartbeat's thread may be late, which is not what this tests.
        if len(looks) < 15:
            assert beaten.acquire(timeout=60)
        looks.append(name)
        return look(name)

    monkeypatch.setattr(waiting, "get_registered_model", look_after_a_beat)
    monkeypatch.setattr(client, "set_registered_model_tag", lambda *a: (beat(*a), beaten.release()))
    with ThreadPoolExecutor(1) as pool:
        with locked(client, "ctr") as lock:
            waiter = pool.submit(silent_holder, waiting)
            eventually(lambda: len(looks) >= 15 or waiter.done())
            lock.renew()
        waiter.result().release()
    assert client.get_registered_model("ctr").tags == {}


def test_a_holder_that_lost_the_lock_moves_nothing_and_spares_its_successor(
    client, add_version, short_lease
):
    add_version("first")
    sleeper = silent_holder(client)

    with locked(client, "ctr") as successor:
        with pytest.raises(LockLost, match="another took its lock on ctr"):
            aliases.set_champion(sleeper, 1, "stale")
        sleeper.release()
        assert (versions.aliases(client, "ctr"), aliases.history(client, "ctr")) == ({}, [])
        assert aliases.set_champion(successor, 1, "fresh").version == 1


def test_one_who_stalls_with_an_old_ticket_queues_up_again(client, short_lease, monkeypatch):
    slow = MlflowClient(client.tracking_uri, client.tracking_uri)
    write, winners, late = slow.set_registered_model_tag, [], Lock(slow, "ctr", owner="0")

    def overtaken(name, key, value):
        if key.startswith("clickmill.ticket.") and not winners:
            winners.append(silent_holder(client))
        write(name, key, value)

    monkeypatch.setattr(slow, "set_registered_model_tag", overtaken)
    late.acquire()
    late.renew()
    with pytest.raises(LockLost):  # The two never held it at once.
        winners[0].renew()
