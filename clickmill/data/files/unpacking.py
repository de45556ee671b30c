"""Opens a file through any compression and archive, which are recognised by their magic bytes."""

import bz2
import io
import lzma
import os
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

_PEEK_BYTES, _HEAD_BYTES = 2**16, 2 * 2**20
_ZIP = b"PK\x03\x04"
_ZSTD = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", lambda stream: igzip.GzipFile(fileobj=stream, mode="rb")),
    "zstd": (_ZSTD, lambda stream: pa.CompressedInputStream(stream, "zstd")),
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
    """An unpacked file that is open for reading."""

    #: Seekable only if the file is neither compressed nor an archive.
    stream: io.BufferedReader
    #: How far the file on disk has been read.
    offset: Callable[[], int]
    #: The file that was chosen in an archive of several.
    chosen: str | None = None


@contextmanager
def unpacked(path: str, name: str, member: str | None, training: bool) -> Iterator[Content]:
    """Open a file's unpacked content. ``name`` is what messages call the file."""
    with open(path, "rb", _PEEK_BYTES) as file, ExitStack() as stack:
        assert isinstance(file, io.BufferedReader)
        stream, chosen, outer = _decompressed(file, name), None, None
        if stream is file and file.peek().startswith(_ZIP):
            with explain_damage(name, "zip"):
                archive = stack.enter_context(zipfile.ZipFile(file))
                names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
                wanted, chosen = _choose(names, name, member, training)
                inner: Any = _open_zipped(archive, wanted, name)
            stream = _decompressed(_guarded(inner, name, "zip"), name)
        elif _is_tar(stream.peek()):
            with explain_damage(name, "tar"):
                with open(path, "rb") as again:
                    listing = (entry.name for entry, _ in _tarred(_decompressed(again, name)))
                    wanted, chosen = _choose(listing, name, member, training)
                inner = next(tar.extractfile(e) for e, tar in _tarred(stream) if e.name == wanted)
            outer, stream = stream, _decompressed(_guarded(inner, name, "tar"), name)
        yield Content(stream, file.tell, chosen)
        # The checksum of a compressed archive is at its very end.
        while outer is not None and outer.read(2**20):
            pass


def is_plain(path: str) -> bool:
    """Whether the file is neither compressed nor an archive."""
    with open(path, "rb") as file:
        head = file.read(512)
    return not (head.startswith(_ZIP) or _is_tar(head) or _compression(head))


def stream_of(read: Callable[[int], bytes]) -> io.BufferedReader:
    """A stream over a function ``read(n)``, which returns at least n bytes until the end."""
    return io.BufferedReader(_Blocks(read), _PEEK_BYTES)


def head_of(stream: io.BufferedReader) -> bytes:
    """The first 2 MiB of one of this module's streams, without moving its position."""
    raw = stream.raw
    return raw.head if isinstance(raw, _Blocks) else os.pread(stream.fileno(), _HEAD_BYTES, 0)


@contextmanager
def explain_damage(name: str, kind: str, *others: type[Exception]) -> Iterator[None]:
    """Turn what libraries raise for a broken file into one message."""
    try:
        yield
    except (*_DAMAGE, *others) as error:
        reason = str(error).partition("\n")[0][:120]
        raise UserError(
            f"{name} is a cut-off or damaged {kind} file ({reason}). Copy or download it again."
        ) from None


class _Blocks(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.head = read(_HEAD_BYTES)
        self._read, self._block = read, io.BytesIO(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._block.readinto(buffer)):
            self._block = io.BytesIO(self._read(2**19))  # Small enough to stay in the cache.
        return count or self._block.readinto(buffer)


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and b"\0" in head[:512]


def _compression(head: bytes) -> str | None:
    return next((kind for kind, (magic, _) in _COMPRESSIONS.items() if re.match(magic, head)), None)


def _decompressed(stream: io.BufferedReader, name: str) -> io.BufferedReader:
    for _ in range(_MOST_LAYERS):
        if not (kind := _compression(stream.peek())):
            break
        stream = _guarded(_COMPRESSIONS[kind][1](stream), name, kind)
    return stream


def _guarded(stream: Any, name: str, kind: str) -> io.BufferedReader:
    """A stream whose read errors are reported as damage. Others, like a full disk, are not."""
    return stream_of(explain_damage(name, kind)(stream.read))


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
    """The archive's member to read, and its name again if the user should be told the choice."""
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
    listed = ", ".join([*logs[:5], "…"] if logs[5:] else logs) or "no data file"
    raise UserError(f"{name} holds {listed}. Set data.member to the one to read, or unpack it.")
