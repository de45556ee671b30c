"""The memory and time that the costliest bodies take in a server of our own, capped at 1.5 GB."""

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet

from benchmarks.comparison import Figure, report
from benchmarks.serving import Trained, our_server, train
from clickmill.serving.bodies import MOST_BYTES, MOST_ROWS
from clickmill.serving.reading import PLAIN_BYTES, SMALL_BYTES

#: A request's route, content type and body.
Request = tuple[str, str, bytes]
_CAP, _MOST_MEGABYTES, _MOST_SECONDS = 1_500_000_000, 300, 2
_SLOTS = 490
_ROW: dict[str, Any] = {"price": 2.5, "user": "u1", "item": "i1", "history": ["i2"]}
_ROW["at"] = "2030-02-01T06:30:00Z"
#: NFKC makes 18 letters of the first. It sorts the marks of the second in quadratic time.
_EXPANDING, _UNSORTED_MARKS = "\ufdfa", ("\u0301", "\u0316")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving_bodies")
    parser.description = __doc__
    parser.add_argument("--keep", type=Path, help="a folder that keeps the model for a next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        model = _trained(options.keep or Path(temporary))
        with our_server(model, model.export) as (port, pid):
            server = psutil.Process(pid)
            for process in (server, *server.children(recursive=True)):
                # As ulimit -d does. A cap on addresses would count the gigabytes of torch's code.
                process.rlimit(resource.RLIMIT_DATA, (_CAP, _CAP))
            ordinary = [_measure(server, port, *case) for case in _ordinary()]
            costly = [_measure(server, port, *case) for case in _costly()]
    statuses, megabytes, seconds = zip(*ordinary, *costly, strict=True)
    refused = sum(status != 200 for status, _, _ in ordinary)
    return report(
        [
            Figure("Most memory for one body, MB", [max(megabytes)], ".0f", most=_MOST_MEGABYTES),
            Figure("Most time for one body, seconds", [max(seconds)], ".2f", most=_MOST_SECONDS),
            Figure("Ordinary bodies refused", [refused], ".0f", most=0),
            Figure("Server errors", [sum(status >= 500 for status in statuses)], ".0f", most=0),
        ]
    )


def _trained(work: Path) -> Trained:
    random, rows = np.random.default_rng(0), 4000
    item = random.integers(50, size=rows)
    columns = {
        "click": random.random(rows) < 0.1 + item / 100,
        "price": random.random(rows),
        "user": random.integers(50, size=rows),
        "item": item,
        "history": random.integers(50, size=(rows, 5)).tolist(),
        "at": 1_896_000_000 + np.arange(rows) * 97,
    }
    (work / "shop").mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), logs := work / "shop.parquet")
    settings = ["data.label=click", 'data.numbers=["price"]', 'data.categories=["user", "item"]']
    settings += [f"data.lists.history={_SLOTS}", "data.time=at", 'features.calendar=["hour"]']
    return train(work / "shop", "--data", logs, *(f"--set={each}" for each in settings))


def _measure(
    server: psutil.Process, port: int, name: str, request: Request
) -> tuple[int, float, float]:
    """The status, the rise in memory of all the server's processes, and the seconds."""

    def memory() -> int:
        total = 0
        for process in family:
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    assert len(request[2]) <= MOST_BYTES, name
    if _post(port, _rank([_ROW] * 200))[0] != 200:
        sys.exit("The server no longer answers a good request.")
    family = [server, *server.children(recursive=True)]
    before = peak = memory()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(_post, port, request)
        while not answer.done():
            peak = max(peak, memory())
            time.sleep(0.004)
    (status, seconds), megabytes = answer.result(), (peak - before) / 1e6
    size = len(request[2]) / 1e3
    print(f"{name:52} {size:9,.1f} kB  {status}  {megabytes:4.0f} MB  {seconds:5.2f} s", flush=True)
    return status, megabytes, seconds


def _post(port: int, request: Request) -> tuple[int, float]:
    route, kind, content = request
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        started = time.perf_counter()
        link.request("POST", route, content, {"Content-Type": kind})
        (reply := link.getresponse()).read()
        return reply.status, time.perf_counter() - started


def _rank(candidates: list[Any], **shared: Any) -> Request:
    body = {"shared": shared, "candidates": candidates}
    text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    return "/rank", "application/json", text.encode()


def _json(start: bytes, part: bytes, end: bytes) -> Request:
    """The longest body that repeats this part."""
    count = (MOST_BYTES - len(start) - len(end)) // len(part)
    return "/invocations", "application/json", start + part * count + end


def _csv(text: str) -> Request:
    return "/invocations", "text/csv", text.encode()


def _parquet(rows: int, columns: dict[str, Any], **options: Any) -> Request:
    table = pa.table({name: pa.repeat(value, rows) for name, value in _ROW.items()} | columns)
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, **{"compression": "zstd"} | options)
    return "/invocations", "application/vnd.apache.parquet", sink.getvalue().to_pybytes()


def _ordinary() -> Iterator[tuple[str, Request]]:
    ids = np.random.default_rng(0).integers(10**5, 10**6, (MOST_ROWS, 200))
    rows: list[Any] = [_ROW | {"item": int(each[0]), "history": each.tolist()} for each in ids]
    yield "Ordinary: JSON, histories of 200 numbers", _rank(rows)
    texts = [row | {"history": [f"i{n}" for n in row["history"][:120]]} for row in rows]
    yield "Ordinary: JSON, histories of 120 texts", _rank(texts)
    lines = (f"2.5,u1,i1,{'|'.join(map(str, row['history']))},1896000000\n" for row in rows)
    yield "Ordinary: CSV, histories of 200", _csv(f"{','.join(_ROW)}\n{''.join(lines)}")
    lines = (f'2.5,u1,i1,"{row["history"][:100]}",1896000000\n' for row in rows)
    yield "Ordinary: CSV, printed lists of 100", _csv(f"{','.join(_ROW)}\n{''.join(lines)}")
    yield "Ordinary: Parquet, histories of 200", _parquet(MOST_ROWS, {"history": ids.tolist()})
    full = np.random.default_rng(0).integers(10**4, size=(MOST_ROWS, _SLOTS)).tolist()
    yield "Ordinary: Parquet, every slot filled", _parquet(MOST_ROWS, {"history": full})
    shared = {name: _ROW[name] for name in ("price", "user", "at")} | {"history": [*range(5000)]}
    yield (
        "Ordinary: a long shared history",
        _rank([{"item": n} for n in ids[:, 0].tolist()], **shared),
    )


def _costly() -> Iterator[tuple[str, Request]]:
    """Bodies that may be refused, and must stay within the same memory and time."""
    yield from _costly_parquet()
    head = f"{','.join(_ROW)}\n"
    yield "CSV: 8M lines", _csv("price\n" + "1\n" * 8_000_000)
    yield "CSV: 16M empty lines", _csv(head + "\n" * 16_000_000)
    yield "CSV: 16M cells in a line", _csv(head + "," * 16_000_000)
    yield "CSV: 2M columns", _csv(",".join(map(str, range(2_000_000))))
    yield "CSV: 5M cells", _csv(",".join(map(str, range(500))) + f"\n{'ab,' * 499}a" * MOST_ROWS)
    ids = np.random.default_rng(0).integers(10**5, 10**6, (MOST_ROWS, 190)).tolist()
    lines = (f'2.5,u1,i1,"{each}",1896000000\n' for each in ids)
    yield "CSV: 1.9M items in printed lists", _csv(head + "".join(lines))
    yield "JSON: 5M empty rows", _json(b'{"instances":[', b"{},", b"{}]}")
    yield "JSON: 8M numbers", _json(b'{"instances":[', b"1,", b"1]}")
    nested = b'{"a":' * 190 + b"1" + b"}" * 190 + b","
    yield "JSON: deep objects", _json(b'{"instances":[{"a":[', nested, b"1]}]}")
    yield "JSON: one key 2M times", _json(b'{"instances":[{', b'"a":1,', b'"a":1}]}')
    yield "JSON: numbers of 4,000 digits", _json(b'{"instances":[', b"9" * 4000 + b",", b"1]}")
    yield "JSON: 1M keys", _rank([_ROW | dict.fromkeys(map(str, range(10**6)), 1)])
    yield "JSON: an unknown key in each row", _rank([{f"k{n}": 1} for n in range(9999)] + [_ROW])
    yield "JSON: a list of 8M items", _rank([_ROW | {"history": [1] * 8_000_000}])
    texts = ([f"{n:06x}" for n in range(at, at + 150)] for at in range(0, 150 * MOST_ROWS, 150))
    yield "JSON: 1.5M distinct texts in lists", _rank([_ROW | {"history": each} for each in texts])
    yield from _costly_plain()
    for size in (SMALL_BYTES - 200, 60_000, 1_000_000):
        rows = 1 if size < SMALL_BYTES else 15_000_000 // size
        for name, column, value in _slow_values(size):
            # Values that differ, because each distinct one is converted once.
            candidates = [_ROW | {column: f"{value[:-1]}{n}{value[-1]}"} for n in range(rows)]
            yield f"{name}, {rows} of {size:,} bytes", _rank(candidates)


def _costly_plain() -> Iterator[tuple[str, Request]]:
    """The longest bodies that a worker reads itself."""
    items: list[Any] = [f"{n}.e999" for n in range(1, PLAIN_BYTES // 13)]
    yield "Plain JSON: exponents", _rank([_ROW | {"history": items}])
    items = [dict.fromkeys(map(str, range(PLAIN_BYTES // 20)), 1), *[None] * (PLAIN_BYTES // 11)]
    yield "Plain JSON: an object among nulls", _rank([_ROW | {"history": items}])


def _slow_values(size: int) -> Iterator[tuple[str, str, str]]:
    """Text of at most so many bytes, with its column."""
    marks = "a" + "".join(mark * (size // 4 - 1) for mark in _UNSORTED_MARKS)
    yield "Ids that NFKC expands", "item", _EXPANDING * (size // 3)
    yield "Ids that NFKC sorts", "item", marks
    yield "Ids of digits", "item", "1" * (size - 2) + " ,"
    yield "Lists of exponents", "history", "|".join(f"{n}.e999" for n in range(1, size // 11))
    yield "Lists of printed bytes", "history", "|".join(f"b'{n}'" for n in range(size // 10))
    yield "Lists of open calls", "history", "[" + "np.a(,'" * (size // 7 - 1) + "]"
    yield "Numbers of many digits", "price", "0." + "1" * (size - 4) + "x"
    yield "Times with many spaces", "at", "2030-02-01 06" + " " * (size - 20) + "\na"


def _costly_parquet() -> Iterator[tuple[str, Request]]:
    def lists(values: pa.Array, rows: int) -> pa.Array:
        return pa.ListArray.from_arrays(np.arange(rows + 1) * (len(values) // rows), values)

    def repeated(text: str, count: int) -> pa.Array:
        return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])

    plain, long = {"store_schema": False}, "a" * 10**6
    items = lists(repeated(long, 4000), 1)
    yield "Parquet: 4 GB in an unread column", _parquet(1, {"other": items}, **plain)
    yield "Parquet: 4 GB in a list", _parquet(1, {"history": items}, **plain)
    yield "Parquet: 10 GB in a dictionary", _parquet(MOST_ROWS, {"item": repeated(long, MOST_ROWS)})
    delta = {"use_dictionary": False, "column_encoding": {"item": "DELTA_BYTE_ARRAY"}}
    yield "Parquet: 400 MB of prefixes", _parquet(400, {"item": pa.repeat(long, 400)}, **delta)
    yield "Parquet: a page of 400 MB", _parquet(1, {"item": [long * 400]}, use_dictionary=False)
    for count in (5, 20, 100):
        zeros = lists(pa.array(np.zeros(count * 10**6, np.int8)), MOST_ROWS)
        yield f"Parquet: runs of {count}M items", _parquet(MOST_ROWS, {"history": zeros})
    yield "Parquet: 10,000 row groups", _parquet(MOST_ROWS, {}, row_group_size=1)
    yield "Parquet: 50,000 columns", _parquet(1, {str(n): [1] for n in range(50_000)}, **plain)


if __name__ == "__main__":
    sys.exit(main())
