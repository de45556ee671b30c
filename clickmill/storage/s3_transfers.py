"""Large files to and from S3, in parts. boto3's own transfers would start over for one failure."""

import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO

from botocore.exceptions import BotoCoreError, ClientError

from clickmill.core.errors import ClickmillError, UserError
from clickmill.storage.lease import checked_request
from clickmill.storage.s3_requests import Conflict, T, client

PART_BYTES = 16 * 2**20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 8


def upload(location: str, file: BinaryIO) -> None:
    """Store all of a file."""
    length, reading = file.seek(0, os.SEEK_END), threading.Lock()
    size = max(PART_BYTES, -(-length // _MOST_PARTS))

    def part(start: int) -> bytes:
        with reading:
            file.seek(start)
            return file.read(size)

    if length <= size:
        _call(location, "put_object", Body=part(0))
        return
    mark = {"upload": uuid.uuid4().hex}
    begun = _call(location, "create_multipart_upload", Metadata=mark)

    def send(start: int) -> dict[str, Any]:
        number = {"PartNumber": start // size + 1}
        sent = _call(
            location, "upload_part", UploadId=begun["UploadId"], Body=part(start), **number
        )
        return number | {"ETag": sent["ETag"]}

    try:
        parts = {"Parts": _each(send, range(0, length, size))}
        _call(
            location, "complete_multipart_upload", UploadId=begun["UploadId"], MultipartUpload=parts
        )
    except FileNotFoundError:
        # An earlier try may have completed it although its answer did not arrive.
        with suppress(FileNotFoundError):
            if _call(location, "head_object")["Metadata"] == mark:
                return
        raise ClickmillError(
            f"S3 dropped the upload of {location}. Run the command again."
        ) from None
    except BaseException:
        with suppress(BotoCoreError, ClientError):  # Once, since the server may be away.
            client().abort_multipart_upload(**{k: begun[k] for k in ("Bucket", "Key", "UploadId")})
        raise


def download(location: str, path: str) -> None:
    """Copy an object to a local file."""
    head = _call(location, "head_object")
    os.makedirs(os.path.dirname(path), exist_ok=True)

    def fetch(start: int) -> None:
        span = {"Range": f"bytes={start}-{start + PART_BYTES - 1}", "IfMatch": head["ETag"]}
        content = checked_request(
            location, lambda s3, place: s3.get_object(**place, **span)["Body"].read()
        )
        with open(path, "r+b") as file:
            file.seek(start)
            file.write(content)

    open(path, "wb").close()
    try:
        _each(fetch, range(0, head["ContentLength"], PART_BYTES))
    except Conflict:
        raise UserError(f"{location} changed while it was read. Start a new run.") from None


def _call(location: str, operation: str, **arguments: Any) -> dict[str, Any]:
    return checked_request(location, lambda s3, place: getattr(s3, operation)(**place, **arguments))


def _each(work: Callable[[int], T], starts: range) -> list[T]:
    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        return [*pool.map(work, starts)]
