"""Opening a file's content through any compression and archive, each known by its first bytes."""

import bz2
import io
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from isal import igzip, isal_zlib

from clickmill.core.errors import UserError

_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", lambda stream: igzip.GzipFile(fileobj=stream, mode="rb")),
    "zstd": (
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda stream: pa.CompressedInputStream(stream, "zstd"),
    ),
    "bzip2": (rb"BZh[1-9]1AY&SY", bz2.BZ2File),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMAFile),
}
_DAMAGE: tuple[Any, ...] = (
    *(EOFError, OSError, zlib.error, isal_zlib.error, lzma.LZMAError),
    *(tarfile.TarError, zipfile.BadZipFile),
)
_NOT_DATA = re.compile(r"(^|/)(_|\.(?!/)|(readme|licen[cs]e)[^/]*$)", re.IGNORECASE)
_TRAINING = "train.txt"
_MOST_LAYERS = 4


class Enough(Exception):
    """Raise this to leave an archive without reading it to its end."""


@dataclass(frozen=True)
class Content:
    stream: io.BufferedReader
    #: Whether these are the file's own bytes.
    plain: bool
    #: How far the file on disk has been read.
    offset: Callable[[], int]
    #: The file that was chosen in an archive of several.
    chosen: str | None = None


@contextmanager
def unpacked(path: str, name: str, member: str | None, training: bool) -> Iterator[Content]:
    """``name`` is what messages call the file."""
    with open(path, "rb") as file, ExitStack() as stack:
        stream, chosen, outer = _decompressed(file, name), None, None
        plain = stream is file
        head, stream = look(stream, 512)
        if head.startswith(b"PK\x03\x04") and plain:
            with _explained(name, "zip"):
                archive = stack.enter_context(zipfile.ZipFile(file))
                names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
                wanted, chosen = _choose(names, name, member, training)
                inner: Any = _open_zipped(archive, wanted, name)
            stream, plain = _decompressed(_guarded(inner, name, "zip"), name), False
        elif _is_tar(head):
            with _explained(name, "tar"):
                with open(path, "rb") as again:
                    listing = (entry.name for entry, _ in _tarred(_decompressed(again, name)))
                    wanted, chosen = _choose(listing, name, member, training)
                inner = next(tar.extractfile(e) for e, tar in _tarred(stream) if e.name == wanted)
            outer = stream
            stream, plain = _decompressed(_guarded(inner, name, "tar"), name), False
        yield Content(stream, plain, file.tell, chosen)
        # The checksum of a compressed archive is at its very end.
        while outer is not None and outer.read(2**20):
            pass


def is_plain(path: str) -> bool:
    with open(path, "rb") as file:
        head = file.read(512)
    magics = [b"PK\x03\x04", *(magic for magic, _ in _COMPRESSIONS.values())]
    return not (_is_tar(head) or any(re.match(magic, head) for magic in magics))


def look(stream: Any, count: int) -> tuple[bytes, Any]:
    """A stream's first bytes, and a stream that still begins with them."""
    head = stream.read(count)
    if stream.seekable():
        stream.seek(-len(head), io.SEEK_CUR)
        return head, stream
    rest = io.BytesIO(head)
    return head, stream_of(lambda buffer: rest.readinto(buffer) or stream.readinto(buffer))


def stream_of(fill: Callable[[memoryview], int]) -> io.BufferedReader:
    """``fill`` works like ``readinto``, so that streams on top of each other copy nothing."""

    class Raw(io.RawIOBase):
        def readable(self) -> bool:
            return True

        def readinto(self, buffer: Any) -> int:
            return fill(buffer)

    return io.BufferedReader(Raw())


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and b"\0" in head


def _decompressed(stream: Any, name: str) -> Any:
    for _ in range(_MOST_LAYERS):
        head, stream = look(stream, 10)
        kinds = [kind for kind, (magic, _) in _COMPRESSIONS.items() if re.match(magic, head)]
        if not kinds:
            break
        stream = _guarded(_COMPRESSIONS[kinds[0]][1](stream), name, kinds[0])
    return stream


def _guarded(stream: Any, name: str, kind: str) -> io.BufferedReader:
    def fill(buffer: memoryview) -> int:
        with _explained(name, kind):
            block = stream.read(min(len(buffer), 2**19))  # Small enough to stay in the cache.
        buffer[: len(block)] = block
        return len(block)

    return stream_of(fill)


@contextmanager
def _explained(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UserError(
            f"{name} is a cut-off or damaged {kind} file ({error}). Copy or download it again."
        ) from None


def _tarred(stream: Any) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
    # Not closed here, because the member is read afterwards; it holds nothing but the stream.
    archive = tarfile.open(fileobj=stream, mode="r|", bufsize=2**18)  # noqa: SIM115
    return ((entry, archive) for entry in archive if entry.isfile())


def _open_zipped(archive: zipfile.ZipFile, member: str, name: str) -> Any:
    try:
        return archive.open(member)
    except RuntimeError:
        raise UserError(f"{name} is encrypted, or packed in a rare way. Unpack it first.") from None


def _choose(
    names: Iterable[str], name: str, member: str | None, training: bool
) -> tuple[str, str | None]:
    """The file to read, and the same again if the user should hear of the choice."""
    logs = []
    for inner in names:
        if inner in ("[Content_Types].xml", "META-INF/manifest.xml"):
            raise UserError(f"{name} is a spreadsheet or a document. Save it as CSV.")
        if member in (inner, posixpath.basename(inner)):
            return inner, None
        if member is None and training and posixpath.basename(inner) == _TRAINING:
            return inner, inner
        if not _NOT_DATA.search(inner):
            logs.append(inner)
    if len(logs) == 1 and member is None:
        return logs[0], None
    listed = ", ".join(logs[:5]) + ", …" * (len(logs) > 5) or "no data file"
    raise UserError(f"{name} holds {listed}. Set data.member to the one to read, or unpack it.")
