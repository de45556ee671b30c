"""Keeping the passwords and signatures in data addresses out of recipes, logs and records."""

import json
import os
import re
from collections.abc import Iterable

from clickmill.core.errors import UserError

_HANDED_ON = "_CLICKMILL_PRIVATE_URLS"


class Address(str):
    """An address without user, password and query. Only ``reveal`` gives the whole of it.

    Printed or written as JSON, it is the public part. Pickled, as for a Dask worker, it is whole.
    """

    _whole: str


def is_web(location: str) -> bool:
    """Whether this is an http(s) address."""
    return location.lower().startswith(("https://", "http://"))


def is_remote(location: str) -> bool:
    """Whether this is an address of the web or S3, and no path."""
    return is_web(location) or location.startswith("s3://")


def conceal(locations: Iterable[str]) -> list[str]:
    """The locations, with an ``Address`` for each that has a private part."""
    seen: dict[str, str] = {}
    names = []
    for whole in map(reveal, locations):
        if seen.setdefault(name := _public(whole), whole) != whole:
            raise UserError(
                f"two addresses of {name} differ only in their credentials or after the '?', "
                "which is never recorded; download the files and give their paths"
            )
        if name != whole:
            name = Address(name)
            name._whole = whole
        names.append(name)
    return names


def reveal(location: str) -> str:
    """The whole address, for a request and nothing else."""
    if isinstance(location, Address):
        return location._whole
    return json.loads(os.environ.get(_HANDED_ON, "{}")).get(location, location)


def variables_for_children(locations: Iterable[str]) -> dict[str, str]:
    """The environment in which a process that gets only the public parts can reveal these."""
    private = {each: reveal(each) for each in locations if isinstance(each, Address)}
    return {_HANDED_ON: json.dumps(private)} if private else {}


def _public(location: str) -> str:
    if not (match := re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", location)):
        return location
    if not is_remote(location):
        raise UserError(f"{match[0]} cannot be read; give a path, or an s3:// or https:// address")
    rest = location[match.end() :]
    if is_web(location):
        rest = re.split(r"[?#]", rest)[0]
    host, slash, path = rest.partition("/")
    # A password with a bare '/' or '?' in it ends up where the port would be.
    if not re.fullmatch(r"(\[.*\]|[^:]+)(:[0-9]+)?", host.rpartition("@")[2]) or (
        "@" in host and not is_web(location)
    ):
        raise UserError(
            f"an {match[0]} address has no valid host. Percent-encode any password in it; for S3, "
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead"
        )
    return match[0] + host.rpartition("@")[2] + slash + path
