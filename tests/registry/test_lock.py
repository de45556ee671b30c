"""The lock on a registered model's name, on a real MLflow store."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient

from clickmill.registry import aliases, versions
from clickmill.registry.versions import Lock, LockLost
from tests.commands import eventually

LOCK = "ctr (clickmill lock)"


@pytest.fixture(autouse=True)
def short_lease(monkeypatch: pytest.MonkeyPatch) -> None:
    """A lock lapses after five looks at it."""
    monkeypatch.setattr(versions, "LOCK_SECONDS", 0.9)


def silent_holder(client: MlflowClient) -> Lock:
    lock = Lock(client, "ctr")
    lock.acquire()
    return lock


def test_a_live_holder_keeps_the_lock_however_slow(
    client: MlflowClient, monkeypatch: pytest.MonkeyPatch
) -> None:
    waiting = MlflowClient(client.tracking_uri, client.tracking_uri)
    look, looks, beat = waiting.get_registered_model, [], client.set_registered_model_tag
    beaten = threading.Semaphore(0)

    def look_after_a_beat(name: str) -> object:
        # On a busy machine the heartbeat's thread may be late, which is not what this tests.
        if len(looks) < 15:
            assert beaten.acquire(timeout=60)
        looks.append(name)
        return look(name)

    monkeypatch.setattr(waiting, "get_registered_model", look_after_a_beat)
    monkeypatch.setattr(client, "set_registered_model_tag", lambda *a: (beat(*a), beaten.release()))
    with ThreadPoolExecutor(1) as pool:
        with versions.locked(client, "ctr") as lock:
            waiter = pool.submit(silent_holder, waiting)
            eventually(lambda: len(looks) >= 15 or waiter.done())
            lock.renew()
        waiter.result().release()
    assert client.search_registered_models() == []


def test_a_holder_that_lost_the_lock_moves_nothing_and_spares_its_successor(
    client: MlflowClient, add_version: Callable[..., str]
) -> None:
    add_version("first")
    sleeper = silent_holder(client)

    with versions.locked(client, "ctr") as successor:
        with pytest.raises(LockLost, match="another took its lock on ctr"):
            aliases.set_champion(sleeper, 1, "stale")
        sleeper.release()
        assert (versions.aliases(client, "ctr"), aliases.history(client, "ctr")) == ({}, [])
        assert aliases.set_champion(successor, 1, "fresh").version == 1


@pytest.mark.parametrize("late", ["waiter", "holder"])
def test_a_late_attempt_to_end_a_lock_cannot_hit_the_next_one(
    client: MlflowClient, monkeypatch: pytest.MonkeyPatch, late: str
) -> None:
    """The second of two waiters, or the holder, stalls between looking at the lock and acting."""
    slow = MlflowClient(client.tracking_uri, client.tracking_uri)
    holder, winners = silent_holder(slow), []

    def waiting_again(*details: object) -> None:
        raise InterruptedError

    def overtaken(*names: str) -> None:
        winners.append(silent_holder(client))
        monkeypatch.setattr(slow, "create_registered_model", waiting_again)
        client.rename_registered_model(*names)

    monkeypatch.setattr(slow, "rename_registered_model", overtaken)
    if late == "holder":
        holder.release()
    else:
        with pytest.raises(InterruptedError):
            silent_holder(slow)

    (winner,) = winners
    assert client.get_registered_model(LOCK).description == winner.owner


def test_a_lock_that_release_0_1_0_left_lapses(client: MlflowClient) -> None:
    client.create_registered_model(LOCK)
    with versions.locked(client, "ctr") as lock:
        assert client.get_registered_model(LOCK).description == lock.owner


def test_a_lock_that_is_released_during_the_clash_is_taken(
    client: MlflowClient, monkeypatch: pytest.MonkeyPatch
) -> None:
    create = client.create_registered_model

    def clash(name: str, *details: object) -> None:
        monkeypatch.setattr(client, "create_registered_model", create)
        client.get_registered_model(name)

    monkeypatch.setattr(client, "create_registered_model", clash)
    with versions.locked(client, "ctr"):
        assert len(client.search_registered_models()) == 1
