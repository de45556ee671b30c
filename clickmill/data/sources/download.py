"""Downloads Criteo's public data sets, from the first mirror that answers.

``huggingface_hub`` lists the files, but does not fetch them: ``hf_hub_download`` discards an
interrupted download, and verifies no checksum.
"""

import hashlib
import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

import huggingface_hub
import huggingface_hub.constants
import requests
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx

from clickmill import storage
from clickmill.core import urls
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.events import Events
from clickmill.core.resources import describe_bytes
from clickmill.data.files.unpacking import unpacked
from clickmill.data.files.web import TIMEOUT_SECONDS, Advance, Refused, bytes_in, transfer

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
_TERABYTE = "criteo/CriteoClickLogs"
_FIRST_DAY, _DAYS = date(2015, 2, 15), 24


@dataclass(frozen=True)
class DatasetFile:
    """A file to download, and what it is verified against."""

    name: str
    #: In the order to try.
    addresses: tuple[str, ...]
    size: int | None = None
    #: A name that hashlib knows, and the hex digest.
    checksum: tuple[str, str] | None = None
    #: For an archive without a published checksum: the lines of the log in it.
    lines: int | None = None


ARCHIVES = {
    "kaggle": DatasetFile(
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
    "kaggle-sample": DatasetFile(
        "dac_sample.tar.gz",
        (f"{HUB}/datasets/Recommenders/criteo/resolve/main/dac_sample.tar.gz",),
        lines=100_000,
    ),
}


def download(
    name: str, root: str, days: Sequence[int], mirrors: Sequence[str], events: Events
) -> str:
    """Fetch a data set into its own folder under ``root``. Mirrors replace the known addresses."""
    mirrors = [urls.conceal([mirror])[0] for mirror in mirrors]
    if not all(map(urls.is_web, mirrors)):
        raise UserError("--mirror takes an address that begins with https://.")
    folder = os.path.join(os.path.abspath(root), name)
    with storage.lock(f"{folder}/.lock", lambda: events.info("Waiting for another download.")):
        if name == "terabyte":
            _download_days(days, folder, mirrors or [HUB], events)
            return folder
        file = replace(ARCHIVES[name], addresses=(*mirrors,) or ARCHIVES[name].addresses)
        size = file.size or 0
        _check_room(folder, size - storage.size(folder))
        return _fetch(file, folder, events, lambda n: events.progress(name, n, size, "bytes"))


def parse_days(name: str, text: str | None) -> list[int]:
    """The days that ``--days`` chooses, in order."""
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


def _download_days(days: Sequence[int], folder: str, hubs: Sequence[str], events: Events) -> None:
    partitions = [f"day={_FIRST_DAY + timedelta(day)}" for day in days]
    pending = [p for p in partitions if not os.path.exists(os.path.join(folder, p, "_SUCCESS"))]
    missing = {partition: _list(partition, hubs) for partition in pending}
    total, done = sum(file.size or 0 for files in missing.values() for file in files), 0
    begun = [os.path.join(folder, f".{partition}") for partition in missing]
    _check_room(folder, total - sum(storage.size(each) for each in begun if os.path.isdir(each)))

    def advance(count: int) -> None:
        events.progress("terabyte", done + count, total, "bytes")

    for (partition, files), hidden in zip(missing.items(), begun, strict=True):
        # A day stays hidden until it is whole, so that no run trains on a part of it.
        target = os.path.join(folder, partition)
        if os.path.exists(target):
            raise UserError(f"{target} was not made by this command. Move it away.")
        for file in files:
            _fetch(file, hidden, events, advance)
            done += file.size or 0
        storage.write_bytes(os.path.join(hidden, "_SUCCESS"), b"")
        os.rename(hidden, target)


def _list(partition: str, hubs: Sequence[str]) -> list[DatasetFile]:
    """Ask the hub for a day's files. Their names cannot be guessed: part numbers have gaps."""
    folder, problems = f"data/{partition}", []
    for hub in hubs:
        try:
            entries = _client_of(hub).list_repo_tree(_TERABYTE, folder, repo_type="dataset")
            if files := [_part(e, partition, hubs) for e in entries if e.path.endswith(".parquet")]:
                return files
            problem = "it has no Parquet files"
        except HfHubHTTPError as error:
            problem = f"HTTP {error.response.status_code}"
        except httpx.HTTPError as error:
            problem = type(error).__name__
        except (ValueError, KeyError, TypeError, AttributeError):
            problem = "its answer is not a list of files with checksums"
        problems.append(f"{hub}: {problem}")
    raise ClickmillError(
        f"Could not list the files of {partition}:\n  " + "\n  ".join(problems) + "\nCheck the "
        "network, or name another Hugging Face address with --mirror."
    )


def _client_of(hub: str) -> huggingface_hub.HfApi:
    """A client that contacts only this hub, with its password and without the user's token."""
    home = httpx.URL(hub.rstrip("/"))
    signed = requests.Session().prepare_request(requests.Request("GET", urls.reveal(hub)))
    headers = {key: str(value) for key, value in signed.headers.items() if key == "Authorization"}

    def keep_at_home(request: httpx.Request) -> None:
        # A mirror may pass on the hub's own link to the next page, and the library never times out.
        request.extensions["timeout"] = httpx.Timeout(TIMEOUT_SECONDS).as_dict()
        if "cursor" in request.url.params:
            request.url = httpx.URL(f"{home}/api/{str(request.url).rpartition('/api/')[2]}")
            request.headers["Host"] = home.netloc.decode()

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(event_hooks={"request": [keep_at_home]}, follow_redirects=True)
    )
    return huggingface_hub.HfApi(endpoint=str(home), token=False, headers=headers)


def _part(entry: Any, partition: str, hubs: Sequence[str]) -> DatasetFile:
    name = posixpath.basename(entry.path)
    path = f"datasets/{_TERABYTE}/resolve/main/data/{partition}/{name}"
    addresses = (urls.conceal([f"{urls.reveal(hub).rstrip('/')}/{path}"])[0] for hub in hubs)
    return DatasetFile(name, (*addresses,), int(entry.size), ("sha256", entry.lfs.sha256))


def _fetch(file: DatasetFile, folder: str, events: Events, advance: Advance) -> str:
    """Download a file from the first address that works. It is hidden until it is verified."""
    target, partial = (os.path.join(folder, name) for name in (file.name, f".{file.name}.partial"))
    if os.path.exists(target):
        if problem := _fault(file, target):
            raise UserError(f"{target} is there already, but {problem}. Move it away.")
        return target
    os.makedirs(folder, exist_ok=True)
    problems: list[str] = []
    for address in file.addresses:
        if problems:
            events.warn(f"{problems[-1]}. Trying {address}")
        try:
            # A resumed download gets a second try, as its fault may lie in the earlier bytes.
            for _ in range(2 if bytes_in(partial) else 1):
                transfer(address, partial, file.size, advance)
                if not (problem := _fault(file, partial)):
                    os.replace(partial, target)
                    return target
                os.remove(partial)
        except Refused as refusal:
            problem = str(refusal)
        problems.append(f"{address}: {problem}")
    raise ClickmillError(
        f"Could not download {file.name}:\n  " + "\n  ".join(problems) + "\nRun the same command "
        "again to resume, or name another address with --mirror."
    )


def _fault(file: DatasetFile, path: str) -> str | None:
    """Verify a downloaded file. Returns what is wrong with it, if anything."""
    if file.size not in (None, bytes_in(path)):
        return f"it has {bytes_in(path):,} bytes, not {file.size:,}"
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


def _check_room(folder: str, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise ClickmillError(
            f"The download needs {describe_bytes(needed)}, and the disk of {folder} has "
            f"{describe_bytes(free)} free. Free some space, or choose another folder with --to."
        )
