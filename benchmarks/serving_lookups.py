"""Ranking by ids alone: its time beside the bare model's, and a million users' load and memory."""

import argparse
import http.client
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.comparison import Comparison, Figure, report
from benchmarks.processes import CLICKMILL, timed_clickmill
from benchmarks.serving import running_server
from benchmarks.untrained import write_untrained
from clickmill.config.recipe import Recipe, parse_recipe
from clickmill.core.events import Events
from clickmill.data.joins.lookup import Lookup
from clickmill.modeling.export.lookup_files import write_lookups
from clickmill.modeling.export.stage import export_checkpoint
from clickmill.modeling.features.vector_scaling import MEAN, SCALE
from clickmill.modeling.features.vocabulary import Vocabulary, build_lookup
from clickmill.modeling.quantization.quantized_model import Precisions, write_quantized
from clickmill.schema.columns import Schema
from clickmill.scorer.id_rules import to_hashed_ids
from clickmill.scorer.scorer import Scorer

_CANDIDATES, _ITEMS, _CALLS, _BATCH_ROWS, _WORKERS = 200, 100_000, 200, 2**16, 2
#: How many times the bare model's time a request of ids may take.
_MOST = 1.5
#: Two side tables, two histories and two click rates, as a model of films might have.
_OF_USER = {"dense": ["age", "seen", "rate"], "sparse": ["gender", "job", "zip"]}
_OF_ITEM = {"dense": ["year", "shown", "item_rate"], "sparse": ["studio", "country"]}
_LISTS = {"genres": 6, "liked": 30, "skipped": 30}
SCHEMA = Schema.of(
    "click",
    [*_OF_USER["dense"], *_OF_ITEM["dense"]],
    ["user_id", "item_id", *_OF_USER["sparse"], *_OF_ITEM["sparse"]],
    _LISTS,
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving_lookups")
    parser.description = __doc__
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--file-rows", type=int, default=1_000_000, help="0 leaves predict out")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the export for a next time")
    options = parser.parse_args()
    lines: list[Comparison | Figure] = []
    with tempfile.TemporaryDirectory() as temporary:
        work = options.keep or Path(temporary)
        if not (export := work / "export").exists():
            _export(work, options.users)
        requests = _requests(options.users)
        for runtime in ("ONNX", "TorchScript"):
            scorer = Scorer(export, threads=1, torchscript=runtime == "TorchScript")
            lines.append(_in_process(runtime, scorer, requests, options.rounds))
        _print_load_time(export)
        _print_over_http(export, Scorer(export, threads=1), requests, options.rounds)
        if options.file_rows:
            _print_predict(work, options.users, options.file_rows)
    return report(lines)


def untrained_export(
    folder: Path, recipe: Recipe, schema: Schema, lookups: Sequence[Lookup], known: int
) -> Path:
    """The export of a model of random weights, which knows the ids 0 to ``known`` - 1."""
    ids, dense = np.sort(to_hashed_ids(pa.array(range(known)))), len(schema.dense)
    vocabularies = [Vocabulary(ids, np.arange(1, known + 1)) for _ in schema.slots]
    encoder = build_lookup(vocabularies) | {
        "list_slots": np.array([slots for _, slots in schema.multi_hot]),
        "mean": np.ones(dense, np.float32),
        "scale": np.ones(dense, np.float32),
        "boundaries": np.array([[0, 2, 9]] * dense, np.float32),
    }
    for kind, own in schema.layout.with_layers.items():
        encoder[f"unencoded.{kind.name}"] = np.array([own[0].place.start, own[-1].place.stop])
        encoder |= dict.fromkeys((MEAN, SCALE), np.ones(sum(f.slots for f in own), np.float32))
    tables = dict.fromkeys(schema.slots, known + 1) | dict.fromkeys(schema.dense, 5)
    checkpoint = write_untrained(f"{folder}/checkpoint", recipe, schema, encoder, tables, 0.4)
    quantized, out = f"{folder}/quantized", folder / "export"
    write_quantized(
        checkpoint, Precisions(("int8",) * len(tables), "fp32"), {}, quantized, Events()
    )
    write = partial(write_lookups, lookups, schema)
    export_checkpoint(checkpoint, quantized, recipe, str(out), None, Events(), lookups=write)
    return out


def _export(work: Path, users: int) -> None:
    lookups = [
        _made_up("users", "user_id", users, _OF_USER, []),
        _made_up("items", "item_id", _ITEMS, _OF_ITEM, ["genres"]),
        _made_up("histories", "user_id", users, {"dense": [], "sparse": []}, ["liked", "skipped"]),
    ]
    recipe = parse_recipe({"export": {"formats": ["torchscript", "onnx"]}})
    export = untrained_export(work, recipe, SCHEMA, lookups, _ITEMS)
    size = sum(path.stat().st_size for path in export.rglob("*.npy"))
    print(f"The lookup tables of {users:,} users and {_ITEMS:,} items: {size / 1e6:.0f} MB")


def _made_up(
    name: str, key: str, count: int, single: dict[str, list[str]], lists: list[str]
) -> Lookup:
    known = to_hashed_ids(pa.array(range(_ITEMS)))

    def batches() -> Iterator[pa.RecordBatch]:
        random = np.random.default_rng(0)
        for start in range(0, count, _BATCH_ROWS):
            rows = len(keys := pa.array(range(start, min(start + _BATCH_ROWS, count))))
            columns = {key: to_hashed_ids(keys)}
            columns |= {each: random.random(rows, np.float32) for each in single["dense"]}
            columns |= {each: random.choice(known, rows) for each in single["sparse"]}
            for each in lists:
                ends = np.append(0, np.cumsum(random.integers(_LISTS[each] + 1, size=rows)))
                columns[each] = pa.ListArray.from_arrays(ends, random.choice(known, ends[-1]))
            yield pa.record_batch(columns)

    types = next(batches()).drop_columns([key]).schema
    unmatched = pa.record_batch([pa.nulls(1, each.type) for each in types], schema=types)
    return Lookup(name, (key,), (*types.names,), batches, unmatched)


def _requests(users: int) -> list[dict[str, Any]]:
    """Each has another user and other candidates, so that no cache holds their rows."""
    random = np.random.default_rng(0)
    return [
        {
            "shared": {"user_id": int(random.integers(users))},
            "candidates": [{"item_id": n} for n in random.choice(_ITEMS, _CANDIDATES).tolist()],
        }
        for _ in range(_CALLS)
    ]


def _medians(calls: Sequence[Callable[[int], object]]) -> list[float]:
    """Each call's median seconds. They take turns, so that a busy machine slows all alike."""
    seconds = np.zeros((_CALLS, len(calls)))
    for number in range(_CALLS):
        for side, call in enumerate(calls):
            started = time.perf_counter()
            call((number + side * _CALLS // len(calls)) % _CALLS)
            seconds[number, side] = time.perf_counter() - started
    return np.median(seconds, axis=0).tolist()


def _in_process(runtime: str, scorer: Scorer, requests: list[dict], rounds: int) -> Figure:
    arrays = [scorer.arrays(each["candidates"], each["shared"]) for each in requests]
    calls = [lambda n: scorer.score(*arrays[n]), lambda n: scorer.rank(**requests[n])]
    times = np.array([_medians(calls) for _ in range(rounds)])
    bare, by_id = 1000 * np.median(times, axis=0)
    print(f"{runtime}, {_CANDIDATES} candidates: bare model {bare:.2f} ms, by id {by_id:.2f} ms")
    ratios = (times[:, 1] / times[:, 0]).tolist()
    return Figure(f"Time by id over the bare model's, {runtime}", ratios, ".2f", most=_MOST)


def _print_load_time(export: Path) -> None:
    started = time.perf_counter()
    Scorer(export, threads=1)
    print(
        f"Loading, with the checksums of files in the cache: {time.perf_counter() - started:.2f} s"
    )


def _print_over_http(export: Path, scorer: Scorer, requests: list[dict], rounds: int) -> None:
    arrays = [scorer.arrays(each["candidates"], each["shared"]) for each in requests]
    bodies = [json.dumps(each).encode() for each in requests]
    command = [CLICKMILL, "serve", export, "--workers", _WORKERS, "--port"]
    with running_server(lambda port: [*command, port]) as (port, pid):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
            calls = [lambda n: scorer.score(*arrays[n]), lambda n: _post(link, bodies[n])]
            bare, served = 1000 * np.median([_medians(calls) for _ in range(rounds)], axis=0)
        print(f"HTTP, ONNX: {served:.2f} ms, which is {served / bare:.2f} times the bare model's")
        for body in bodies:  # New connections reach every worker.
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
                _post(link, body)
        maps = [m for p in psutil.Process(pid).children() for m in p.memory_maps(grouped=True)]
        tables = [each for each in maps if each.path.endswith(".npy")]
        mapped, own = (sum(getattr(m, n) for m in tables) / 1e6 for n in ("size", "anonymous"))
        print(f"{_WORKERS} workers map {mapped:.0f} MB of tables, and copy {own:.0f} MB of those")


def _post(link: http.client.HTTPConnection, body: bytes) -> None:
    link.request("POST", "/rank", body, {"Content-Type": "application/json"})
    answer = (reply := link.getresponse()).read()
    if reply.status != 200:
        sys.exit(f"/rank answered {reply.status}: {answer[:300]!r}")


def _print_predict(work: Path, users: int, rows: int) -> None:
    random = np.random.default_rng(0)
    ids = {"user_id": random.integers(users, size=rows), "item_id": random.choice(_ITEMS, rows)}
    pq.write_table(pa.table(ids), file := work / "ids.parquet")
    seconds, _ = timed_clickmill("predict", work / "export", file, "--out", work / "out.parquet")
    print(f"predict, {rows:,} rows of ids: {seconds:.1f} s, {rows / seconds:,.0f} rows/s")


if __name__ == "__main__":
    sys.exit(main())
