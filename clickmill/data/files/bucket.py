"""Listing input files in S3, at a cost that follows the days that are wanted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from clickmill import storage
from clickmill.data.files.partitions import date_of, is_hidden, period_of
from clickmill.data.files.remote import RemoteStatus, s3_status

#: Beyond so many folders above the dates, one listing of everything takes fewer requests.
_MOST_FOLDERS = 40
#: Days that are listed in case some of the newest are not ready, or are excluded.
_SPARE_DAYS = 3

#: By address. A folder that was not entered is there too, with a slash at its end.
Objects = dict[str, RemoteStatus | None]


@dataclass(frozen=True)
class DateWindow:
    """So many dates, the last of them no later than ``until``."""

    days: int
    until: str | None = None

    def start(self, periods: Iterable[str]) -> str | None:
        """The date from which these days and months should hold the window. None: all of them."""
        days = 0
        for period in sorted({*periods}, reverse=True):
            if self.until is None or period <= self.until:
                is_month = period.count("-") == 1
                days += 28 if is_month and days else 1
                if days >= self.days + _SPARE_DAYS:
                    return f"{period}-01" if is_month else period
        return None


def everything(folder: str) -> Objects:
    """Every object under a folder, a thousand to a request."""
    return dict(_entries(folder))


def first_page(folder: str) -> list[str]:
    """The addresses that one request finds in a folder."""
    return [address for address, _ in _page(folder, Delimiter="/")[0]]


def recent(folder: str, root: str, window: DateWindow) -> tuple[Objects, str | None]:
    """The objects under a folder, less old dated folders, and the date from which none is missing.

    Dates are read from what follows ``root``.
    """
    found: Objects = {}
    dated: dict[str, dict[str, str]] = {}
    level, visited = [folder], 0
    while level:
        if (visited := visited + len(level)) > _MOST_FOLDERS:
            return everything(folder), None
        parents, level = level, []
        for parent in parents:
            for address, status in _entries(parent, Delimiter="/"):
                child = address.removesuffix("/")
                if status or is_hidden(child.rpartition("/")[2]):
                    found[address] = status
                elif period := period_of(child[len(root) :]):
                    dated.setdefault(parent, {})[address] = period
                else:
                    level.append(child)

    since = window.start(period for children in dated.values() for period in children.values())
    for parent, children in dated.items():
        wanted = {c: period for c, period in children.items() if f"{period}-99" >= (since or "")}
        for address, status in _stretch(parent, [*wanted]):
            name = address[len(parent) + 1 :]
            if (period := wanted.get(f"{parent}/{name.partition('/')[0]}/")) is None:
                continue
            found[address] = status
            is_data = since and not any(map(is_hidden, name.split("/")))
            if is_data and not (date_of(address[len(root) :]) or "").startswith(period):
                return everything(folder), None  # The folders' dates are not their files' days.
    return found, since


def _stretch(parent: str, folders: list[str]) -> Iterator[tuple[str, RemoteStatus | None]]:
    """The objects from the first of these folders to the last, in the order of their keys."""
    if folders:
        last = max(folders)
        for address, status in _entries(parent, StartAfter=min(folders).split("/", 3)[3]):
            if address > last and not address.startswith(last):
                return
            yield address, status


def _entries(folder: str, **options: Any) -> Iterator[tuple[str, RemoteStatus | None]]:
    while True:
        entries, token = _page(folder, **options)
        yield from entries
        if not token:
            return
        options["ContinuationToken"] = token


def _page(folder: str, **options: Any) -> tuple[list[tuple[str, RemoteStatus | None]], str | None]:
    storage.require(folder)
    from clickmill.storage.s3_requests import request

    page = request(folder, partial(_list, options))
    bucket = "/".join(folder.split("/")[:3])
    entries: list[tuple[str, RemoteStatus | None]] = [
        (f"{bucket}/{each['Key']}", s3_status(each["Size"], each["LastModified"], each["ETag"]))
        for each in page.get("Contents", ())
        if not each["Key"].endswith("/")
    ]
    entries += [(f"{bucket}/{each['Prefix']}", None) for each in page.get("CommonPrefixes", ())]
    return entries, page.get("NextContinuationToken")


def _list(options: dict[str, Any], s3: Any, place: dict[str, str]) -> dict[str, Any]:
    prefix = f"{place['Key']}/" if place["Key"] else ""
    return s3.list_objects_v2(Bucket=place["Bucket"], Prefix=prefix, **options)
