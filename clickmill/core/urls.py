"""Keeping the passwords and signatures in data URLs out of recipes, logs and records."""

import json
import os
import re
from collections.abc import Iterable

from clickmill.core.errors import UserError

_PRIVATE_URLS_VARIABLE = "_CLICKMILL_PRIVATE_URLS"


class Address(str):
    """A URL without its user, password and query. Only ``reveal`` gives the full URL.

    Printing it or writing it as JSON shows the public part. Pickling, as for Dask, keeps it all.
    """

    _full_url: str


def is_web(location: str) -> bool:
    """Whether a location is an http(s) URL."""
    return location.lower().startswith(("https://", "http://"))


def is_remote(location: str) -> bool:
    """Whether a location is an http(s) or S3 URL, and not a local path."""
    return is_web(location) or location.startswith("s3://")


def conceal(locations: Iterable[str]) -> list[str]:
    """Replace each location that has credentials or a query with an ``Address``."""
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
            name._full_url = whole
        names.append(name)
    return names


def reveal(location: str) -> str:
    """Return the full URL. Use it only to make a request."""
    if isinstance(location, Address):
        return location._full_url
    return json.loads(os.environ.get(_PRIVATE_URLS_VARIABLE, "{}")).get(location, location)


def variables_for_children(locations: Iterable[str]) -> dict[str, str]:
    """The environment variables that let a child process ``reveal`` these locations."""
    private = {each: reveal(each) for each in locations if isinstance(each, Address)}
    return {_PRIVATE_URLS_VARIABLE: json.dumps(private)} if private else {}


def without_secrets(text: str) -> str:
    """A message without the credentials and the query of any URL in it."""
    return re.sub(r"://(?:\S*@)?([^\s?]*)(?:\?[^\s'\"]*)?", r"://\1", text)


def _public(location: str) -> str:
    """Strip a URL's credentials and query, and raise if it is not a usable URL."""
    if not (match := re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", location)):
        return location
    if not is_remote(location):
        raise UserError(f"{match[0]} cannot be read; give a path, or an s3:// or https:// address")
    rest = location[match.end() :]
    if is_web(location):
        rest = re.split(r"[?#]", rest)[0]
    host, slash, path = rest.partition("/")
    server = host.rpartition("@")[2]
    # A password with a bare '/' or '?' in it ends up where the port would be.
    is_valid = re.fullmatch(r"(\[.*\]|[^:]+)(:[0-9]+)?", server)
    if not is_valid or ("@" in host and not is_web(location)):
        raise UserError(
            f"an {match[0]} address has no valid host. Percent-encode any password in it; for S3, "
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead"
        )
    return match[0] + server + slash + path
