"""Knowing each input file by its content."""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from clickmill import storage
from clickmill.data import array_files, remote, urls
from clickmill.data.digests import digest
from clickmill.data.sources import Source, day_of, status
from clickmill.errors import UserError
from clickmill.resources import cores
from clickmill.store import fingerprint


def identify(files: Sequence[str], store_root: str) -> tuple[Source, ...]:
    """Digest the files. A digest is cached by path, size and modification time."""
    with ThreadPoolExecutor(cores()) as pool:
        sources = list(pool.map(lambda file: _identify(file, store_root), files))
    # Parts without rows are often alike, so parts are compared once they have been parsed.
    refuse_copies((s.path, s.digest) for s in sources if s.size and day_of(s.path) == s.path)
    days = {day: number for number, day in enumerate(dict.fromkeys(map(day_of, files)))}
    return tuple(replace(source, day=days[day_of(source.path)]) for source in sources)


def refuse_copies(files: Iterable[tuple[str, Hashable]]) -> None:
    first: dict[Hashable, str] = {}
    for path, content in files:
        if first.setdefault(content, path) != path:
            raise UserError(
                f"{path} has the same content as {first[content]}, so training rows would leak "
                "into validation. Leave one of them out."
            )


def _digest(path: str) -> str:
    with remote.local_file(path, urls.reveal(path)) as local:
        digests = [digest(file) for file in array_files.members(local)]
    return digests[0] if len(digests) == 1 else fingerprint(digests)


def _identify(path: str, store_root: str) -> Source:
    now = status(path)
    stamp = [now.size, now.mtime_ns, now.version]
    # An address's query may choose the file, so it is part of what the cache goes by.
    query = urls.reveal(path).partition("?")[2]
    cache = storage.join(store_root, "digests", f"{fingerprint(path + query)}.json")
    if (
        now.version
        and storage.exists(cache)
        and (known := storage.read_json(cache))["stamp"] == stamp
    ):
        return Source(path, known["digest"], now.size, now.mtime_ns)
    source = Source(path, _digest(path), now.size, now.mtime_ns)
    source.check_unchanged()
    storage.write_json(cache, {"format_version": 1, "stamp": stamp, "digest": source.digest})
    return source
