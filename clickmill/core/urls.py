"""Keeping the passwords and signatures in data addresses out of recipes, logs and records.

An address is known by its public part. The whole of it stays in this process's environment,
which the runs that ``clickmill up`` starts inherit.
"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from clickmill.core.errors import UserError

_VAULT = "_CLICKMILL_PRIVATE_URLS"


@dataclass(frozen=True)
class Private:
    """A whole address on its way to a Dask worker, which logs the arguments of a failed call."""

    text: str = field(repr=False)


def is_web(location: str) -> bool:
    return location.lower().startswith(("https://", "http://"))


def is_remote(location: str) -> bool:
    return is_web(location) or location.startswith("s3://")


def conceal(locations: Sequence[str]) -> list[str]:
    """The locations without user, password and query, which ``reveal`` gives back."""
    whole: dict[str, str] = {}
    names = [_public(location) for location in locations]
    for name, location in zip(names, locations, strict=True):
        if whole.setdefault(name, location) != location:
            raise UserError(
                f"two addresses of {name} differ only in their credentials or after the '?', "
                "which is never recorded; download the files and give their paths"
            )
    if private := {name: location for name, location in whole.items() if name != location}:
        os.environ[_VAULT] = json.dumps(_known() | private)
    return names


def reveal(name: str) -> str:
    return _known().get(name, name)


def _known() -> dict[str, str]:
    return json.loads(os.environ.get(_VAULT, "{}"))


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
