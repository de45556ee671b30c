"""The preprocess stage. Each file has its own output in the store, so it is parsed only once."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill import storage
from clickmill.data.schema import CRITEO
from clickmill.data.shards import write_shard
from clickmill.data.sources import Source
from clickmill.errors import UserError
from clickmill.events import Events
from clickmill.resources import cores
from clickmill.spec import Spec
from clickmill.store import Output, Store, fingerprint

PARSER_VERSION = 1


def run(spec: Spec, events: Events) -> dict[str, Any]:
    files, shards = [], []
    for source, output in zip(spec.sources, _parse_all(spec, events), strict=True):
        parsed = output.manifest
        position = 0
        for shard in parsed["shards"]:
            path = storage.relative(storage.join(output.path, shard["path"]), spec.folder)
            shards.append(
                {"path": path, "rows": shard["rows"], "digest": source.digest, "position": position}
            )
            position += shard["rows"]
        files.append(
            {
                "path": source.path,
                "digest": source.digest,
                "rows": parsed["rows"],
                "clicks": parsed["clicks"],
                "output": output.id,
                "parsed": not output.reused,
            }
        )
    return {
        "schema": CRITEO.to_json(),
        "rows": sum(file["rows"] for file in files),
        "clicks": sum(file["clicks"] for file in files),
        "rejected": 0,
        "files": files,
        "shards": shards,
    }


def _parse_all(spec: Spec, events: Events) -> list[Output]:
    # Gzip can only be unpacked from its start, so several files are read at once.
    readers = min(cores(), len(spec.sources))
    done = dict.fromkeys(spec.sources, 0)
    stopping = threading.Event()

    def output_of(source: Source) -> Output:
        def advance(offset: int) -> None:
            if stopping.is_set():
                raise InterruptedError
            done[source] = offset

        def build(folder: str) -> dict[str, Any]:
            shards = list(_parse(source, folder, parsers, cores() // readers + 2, advance))
            if not shards:
                raise UserError(f"{source.path} has no rows. Leave it out, or fill it.")
            totals = {name: sum(shard[name] for shard in shards) for name in ("rows", "clicks")}
            return {**totals, "shards": shards}

        key = fingerprint(["parse", PARSER_VERSION, source.digest])
        output = Store(spec.store).produce("parse", key, build, spec.redo)
        done[source] = source.size
        return output

    # One parser more than cores, because each also waits for the disk.
    with ThreadPoolExecutor(cores() + 1) as parsers, ThreadPoolExecutor(readers) as pool:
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
    source: Source, folder: str, pool: Executor, ahead: int, advance: Callable[[int], None]
) -> Iterator[dict[str, Any]]:
    # Imported here because loading the compiled parser takes a moment, and is often not needed.
    from clickmill.data.criteo import read_criteo

    def write(index: int, batch: pa.RecordBatch) -> dict[str, Any]:
        name = f"part-{index:05d}.arrow"
        if batch.num_rows:
            write_shard(storage.join(folder, name), batch)
        clicks = int(np.count_nonzero(batch[CRITEO.label].to_numpy()))
        return {"path": name, "rows": batch.num_rows, "clicks": clicks}

    source.check_unchanged()
    for shard, offset in read_criteo(source.path, pool, write, need_labels=True, ahead=ahead):
        advance(offset)
        if shard["rows"]:
            yield shard
    source.check_unchanged()
