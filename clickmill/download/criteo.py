"""Where Criteo's data sets are, and on what terms."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from urllib.parse import urlsplit

import requests

from clickmill import storage
from clickmill.download.transfer import TIMEOUT_SECONDS, File, check_room, fetch, public
from clickmill.errors import ClickmillError, UserError
from clickmill.events import Events

HUB = "https://huggingface.co"
_KAGGLE_TERMS = (
    "Criteo Labs collected and labelled this data for the Display Advertising Challenge. It comes "
    "under Criteo's own terms, which are reported to forbid redistribution. Read them before use: "
    f"see https://ailab.criteo.com and {HUB}/datasets/Recommenders/criteo"
)
TERMS = {
    "kaggle": _KAGGLE_TERMS,
    "kaggle-sample": _KAGGLE_TERMS,
    "terabyte": "Criteo Labs collected and labelled the Terabyte Click Logs. Their licence is "
    "CC BY-NC-SA 4.0: credit Criteo, make no commercial use, and share what you derive on the "
    f"same terms. See {HUB}/datasets/criteo/CriteoClickLogs",
}
ARCHIVES = {
    "kaggle": File(
        "dac.tar.gz",
        (
            f"{HUB}/datasets/Recommenders/criteo/resolve/main/dac.tar.gz",
            "https://ndownloader.figshare.com/files/10082655",
            "https://go.criteo.net/criteo-research-kaggle-display-advertising-challenge-dataset"
            ".tar.gz",
        ),
        size=4_576_820_670,
        checksum=("md5", "df9b1b3766d9ff91d5ca3eb3d23bed27"),
    ),
    "kaggle-sample": File(
        "dac_sample.tar.gz",
        (f"{HUB}/datasets/Recommenders/criteo/resolve/main/dac_sample.tar.gz",),
        lines=100_000,
    ),
}
_TERABYTE = "datasets/criteo/CriteoClickLogs"
_FIRST_DAY, _DAYS = date(2015, 2, 15), 24


def parse_days(name: str, text: str | None) -> list[int]:
    if name != "terabyte":
        if text is not None:
            raise UserError(f"Only terabyte comes in days. Leave --days out for {name}.")
        return []
    days: set[int] = set()
    for part in (text or "").split(","):
        match = re.fullmatch(r"\s*([0-9]{1,2})(?:-([0-9]{1,2}))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _DAYS:
            raise UserError(
                f"Choose among the days 0 to {_DAYS - 1}, about 11 GB each, as in --days 0-2,23."
            )
        days |= {*range(int(match[1]), int(match[2] or match[1]) + 1)}
    return sorted(days)


def download(
    name: str, root: str, days: Sequence[int], mirrors: Sequence[str], events: Events
) -> str:
    """Fetch a data set into its own folder under ``root``. Mirrors replace the known addresses."""
    for mirror in mirrors:
        if not public(mirror).startswith(("https://", "http://")):
            raise UserError("--mirror takes an address that begins with https://.")
    folder = os.path.join(os.path.abspath(root), name)
    with storage.lock(f"{folder}/.lock", lambda: events.info("Waiting for another download.")):
        if name == "terabyte":
            _download_days(days, folder, [hub.rstrip("/") for hub in mirrors or [HUB]], events)
            return folder
        file = replace(ARCHIVES[name], addresses=(*mirrors,) or ARCHIVES[name].addresses)
        size = file.size or 0
        check_room(folder, size)
        return fetch(file, folder, events, lambda n: events.progress(name, n, size, "bytes"))


def _download_days(days: Sequence[int], folder: str, hubs: Sequence[str], events: Events) -> None:
    partitions = [f"day={_FIRST_DAY + timedelta(day)}" for day in days]
    missing = {
        partition: _list(partition, hubs)
        for partition in partitions
        if not os.path.exists(os.path.join(folder, partition, "_SUCCESS"))
    }
    total, done = sum(file.size or 0 for files in missing.values() for file in files), 0
    begun = [os.path.join(folder, f".{partition}") for partition in missing]
    check_room(folder, storage.size(folder) + total - sum(map(_bytes_in, begun)))

    def advance(count: int) -> None:
        events.progress("terabyte", done + count, total, "bytes")

    for (partition, files), hidden in zip(missing.items(), begun, strict=True):
        # A day stays hidden until it is whole, so that no run can take a part of it for all.
        target = os.path.join(folder, partition)
        if os.path.exists(target):
            raise UserError(f"{target} was not made by this command. Move it away.")
        for file in files:
            fetch(file, hidden, events, advance)
            done += file.size or 0
        storage.write_bytes(os.path.join(hidden, "_SUCCESS"), b"")
        os.rename(hidden, target)


def _bytes_in(folder: str) -> int:
    return sum(storage.files(folder).values())


def _list(partition: str, hubs: Sequence[str]) -> list[File]:
    """Part numbers have gaps, so only the hub can say which files a day has."""
    problems = []
    for hub in hubs:
        try:
            files = [
                _part(entry, partition, hubs)
                for entry in _entries(f"{hub}/api/{_TERABYTE}/tree/main/data/{partition}")
                if entry["type"] == "file" and entry["path"].endswith(".parquet")
            ]
            if files:
                return files
            problem = "it has no Parquet files"
        except requests.HTTPError as error:
            problem = f"HTTP {error.response.status_code}" if error.response is not None else "HTTP"
        except (ValueError, KeyError, TypeError):
            problem = "its answer is not a list of files with checksums"
        except requests.RequestException as error:
            problem = type(error).__name__
        problems.append(f"{public(hub)}: {problem}")
    raise ClickmillError(
        f"Could not list the files of {partition}:\n  " + "\n  ".join(problems) + "\nCheck the "
        "network, or name another Hugging Face address with --mirror."
    )


def _entries(address: str) -> list[dict]:
    entries, page = [], address
    while True:
        answer = requests.get(page, timeout=TIMEOUT_SECONDS)
        answer.raise_for_status()
        entries += answer.json()
        if "next" not in answer.links:
            return entries
        # A mirror may pass on the hub's own link, so only its cursor is taken.
        page = f"{address}?{urlsplit(answer.links['next']['url']).query}"


def _part(entry: dict, partition: str, hubs: Sequence[str]) -> File:
    name = posixpath.basename(entry["path"])
    addresses = (f"{hub}/{_TERABYTE}/resolve/main/data/{partition}/{name}" for hub in hubs)
    return File(name, (*addresses,), int(entry["size"]), ("sha256", entry["lfs"]["oid"]))
