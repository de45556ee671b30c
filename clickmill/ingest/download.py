"""Downloading Criteo's public data sets: resumed, verified, and from whichever mirror answers."""

import hashlib
import os
import posixpath
import re
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from urllib.parse import urlsplit

import requests

from clickmill import storage
from clickmill.core import urls
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.events import Events
from clickmill.core.resources import describe_bytes
from clickmill.ingest.unpacking import unpacked

TIMEOUT_SECONDS = 60
#: Tries at one mirror in a row that bring no new byte.
_TRIES = 3
_PAUSE_SECONDS = 1.0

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
_TERABYTE = "datasets/criteo/CriteoClickLogs"
_FIRST_DAY, _DAYS = date(2015, 2, 15), 24


@dataclass(frozen=True)
class File:
    name: str
    #: In the order to try. They may hold credentials, so messages show ``public`` of them.
    addresses: tuple[str, ...]
    size: int | None = None
    #: A name that hashlib knows, and the hex digest.
    checksum: tuple[str, str] | None = None
    #: For an archive without a published checksum: the lines of the log in it.
    lines: int | None = None


class _Refused(Exception):
    """This mirror will not do."""


def public(address: str) -> str:
    return urls.conceal([address])[0]


def fetch(file: File, folder: str, events: Events, advance: Callable[[int], None]) -> str:
    """A file has its own name only once it is verified. ``advance`` hears its bytes so far."""
    target, partial = (os.path.join(folder, name) for name in (file.name, f".{file.name}.partial"))
    if os.path.exists(target):
        if problem := _fault(file, target):
            raise UserError(f"{target} is there already, but {problem}. Move it away.")
        return target
    os.makedirs(folder, exist_ok=True)
    problems: list[str] = []
    for address in file.addresses:
        if problems:
            events.warn(f"{problems[-1]}. Trying {public(address)}")
        try:
            resumed = _size(partial) > 0
            _transfer(address, partial, file.size, advance)
            if (problem := _fault(file, partial)) and resumed:
                # The fault may lie in the bytes that were there before.
                os.remove(partial)
                _transfer(address, partial, file.size, advance)
                problem = _fault(file, partial)
            if problem:
                os.remove(partial)
                raise _Refused(problem)
        except _Refused as refusal:
            problems.append(f"{public(address)}: {refusal}")
        else:
            os.replace(partial, target)
            return target
    raise ClickmillError(
        f"Could not download {file.name}:\n  " + "\n  ".join(problems) + "\nRun the same command "
        "again to go on from where it stopped, or name another address with --mirror."
    )


def check_room(folder: str, size: int) -> None:
    """``size`` is that of the whole download, of which the folder may hold some already."""
    os.makedirs(folder, exist_ok=True)
    if (needed := size - storage.size(folder)) > (free := shutil.disk_usage(folder).free):
        raise ClickmillError(
            f"The download needs {describe_bytes(needed)}, and the disk of {folder} has "
            f"{describe_bytes(free)} free. Free some space, or choose another folder with --to."
        )


def _transfer(address: str, partial: str, size: int | None, advance: Callable[[int], None]) -> None:
    idle, furthest = 0, _size(partial)
    while problem := _request(address, partial, size, advance):
        idle, furthest = (0, _size(partial)) if _size(partial) > furthest else (idle + 1, furthest)
        if idle == _TRIES:
            raise _Refused(problem)
        time.sleep(_PAUSE_SECONDS * idle)


def _request(
    address: str, partial: str, size: int | None, advance: Callable[[int], None]
) -> str | None:
    """Add to the partial file. Returns a problem that another try may not have."""
    have = _size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    try:
        with requests.get(address, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as answer:
            code = answer.status_code
            if code == 416 and have >= (size or 1):
                return None
            if code == 429 or code >= 500:
                return f"HTTP {code}"
            if code not in (200, 206):
                raise _Refused(f"HTTP {code}")
            have = have if code == 206 else 0
            # Before anything is overwritten: a dead link often answers with a web page.
            length = answer.headers.get("Content-Length", "")
            if size is not None and length.isdigit() and have + int(length) != size:
                raise _Refused(f"it offers {have + int(length):,} bytes, not {size:,}")
            with storage.explain_full_disk(partial), open(partial, "ab" if have else "wb") as out:
                for block in answer.iter_content(2**20):
                    advance(have := have + out.write(block))
                    if size is not None and have > size:
                        return None
            return "the connection was cut" if answer.raw.length_remaining else None
    except requests.RequestException as error:
        return type(error).__name__  # Its text would quote the whole address.


def _fault(file: File, path: str) -> str | None:
    if file.size not in (None, _size(path)):
        return f"it has {_size(path):,} bytes, not {file.size:,}"
    if file.checksum:
        with open(path, "rb") as content:
            hasher = hashlib.new(file.checksum[0], usedforsecurity=False)
            if hashlib.file_digest(content, lambda: hasher).hexdigest() != file.checksum[1]:
                return f"its {file.checksum[0]} checksum is wrong"
    if file.lines is not None:
        try:
            with unpacked(path, file.name, None, training=True) as log:
                lines = sum(1 for _ in log.stream)
        except UserError:
            return "it is a damaged archive"
        if lines != file.lines:
            return f"it holds {lines:,} rows, not {file.lines:,}"
    return None


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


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
