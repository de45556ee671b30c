"""Loopback addresses, and the ASGI middleware that keeps web pages away from our servers.

A page in the user's browser can reach a server on loopback in two ways. It can point its own name
at 127.0.0.1 (DNS rebinding), which shows in the Host header. Or it can send a cross-site request,
which shows in the Origin header.
"""

import ipaddress
import re
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

_HOST = re.compile(r"(?:(?P<name>[a-z0-9.]+)|\[(?P<ipv6>[0-9a-f:]+)\])(?::[0-9]+)?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_FOREIGN_HOST = (
    "This server listens on loopback, and the Host header names another machine. "
    "Address it as localhost, 127.0.0.1 or [::1]."
)
_FOREIGN_ORIGIN = (
    "The Origin header names another site, whose pages may not call this server. "
    "Open the server's own address, or have your proxy pass on the Host header unchanged."
)


def is_loopback(host: str) -> bool:
    """Whether a name or an IP address, without a port, means this machine alone."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listens_on_loopback(listener: socket.socket) -> bool:
    """Whether a bound socket can be reached from this machine alone."""
    return is_loopback(listener.getsockname()[0])


def with_host_and_origin_check(
    app: "ASGIApp", refusal: Callable[[str, int], "ASGIApp"], *, on_loopback: bool
) -> "ASGIApp":
    """Wrap an application, to refuse requests and WebSockets that come from other sites' pages.

    An Origin must be the request's own. On loopback the Host must be loopback's too, with any port,
    as an SSH tunnel may change that. ``refusal`` makes the response from a message and a status.
    """

    async def checked(scope: "Scope", receive: "Receive", send: "Send") -> None:
        problem = None if scope["type"] == "lifespan" else _problem(scope, on_loopback)
        await (refusal(problem, 403) if problem else app)(scope, receive, send)

    return checked


def _problem(scope: "Scope", on_loopback: bool) -> str | None:
    """The reason to refuse a request, or None if its Host and Origin are acceptable."""
    host, origin = _header(scope, b"host") or "", _header(scope, b"origin")
    parts = _HOST.fullmatch(host)
    if on_loopback and not (parts and is_loopback(parts["name"] or parts["ipv6"])):
        return _FOREIGN_HOST
    if origin is not None and not _is_own_origin(origin, host):
        return _FOREIGN_ORIGIN
    return None


def _header(scope: "Scope", name: bytes) -> str | None:
    """A header's value in lower case. Repeats are joined by commas, and then pass no check."""
    values = [value for key, value in scope["headers"] if key == name]
    return b",".join(values).decode("latin-1").lower() if values else None


def _is_own_origin(origin: str, host: str) -> bool:
    """Whether an Origin has the Host's name and port. Its scheme is https behind a TLS proxy."""
    scheme, _, address = origin.partition("://")
    port = _DEFAULT_PORTS.get(scheme)
    return port is not None and address.removesuffix(port) == host.removesuffix(port)
