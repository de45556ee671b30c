"""Full-size metadata on little real data, and the reader's rate on it."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.stages import run_stages
from clickmill import storage
from clickmill.core.manifests import ParsedFile, PreprocessManifest, RowRule, Shard, to_record
from clickmill.dataset.sampler import Sampler
from clickmill.dataset.shards import Shards
from clickmill.dataset.splits import RowSet, Selection
from clickmill.ingest.synthetic import write_criteo
from clickmill.runtime.recipes import load_recipe
from clickmill.storage.store import FORMAT_VERSION, MANIFEST, Manifests

_DAYS = 24


def link_shards(real: Manifests, folder: Path, shards: int, files: int) -> Manifests:
    """A preprocess output of so many shards and files. Each shard is a hard link to a real one."""
    folder.mkdir(parents=True)
    original, entries, rows = real.preprocess, [], [0] * files
    for number in range(shards):
        shard, file = original.shards[number % len(original.shards)], number * files // shards
        os.link(Path(real.folders["preprocess"], shard.path), folder / f"{number}.arrow")
        entries.append(Shard(f"{number}.arrow", shard.rows, f"{file:032x}", rows[file]))
        rows[file] += shard.rows
    clicks = [count * original.clicks // original.rows for count in rows]
    parsed = [
        ParsedFile(f"/{n}", f"{n:032x}", n * _DAYS // files, "data", *counts, 0, f"{n:016x}", False)
        for n, counts in enumerate(zip(rows, clicks, strict=True))
    ]
    manifest = PreprocessManifest(original.schema, sum(rows), sum(clicks), 0, parsed, entries)
    header = {"format_version": FORMAT_VERSION, "stage": "preprocess", "seconds": 0}
    storage.write_json(str(folder / MANIFEST), header | to_record(manifest))
    return Manifests({"preprocess": str(folder)})


def reader_rate(linked: Manifests, batch_size: int, ranks: int, seconds: float = 5) -> float:
    """Shuffled rows a second for the first rank, after its first window."""
    shards = Shards.of(linked)
    rule = RowRule({file.digest: [[0, file.rows]] for file in linked.preprocess.files})
    sampler = Sampler(RowSet(shards, Selection(rule), shards.block_rows), batch_size, seed=0)
    rounds = sampler.rounds(0, sampler.steps_per_epoch, 0, ranks)
    next(rounds)
    started, rows = time.perf_counter(), 0
    for batches in rounds:
        rows += sum(batch.real for batch in batches)
        if time.perf_counter() - started > seconds:
            break
    return rows / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=65_000)
    parser.add_argument("--files", type=int, default=6000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_criteo(folder / "log", 400_000)
        real = run_stages(folder / "store", load_recipe(None, [str(folder / "log")]), "preprocess")
        linked = link_shards(Manifests.of(real), folder / "linked", options.shards, options.files)
        for batch_size, ranks in ((65_536, 8), (65_536, 32), (2048, 1)):
            rate = reader_rate(linked, batch_size, ranks)
            print(f"Batches of {batch_size:,} on {ranks} rank(s): {rate:,.0f} rows/s for one rank")


if __name__ == "__main__":
    main()
