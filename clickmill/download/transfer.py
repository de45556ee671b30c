"""Downloading one file: resumed, verified, and from whichever mirror answers."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

import requests

from clickmill import storage
from clickmill.data import urls
from clickmill.data.unpacking import unpacked
from clickmill.errors import ClickmillError, UserError
from clickmill.events import Events
from clickmill.resources import describe_bytes

TIMEOUT_SECONDS = 60
#: Tries at one mirror in a row that bring no new byte.
_TRIES = 3
_PAUSE_SECONDS = 1.0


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
