"""Input files in S3 or on a web server."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from clickmill import storage
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.hashing import file_digest

_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Status:
    size: int
    mtime_ns: int
    #: Changes whenever the content does. None if the server gives no such thing.
    version: str | None


def status(name: str) -> Status:
    if urls.is_web(name):
        from email.utils import mktime_tz, parsedate_tz

        # Not HEAD, which an address that is signed for GET refuses.
        with _get(name, urls.reveal(name)) as answer:
            headers = answer.headers
        modified = parsedate_tz(headers.get("Last-Modified", ""))
        version = headers.get("ETag") or headers.get("Last-Modified")
        seconds = mktime_tz(modified) if modified else 0
        return Status(int(headers.get("Content-Length", 0)), seconds * 10**9, version)
    storage.exists(name)  # Explains a missing boto3.
    from clickmill.storage.s3_requests import request

    head = request(name, lambda s3, place: s3.head_object(**place))
    return Status(head["ContentLength"], int(head["LastModified"].timestamp() * 1e9), head["ETag"])


def s3_matches(pattern: str) -> list[str]:
    """The objects behind a key, a prefix or a glob, less hidden files and markers."""
    pattern = pattern.rstrip("/")
    fixed = re.split(r"[*?]", pattern)[0]
    folder = pattern if fixed == pattern else fixed.rpartition("/")[0]
    if not folder.startswith("s3://"):
        raise UserError(f"{pattern} has a wildcard in the bucket's name. Name one bucket.")
    marks = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    words = re.split(r"(\*\*/|\*\*|\*|\?)", pattern)
    wanted = re.compile("".join(marks.get(word) or re.escape(word) for word in words) + "(/.*)?")
    inside = storage.files(folder)
    if not inside and fixed == pattern and pattern.count("/") > 2 and storage.exists(pattern):
        return [pattern]
    found = (f"{folder}/{name}" for name in inside if not re.search(r"(^|/)[._]", name))
    return [location for location in found if wanted.fullmatch(location)]


@contextmanager
def local_file(name: str, expected: str | None = None) -> Iterator[str]:
    """A path with the file's content, which for a remote file must have the expected digest."""
    if not urls.is_remote(name):
        yield name
        return
    with (
        _download(name, urls.reveal(name))
        if urls.is_web(name)
        else storage.local_copy(name) as path
    ):
        if expected not in (None, file_digest(path)):
            raise changed(name)
        yield path


def changed(name: str) -> UserError:
    return UserError(f"{name} changed after this run began. Start a new run once it is complete.")


@contextmanager
def _download(name: str, address: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="clickmill-") as folder:
        path = os.path.join(folder, "download")
        with storage.explain_full_disk(folder), open(path, "wb") as file:
            file.writelines(_blocks(name, address))
        yield path


def _blocks(name: str, address: str) -> Iterator[bytes]:
    with _get(name, address) as answer:
        yield from answer.iter_content(2**20)
        if answer.raw.length_remaining:
            raise ConnectionError


@contextmanager
def _get(name: str, address: str) -> Iterator[Any]:
    """The library's own errors quote the whole address, so none of them may leave here."""
    import requests

    try:
        headers = {"Accept-Encoding": "identity"}
        with requests.get(address, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as got:
            if got.status_code == 200:
                yield got
                return
            problem = f"HTTP {got.status_code}"
    except (requests.RequestException, ConnectionError, ValueError) as error:
        problem = "it was cut off" if type(error) is ConnectionError else type(error).__name__
    advice = "Check the address and the network, then run the same command again."
    if problem in ("HTTP 401", "HTTP 403"):
        advice = "Give valid credentials in the address, or in ~/.netrc."
    raise UserError(f"Cannot download {name} ({problem}). {advice}")
