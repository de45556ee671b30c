"""The preprocess stage. Each file has its own output in the store, so it is parsed only once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

from clickmill import storage, workers
from clickmill.data import remote, urls
from clickmill.data.config import DataConfig
from clickmill.data.identity import refuse_copies
from clickmill.data.parts import rejects_of, write_parts
from clickmill.data.reader import open_log
from clickmill.data.rejects import REJECTS_FILE, Reject, write_rejects
from clickmill.data.sources import Source
from clickmill.data.space import check_space
from clickmill.data.unpacking import is_plain
from clickmill.errors import UserError
from clickmill.events import Events
from clickmill.resources import cores
from clickmill.spec import Spec
from clickmill.store import Output, Store, fingerprint

#: Raise this when the same file would give other rows, or be cut into other parts.
PARSER_VERSION = 2
_MOST_NOTICES = 10


def run(spec: Spec, events: Events) -> dict[str, Any]:
    config = spec.recipe.data
    outputs = _parse_all(spec, events)
    parsed = [(s, o, o.manifest) for s, o in zip(spec.sources, outputs, strict=True)]
    notices = [f"{source.path}: {notice}." for source, _, m in parsed for notice in m["notices"]]
    for notice in notices[:_MOST_NOTICES]:
        events.warn(notice)
    if len(notices) > _MOST_NOTICES:
        events.warn(f"There are {len(notices) - _MOST_NOTICES:,} more such notices.")

    def rejects() -> Iterator[tuple[str, Reject]]:
        return ((s.path, reject) for s, o, m in parsed for reject in rejects_of(o.path, m))

    rejected = sum(manifest["rejected"] for _, _, manifest in parsed)
    if rejected > config.max_bad_rows:
        file, reject = next(islice(rejects(), config.max_bad_rows, None))
        raise reject.error(file, config.max_bad_rows)
    if rejected:
        write_rejects(spec.path(REJECTS_FILE), rejects())
        events.warn(f"{rejected:,} bad rows were left out. See {spec.path(REJECTS_FILE)}")

    # Spark writes a part file for an empty partition too, so only a whole day must have rows.
    filled = [entry for entry in parsed if entry[2]["rows"]]
    days = {source.day for source, _, _ in filled}
    for source in spec.sources:
        if source.day not in days:
            raise UserError(f"{source.path} has no rows. Leave it out, or fill it.")
    # A file and its compressed or converted copy have different digests.
    refuse_copies((s.path, (m["rows"], m["clicks"], m["opening"])) for s, _, m in filled)
    return {
        "schema": config.columns.to_json(),
        "rows": sum(manifest["rows"] for _, _, manifest in filled),
        "clicks": sum(manifest["clicks"] for _, _, manifest in filled),
        "rejected": rejected,
        "files": [_file_entry(*entry) for entry in filled],
        "shards": [shard for entry in filled for shard in _shard_entries(spec.folder, *entry)],
    }


def _file_entry(source: Source, output: Output, manifest: dict[str, Any]) -> dict[str, Any]:
    return {
        **{key: getattr(source, key) for key in ("path", "digest", "day", "role")},
        **{key: manifest[key] for key in ("rows", "clicks", "rejected")},
        "output": output.id,
        "parsed": not output.reused,
    }


def _shard_entries(
    folder: str, source: Source, output: Output, manifest: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    position = 0
    for shard in manifest["shards"]:
        path = storage.relative(storage.join(output.path, shard["path"]), folder)
        yield {"path": path, "rows": shard["rows"], "digest": source.digest, "position": position}
        position += shard["rows"]


def _parse_all(spec: Spec, events: Events) -> list[Output]:
    config, store = spec.recipe.data, Store(spec.store)
    keys = {
        source: fingerprint(["parse", PARSER_VERSION, source.digest, config.parse_settings()])
        for source in spec.sources
    }
    check_space(store, keys, config, spec.redo is not None)
    # Gzip can only be unpacked from its start, so several files are read at once. The spare
    # readers keep the cores busy while others wait for the disk to confirm their records.
    readers = min(workers.slots() + 3, len(spec.sources))
    ahead, on_cluster = (workers.slots() + 1) // readers + 2, workers.is_remote()
    done = dict.fromkeys(spec.sources, 0)
    stopping = threading.Event()

    def output_of(source: Source) -> Output:
        def advance(offset: int) -> None:
            if stopping.is_set():
                raise InterruptedError
            done[source] = offset

        def build(folder: str) -> dict[str, Any]:
            if on_cluster:
                return _parse_on_cluster(source, config, folder, parsers, ahead, advance)
            return _parse(source, urls.reveal(source.path), config, folder, parsers, ahead, advance)

        output = store.produce("parse", keys[source], build, spec.redo)
        done[source] = source.size
        return output

    with workers.executor() as parsers, ThreadPoolExecutor(readers) as pool:
        futures = [pool.submit(output_of, source) for source in spec.sources]
        total = sum(source.size for source in spec.sources)
        try:
            for future in futures:
                while wait([future], timeout=0.25).not_done:
                    events.progress("preprocess", sum(done.values()), total, "bytes")
                future.result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
    events.progress("preprocess", total, total, "bytes")
    return [future.result() for future in futures]


def _parse(
    source: Source,
    address: str,
    config: DataConfig,
    folder: str,
    pool: Executor,
    ahead: int,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    try:
        with (
            remote.local_file(source.path, address, source.digest) as path,
            open_log(path, source.path, config, training=True) as log,
        ):
            return write_parts(log, source, folder, pool, ahead, advance)
    except (UserError, FileNotFoundError):
        source.check_unchanged()  # A file that is still being written looks cut off.
        raise


def _parse_on_cluster(
    source: Source,
    config: DataConfig,
    folder: str,
    cluster: Executor,
    ahead: int,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """No rows pass through the scheduler: workers take spans of a file, or else all of it."""
    manifest = None
    if not urls.is_remote(source.path) and is_plain(source.path):
        with open_log(source.path, source.path, config, training=True) as log:
            if log.spanned:
                manifest = write_parts(log, source, folder, cluster, ahead, advance)
    if manifest is None:
        address = urls.Private(urls.reveal(source.path))
        job = cluster.submit(_parse_on_worker, source, address, config, folder)
        try:
            while wait([job], timeout=0.25).not_done:
                advance(0)
        finally:
            job.cancel()
        manifest = job.result()
    _check_arrived(folder, manifest["shards"])
    return manifest


def _parse_on_worker(
    source: Source, address: urls.Private, config: DataConfig, folder: str
) -> dict[str, Any]:
    # The cluster gave this call one core; a second thread keeps it busy while the disk works.
    threads = min(cores(), 2)
    with ThreadPoolExecutor(threads) as pool:
        return _parse(source, address.text, config, folder, pool, threads + 1, lambda offset: None)


def _check_arrived(folder: str, shards: Sequence[dict[str, Any]]) -> None:
    if {shard["path"] for shard in shards} - set(storage.names(folder)):
        raise UserError(
            f"What the Dask workers wrote to {folder} cannot be seen from here. Put the work "
            "folder on a disk that they share, or set CLICKMILL_STORE to an s3:// address."
        )
