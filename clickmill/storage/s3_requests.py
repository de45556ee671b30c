"""Requests to S3 that wait out an outage, and whose refusals are errors for the user."""

import errno
import functools
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.events import WAITING

T = TypeVar("T")
PATIENCE_SECONDS = 600
_LONGEST_PAUSE, _TELL_SECONDS = 4, 10
_TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "ConditionalRequestConflict"}
_probed: set[tuple[str, str]] = set()


class Conflict(Exception):
    """The object was not in the state that a conditional write asked for."""


@functools.cache
def client() -> Any:
    """Address and credentials come from the usual AWS variables and files."""
    retries = {"mode": "standard", "total_max_attempts": 1}  # ``request`` does the retrying.
    config = Config(retries=retries, connect_timeout=10, max_pool_connections=64)
    return boto3.session.Session().client("s3", config=config)


def request(location: str, send: Callable[[Any, dict[str, str]], T]) -> T:
    """Call ``send(client, {"Bucket": …, "Key": …})`` until it is answered.

    A body has to be read within ``send``, so that a broken download is tried again too.
    """
    bucket, _, key = location.removeprefix("s3://").partition("/")
    deadline, told, pause = None, None, 0.25
    while True:
        try:
            return send(client(), {"Bucket": bucket, "Key": key})
        except exceptions.ClientError as error:
            _raise_unless_transient(error, location, bucket)
            problem = str(error)
        except _TRANSIENT as error:
            problem = type(error).__name__
        except exceptions.BotoCoreError as error:
            raise UserError(
                f"Cannot use {location}: {' '.join(str(error).split())}. Check the address, "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        deadline = deadline or time.monotonic() + PATIENCE_SECONDS
        if time.monotonic() > deadline:
            raise ClickmillError(
                f"S3 has not served {location} for {PATIENCE_SECONDS} s ({problem}). Check the "
                "server and AWS_ENDPOINT_URL, then run the same command again."
            )
        if time.monotonic() - (told := told or time.monotonic()) > _TELL_SECONDS:
            WAITING.warning("Waiting for S3 to serve %s (%s).", location, problem)
            told = time.monotonic() + 5 * _TELL_SECONDS
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _raise_unless_transient(error: exceptions.ClientError, location: str, bucket: str) -> None:
    code = error.response.get("Error", {}).get("Code")
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    if status == 501:
        raise UserError(
            f"The S3 server does not implement a request for {location} (501). clickmill needs "
            "conditional writes, ranges and multipart uploads. Upgrade it, or use a shared folder."
        ) from None
    if status >= 500 or status == 429 or code in _TRANSIENT_CODES:
        return
    if code == "NoSuchBucket":
        raise UserError(f"There is no S3 bucket {bucket!r}. Create it, or name another.") from None
    if status == 404:
        raise FileNotFoundError(errno.ENOENT, "No such object", location) from None
    if status == 412:
        raise Conflict(location) from None
    raise UserError(
        f"S3 refused a request for {location} ({code}). Check AWS_ACCESS_KEY_ID, "
        "AWS_SECRET_ACCESS_KEY and their rights on the bucket."
    ) from None


def get(location: str) -> tuple[bytes, str]:
    """An object's content and ETag."""

    def send(s3: Any, place: dict[str, str]) -> tuple[bytes, str]:
        answer = s3.get_object(**place)
        return answer["Body"].read(), answer["ETag"]

    return request(location, send)


def put_if(location: str, content: bytes, etag: str | None) -> str | None:
    """Write only over the given ETag, or else only a new object. Returns the new ETag if so."""
    condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": etag}
    try:
        answer = request(
            location, lambda s3, place: s3.put_object(**place, Body=content, **condition)
        )
        return answer["ETag"]
    except (Conflict, FileNotFoundError):
        pass
    # An earlier try may have got through although its answer did not.
    try:
        found, current = get(location)
    except FileNotFoundError:
        return None
    return current if found == content else None


def check_conditional_writes(beside: str) -> None:
    """Refuse a server on which two runs could both take a lock. Each bucket is asked once."""
    bucket = beside.removeprefix("s3://").partition("/")[0]
    if (server := (client().meta.endpoint_url, bucket)) in _probed:
        return
    probe = f"{beside}.probe-{uuid.uuid4().hex}"

    def put(**condition: str) -> None:
        request(probe, lambda s3, place: s3.put_object(**place, Body=b"probe", **condition))

    put()
    try:
        for condition in ({"IfNoneMatch": "*"}, {"IfMatch": f'"{"0" * 32}"'}):
            with suppress(Conflict):
                put(**condition)
                raise _unconditional(bucket)
    finally:
        request(probe, lambda s3, place: s3.delete_object(**place))
    _probed.add(server)


def _unconditional(bucket: str) -> UserError:
    return UserError(
        f"The S3 server of the bucket {bucket} ignores conditional writes (If-None-Match and "
        "If-Match), so two runs could overwrite each other. Upgrade it, or set CLICKMILL_STORE "
        "to a shared folder."
    )
