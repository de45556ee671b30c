"""The S3 client: botocore's retries, extended to wait out an outage, and errors for the user."""

import errno
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.events import WAITING

PATIENCE_SECONDS = 600
_LONGEST_PAUSE, _FIRST_WARNING_SECONDS, _WARNING_SECONDS = 4, 10, 60
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError)
_OUTAGE_CODES = re.compile(
    "Throttl|SlowDown|(Limit|Throughput)Exceeded|TooManyRequests|TransactionInProgress"
    "|PriorRequestNotComplete|RequestTimeout|ConditionalRequestConflict"
)

#: Each is called with a request's location before every attempt, and may raise to stop it.
guards: set[Callable[[str], None]] = set()


class Conflict(Exception):
    """The object was not in the state that a conditional request asked for."""


@functools.cache
def client() -> Any:
    """The process's client. Address and credentials come from the usual AWS variables and files."""
    config = Config(
        retries={"mode": "standard", "total_max_attempts": 5},
        connect_timeout=10,
        max_pool_connections=64,
        # Some servers send the whole object's checksum with a range. Our files have their own.
        response_checksum_validation="when_required",
    )
    # AWS's other tools prefer AWS_REGION, which botocore ignores.
    session = boto3.session.Session(region_name=os.environ.get("AWS_REGION") or None)
    s3 = session.client("s3", config=config)
    s3.meta.events.register("provide-client-params.s3", _start_request)
    s3.meta.events.register_first("request-created.s3", _run_guards)
    s3.meta.events.register_last("needs-retry.s3", _retry_during_outage)
    return s3


def split(location: str) -> tuple[str, str]:
    """The bucket and the key of an ``s3://`` address."""
    bucket, _, key = location.removeprefix("s3://").partition("/")
    return bucket, key


def bucket_region(location: str) -> str:
    """The region that the server names for an address's bucket, or else the configured one."""
    with explained(location):
        try:
            response = client().head_bucket(Bucket=split(location)[0])
        except exceptions.ClientError as error:  # Keys for one folder are refused, but told.
            response = error.response
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    return headers.get("x-amz-bucket-region") or client().meta.region_name


def request(location: str, operation: str, **arguments: Any) -> dict[str, Any]:
    """Call one of the client's methods, such as ``head_object``, on an object."""
    bucket, key = split(location)
    with explained(location):
        return getattr(client(), operation)(Bucket=bucket, Key=key, **arguments)


def get(location: str, **arguments: Any) -> dict[str, Any]:
    """The response of ``get_object``, with ``Body`` as bytes. botocore retries no broken body."""
    outage = _Outage(location)
    while True:
        response = request(location, "get_object", **arguments)
        try:
            return response | {"Body": response["Body"].read()}
        except (*_NETWORK_ERRORS, exceptions.IncompleteReadError) as error:
            time.sleep(outage.next_pause(type(error).__name__))


def pages(folder: str, **options: Any) -> Iterator[dict[str, Any]]:
    """The pages of a folder's listing. Each is requested only when it is needed."""
    bucket, key = split(folder)
    with explained(folder):
        paginator = client().get_paginator("list_objects_v2")
        yield from paginator.paginate(Bucket=bucket, Prefix=key and f"{key}/", **options)


@contextmanager
def explained(location: str) -> Iterator[None]:
    """Turn botocore's errors into ``FileNotFoundError``, ``Conflict`` or an error for the user."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _refusal(location, *_status_and_code(error.response)) from None
    except exceptions.BotoCoreError as error:
        raise UserError(
            f"Cannot use {location}: {' '.join(str(error).split())}. Check the address, "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None


def not_served(location: str, problem: str) -> ClickmillError:
    """The error for an object that the server keeps failing to serve."""
    return ClickmillError(
        f"S3 has not served {location} {problem}. Check the server and AWS_ENDPOINT_URL, then run "
        "the same command again."
    )


def _refusal(location: str, status: int, code: str) -> Exception:
    if status == 501:
        return UserError(
            f"The S3 server does not implement a request for {location} (501). clickmill needs "
            "conditional writes, ranges and multipart uploads. Upgrade it, or use a shared folder."
        )
    if code == "NoSuchBucket":
        bucket, _ = split(location)
        return UserError(f"There is no S3 bucket {bucket!r}. Create it, or name another.")
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "No such object", location)
    if status == 412:
        return Conflict(location)
    return UserError(
        f"S3 refused a request for {location} ({code}). Check AWS_ACCESS_KEY_ID, "
        "AWS_SECRET_ACCESS_KEY and their rights on the bucket."
    )


def _status_and_code(response: Any) -> tuple[int, str]:
    code = response.get("Error", {}).get("Code") or ""
    return response["ResponseMetadata"]["HTTPStatusCode"], code


class _Outage:
    """Paces one request's retries, warns while they last, and ends them at the deadline."""

    def __init__(self, location: str) -> None:
        self.location, self._began = location, 0.0
        self._pause, self._warn_after = 0.125, float(_FIRST_WARNING_SECONDS)

    def next_pause(self, problem: str) -> float:
        self._began = self._began or time.monotonic()
        waited = time.monotonic() - self._began
        if waited > PATIENCE_SECONDS:
            raise not_served(self.location, f"for {PATIENCE_SECONDS} s ({problem})") from None
        if waited > self._warn_after:
            WAITING.warning("Waiting for S3 to serve %s (%s).", self.location, problem)
            self._warn_after = waited + _WARNING_SECONDS
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return self._pause


def _start_request(params: dict[str, Any], model: Any, context: dict[str, Any], **_: Any) -> None:
    # An upload is aborted after an error, which a second wait or a guard must not delay or hide.
    if model.name != "AbortMultipartUpload":
        key = params.get("Key", params.get("Prefix", ""))
        context["outage"] = _Outage(f"s3://{params.get('Bucket')}/{key}")


def _run_guards(request: Any, **_: Any) -> None:
    if outage := request.context.get("outage"):
        for guard in [*guards]:
            guard(outage.location)


def _retry_during_outage(
    request_dict: dict[str, Any], response: Any, caught_exception: Exception | None, **_: Any
) -> float | None:
    """The pause before another attempt, which applies once botocore itself has given up.

    No retry mode lasts an outage: the standard one has a quota of retries for the whole client,
    and the legacy one's pauses grow beyond the life of a lease.
    """
    if response is None:
        problem = type(caught_exception).__name__
        is_outage = isinstance(caught_exception, _NETWORK_ERRORS)
    else:
        status, code = _status_and_code(response[1])
        problem = f"HTTP {status} {code}".strip()
        is_outage = (status >= 500 and status != 501) or status == 429
        is_outage |= bool(_OUTAGE_CODES.search(code))
    outage = request_dict["context"].get("outage")
    return outage.next_pause(problem) if outage and is_outage else None
