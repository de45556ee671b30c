"""The stages before training, and the reader, on as many files and shards as the Terabyte data."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.scale.growth import Growth, cpu_seconds
from benchmarks.stages import run_stages
from clickmill import storage
from clickmill.core.events import Events
from clickmill.core.resources import cores
from clickmill.data.quality.data_checks import review
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.reader_pool import pooled_rounds
from clickmill.data.shards.row_sets import RowSet, Selection
from clickmill.data.shards.sampler import Sampler, Steps
from clickmill.data.sources.synthetic import write_criteo
from clickmill.formats.manifests import ParsedFile, PreprocessManifest, Shard, to_record
from clickmill.modeling.features import stage as features
from clickmill.operations.recipes import load_recipe
from clickmill.schema.rules import RowRule
from clickmill.storage.store import FORMAT_VERSION, MANIFEST, Manifests, Spec, Store

SHARDS, FILES = (6_500, 65_000), (600, 6_000)
BATCH_SIZE = 65_536
_DAYS = 24
#: Of a stand-in for a file or a shard, where a stage reads every row.
_FEW_ROWS = 16


def measure_growth(folder: Path, linked: Sequence[Manifests]) -> Iterator[Growth]:
    """``linked`` is what ``full_shards`` returns."""
    logs = [_write_files(folder / f"logs-{count}", count) for count in FILES]
    recipes = [load_recipe("mlperf", [str(each)]) for each in logs]

    def preprocess(size: int) -> None:
        run_stages(tempfile.mkdtemp(dir=folder), recipes[size], "preprocess")

    def grow(name: str, unit: str, sizes: Sequence[int], work: Callable[[int], object]) -> Growth:
        return Growth(name, unit, sizes, cpu_seconds(partial(work, 0), partial(work, 1)))

    yield grow("preprocess", "files", FILES, preprocess)

    def check(size: int) -> None:
        store, preprocessed = (
            Store(tempfile.mkdtemp(dir=folder)),
            linked[size].folders["preprocess"],
        )
        review(store, preprocessed, recipes[size].checks, None, False, recipes[size].data)

    yield grow("data checks", "shards", SHARDS, check)

    small = _parsed(folder / "few", [_FEW_ROWS] * 8)
    many = [
        link_shards(small, folder / f"few-{n}", n, k) for n, k in zip(SHARDS, FILES, strict=True)
    ]

    def fit(size: int) -> None:
        out = tempfile.mkdtemp(dir=folder)
        features.run(Spec("features", recipes[size], out, out, {**many[size].folders}), Events())

    yield grow("features", "shards", SHARDS, fit)

    def first_batch(size: int) -> None:
        next(Sampler(_all_rows(linked[size]), BATCH_SIZE, seed=0).rounds(0, 1, 0, 8))

    yield grow("train: the first batch", "shards", SHARDS, first_batch)

    def read_sample(size: int) -> None:
        list(_all_rows(linked[size]).sample(2**15).batches(4096))

    yield grow("reading a sample", "shards", SHARDS, read_sample)


def full_shards(folder: Path) -> list[Manifests]:
    """Preprocess outputs of both sizes, whose shards are as large as real ones."""
    real = _parsed(folder / "real", [66_000] * 6)
    return [link_shards(real, folder / str(n), n, k) for n, k in zip(SHARDS, FILES, strict=True)]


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


def reader_rate(linked: Manifests, batch_size: int, ranks: int, seconds: float = 3) -> float:
    """Shuffled rows a second for the first rank, after its first window."""
    sampler = Sampler(_all_rows(linked), batch_size, seed=0)
    rounds = sampler.rounds(0, sampler.steps_per_epoch, 0, ranks)
    return _rate(rounds, seconds)


def step_slowdown(linked: Manifests, ranks: int, rate: float) -> float:
    """How much longer a step's host work takes when it also gets so many rows a second.

    The step is a loop of small tensor operations, each of which gives the GIL up and takes it back.
    The batches come as a GPU's do, but are not uploaded.
    """
    import torch

    from clickmill.modeling.training.batches import training_batches
    from clickmill.modeling.training.ranks.world import World

    class AsOnGpu(World):
        cuda = True

        def select_device(self) -> None:
            """There is none."""

    sampler, tensor = Sampler(_all_rows(linked), BATCH_SIZE, seed=0), torch.zeros(8)
    world = AsOnGpu(0, ranks, ranks, ranks, torch.device("cpu"), cores())
    batches = training_batches(sampler, 0, sampler.steps_per_epoch, world)
    next(batches)

    def operations_a_second(rows_a_second: float) -> float:
        started, count, rows = time.perf_counter(), 0, 0
        while (spent := time.perf_counter() - started) < 2:
            if rows < spent * rows_a_second:
                rows += len(next(batches).labels)
            for _ in range(300):
                tensor.add(1)
            count += 300
        return count / (time.perf_counter() - started)

    ratios = []
    for _ in range(5):
        time.sleep(0.5)  # The reader fills its buffers, and rests.
        ratios.append(operations_a_second(0) / operations_a_second(rate))
    return statistics.median(ratios) - 1


def pooled_rate(linked: Manifests, processes: int, seconds: float = 3) -> float:
    """Shuffled rows a second that so many reader processes give a single rank."""
    sampler = Sampler(_all_rows(linked), BATCH_SIZE, seed=0)
    rounds = pooled_rounds(sampler, 0, sampler.steps_per_epoch, 0, 1, processes)
    return _rate(rounds, seconds)


def _rate(rounds: Iterator[Steps], seconds: float) -> float:
    next(rounds)
    started, rows = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        rows += int(next(rounds).real.sum())
    return rows / (time.perf_counter() - started)


def _all_rows(linked: Manifests) -> RowSet:
    manifests = Manifests(linked.folders)  # Read anew, as each stage and rank does.
    shards = Shards.of(manifests)
    rule = RowRule({file.digest: [[0, file.rows]] for file in manifests.preprocess.files})
    return RowSet(shards, Selection(rule), shards.block_rows)


def _parsed(folder: Path, rows: Sequence[int]) -> Manifests:
    for day, count in enumerate(rows):
        write_criteo(folder / "logs" / f"day_{day}", count, day=day)
    recipe = load_recipe(None, [str(folder / "logs")])
    return Manifests.of(run_stages(folder / "store", recipe, "preprocess"))


def _write_files(folder: Path, count: int) -> Path:
    """Parts of a few rows, in a folder for each day."""
    write_criteo(whole := folder.with_suffix(".tsv"), count * _FEW_ROWS)
    lines = whole.read_bytes().splitlines(keepends=True)
    for number in range(count):
        day = folder / f"day=2015-03-{number * _DAYS // count + 1:02d}"
        day.mkdir(parents=True, exist_ok=True)
        part = lines[number * _FEW_ROWS : (number + 1) * _FEW_ROWS]
        (day / f"part-{number:05d}.tsv").write_bytes(b"".join(part))
    return folder
