"""Scoring over HTTP beside MLflow's server, in process and from files; swaps; and faults."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from benchmarks import kuairand
from benchmarks.comparison import Comparison, Figure, report
from benchmarks.processes import CLICKMILL, timed_clickmill, timed_command
from clickmill.data.sources.synthetic import write_criteo
from clickmill.schema.columns import CRITEO

Rows = list[dict[str, Any]]
_MODEL, _CANDIDATES, _SECONDS, _SWAPS = "models:/bench@champion", 200, 3, 50
#: How many times as fast as ``mlflow models serve`` a request must be.
_TARGET = 2
_PARTS = ("http", "process", "predict", "swaps", "faults")
_IN_PROCESS = """
import json, statistics, sys, time, clickmill, pandas
model, row, times = clickmill.load(sys.argv[1]), pandas.DataFrame(json.loads(sys.argv[2])), []
for _ in range(1000):
    started = time.perf_counter()
    model.predict(row)
    times.append(time.perf_counter() - started)
print(statistics.median(times))
"""


@dataclass(frozen=True)
class Trained:
    """The default model, registered in a work folder of its own."""

    workdir: Path
    export: str

    @property
    def tracking_uri(self) -> str:
        return f"sqlite:///{self.workdir}/mlflow.db"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kuairand", type=Path, help="its folder, to add requests with histories")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models for a next time")
    options = parser.parse_args()
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        os.environ.pop(name, None)
    lines: list[Comparison | Figure] = []
    with tempfile.TemporaryDirectory() as temporary:
        work, rounds = options.keep or Path(temporary), range(options.rounds)
        work.mkdir(exist_ok=True)
        if not (logs := work / "day_0.tsv").exists():
            write_criteo(logs, 200_000)
        model = train(work / "criteo", "--data", logs)
        texts = dict.fromkeys(CRITEO.sparse, str)
        frame = pd.read_csv(logs, sep="\t", names=CRITEO.names, dtype=texts, nrows=_CANDIDATES)
        rows = _records(frame.drop(columns=CRITEO.label))
        if "http" in options.only:
            lines += _over_http(model, {"one row": ({}, rows[:1]), "200 rows": ({}, rows)}, rounds)
            if options.kuairand:
                lines += _with_histories(options.kuairand, work, rounds)
        if "process" in options.only:
            script = [sys.executable, "-P", "-c", _IN_PROCESS, model.export, json.dumps(rows[:1])]
            seconds = np.median([float(timed_command(script)[1]) for _ in rounds])
            print(f"In process, one row of a DataFrame: {1000 * seconds:.2f} ms")
        if "predict" in options.only:
            print(f"predict, 2M rows: {_predict(model, work, rounds):.0f} s")
        if "swaps" in options.only:
            lines += _swaps(model, rows)
        if "faults" in options.only:
            lines += _faults(model, rows[:1])
    return report(lines)


def train(workdir: Path, *words: object) -> Trained:
    if not (result := workdir / "result.json").exists():
        run = ("run", *words, "--set", "name=bench", "--workdir", workdir, "--json")
        result.write_text(timed_clickmill(*run)[1])
    return Trained(workdir, json.loads(result.read_text())["stages"]["export"]["path"])


def _records(frame: pd.DataFrame) -> Rows:
    return json.loads(frame.to_json(orient="records"))


def _with_histories(folder: Path, work: Path, rounds: range) -> list[Comparison]:
    test, columns = kuairand.write_splits(folder, work)["test"], kuairand.columns(folder)
    data: dict[str, Any] = columns | {"label": kuairand.LABELS[0], "list_separator": ","}
    data |= {f"lists.{name}": slots for name, slots in data.pop("lists").items()}
    settings = (f"--set=data.{key}={json.dumps(value)}" for key, value in data.items())
    model = train(work / "kuairand", "--data", work / "train.parquet", *settings)
    features = test.drop(columns=[*kuairand.LABELS])
    of_video = {
        *pd.read_parquet(folder / "videos.parquet").columns,
        "author_id",
        "tag",
        "duration_ms",
    }
    own = [name for name in features if name in of_video]
    longest = features[[*kuairand.HISTORIES]].map(lambda ids: 0 if ids is None else len(ids))
    (user,) = _records(features.drop(columns=own).loc[[longest.sum(axis=1).idxmax()]])
    videos = _records(features[own].drop_duplicates("video_id")[:_CANDIDATES])
    return _over_http(model, {"200 candidates with histories": (user, videos)}, rounds)


def _over_http(
    model: Trained, cases: dict[str, tuple[dict[str, Any], Rows]], rounds: range
) -> list[Comparison]:
    """A case is the shared values and the candidates."""
    lines = []
    with _mlflow_server(model) as theirs, our_server(model) as (ours, _):
        for name, (shared, rows) in cases.items():
            whole = {"dataframe_records": [shared | row for row in rows]}
            calls: list[Any] = [(theirs, "/invocations", whole), (ours, "/invocations", whole)]
            if shared:
                calls[1] = ours, "/rank", {"shared": shared, "candidates": rows}
            times = [[_latencies(*call) for call in calls] for _ in rounds]
            for side, server in enumerate(("MLflow", "clickmill")):
                seconds = np.concatenate([pair[side] for pair in times])
                median, tail = np.percentile(seconds, (50, 99)) * 1000
                print(
                    f"{name}, {server}: median {median:.2f} ms, 99th percentile "
                    f"{tail:.2f} ms, {1 / seconds.mean():,.0f} requests/s"
                )
            rates = ([len(rows) / float(np.median(pair[n])) for pair in times] for n in (0, 1))
            lines.append(Comparison(f"HTTP, {name}", next(rates), next(rates), _TARGET))
    return lines


@contextmanager
def _caller(port: int, route: str, body: Any) -> Iterator[Callable[[], bytes]]:
    """Repeats one request on one connection. Any answer but 200 ends the benchmark."""
    content = json.dumps(body).encode()

    def call() -> bytes:
        link.request("POST", route, content, {"Content-Type": "application/json"})
        answer = (reply := link.getresponse()).read()
        if reply.status != 200:
            sys.exit(f"{route} answered {reply.status}: {answer[:300]!r}")
        return answer

    with closing(HTTPConnection("127.0.0.1", port)) as link:
        yield call


def _latencies(port: int, route: str, body: Any) -> np.ndarray:
    with _caller(port, route, body) as call:
        for _ in range(5):
            call()
        times = [time.perf_counter()]
        while times[-1] < times[0] + _SECONDS:
            call()
            times.append(time.perf_counter())
    return np.diff(times)


@contextmanager
def running_server(
    command: Callable[[int], list[Any]], **settings: str
) -> Iterator[tuple[int, int]]:
    """Its port and its process id, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "CLICKMILL_"))}
    env |= settings | {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    words, quiet = [*map(str, command(port))], subprocess.DEVNULL
    process = subprocess.Popen(words, env=env, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        while True:
            if process.poll() is not None:
                sys.exit(f"The server ended: {' '.join(words)}")
            with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as link:
                link.request("GET", "/ping")
                if link.getresponse().status == 200:
                    break
            time.sleep(0.2)
        yield port, process.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def _mlflow_server(model: Trained) -> Iterator[int]:
    command = ["mlflow", "models", "serve", "-m", _MODEL, "--env-manager", "local", "--port"]
    settings = {"MLFLOW_TRACKING_URI": model.tracking_uri, "MLFLOW_DISABLE_TELEMETRY": "true"}
    with running_server(lambda port: [*command, port], **settings) as (port, _):
        yield port


def our_server(model: Trained, uri: str = _MODEL) -> Any:
    words = ("serve", uri, "--workdir", model.workdir, "--port")
    return running_server(lambda port: [CLICKMILL, *words, port])


def _predict(model: Trained, work: Path, rounds: range) -> float:
    """The median seconds of ``clickmill predict`` on 2M rows."""
    if not (logs := work / "day_1.tsv").exists():
        write_criteo(logs, 2_000_000, day=1)
    words = ("predict", model.export, logs, "--out", work / "scores.parquet")
    return float(np.median([timed_clickmill(*words)[0] for _ in rounds]))


def _swaps(model: Trained, rows: Rows) -> list[Figure]:
    """An alias moves to and fro between two versions, under steady load."""
    from benchmarks.registered import register_export
    from clickmill.operations.registry.client import connect
    from clickmill.storage.workspace import Workspace

    workspace, name = Workspace(model.workdir), f"swapped-{time.time_ns()}"
    registry = connect(workspace)
    for _ in range(2):
        register_export(registry, workspace, name, Path(model.export))
    registry.set_registered_model_alias(name, "champion", "1")

    def await_version(call: Callable[[], bytes], version: int) -> None:
        deadline = time.monotonic() + 120
        while json.loads(call())["version"] != version:
            if time.monotonic() > deadline:
                sys.exit(f"The server did not swap version {version} in.")

    seconds, sizes = [], []
    with (
        our_server(model, f"models:/{name}@champion") as (port, pid),
        _caller(port, "/rank", {"candidates": rows}) as call,
        ThreadPoolExecutor(1) as load,
    ):
        for swap in range(_SWAPS):
            version, started = 2 - swap % 2, time.perf_counter()
            swapped = load.submit(await_version, call, version)
            registry.set_registered_model_alias(name, "champion", str(version))
            swapped.result()
            seconds.append(time.perf_counter() - started)
            sizes.append(_worker(pid).memory_info().rss / 2**20)
    early, late = np.median(sizes[5:15]), np.median(sizes[-10:])
    print(f"Memory: {early:.0f} MiB around the 10th swap, {late:.0f} MiB over the last ten")
    return [
        Figure("Slowest swap under load, seconds", [max(seconds)], ".1f", most=30),
        Figure("Memory over the last ten swaps, to the 10th", [late / early], ".3f", most=1.05),
    ]


def _faults(model: Trained, rows: Rows) -> list[Figure]:
    """One worker beside 200 stalled connections, and then killed 20 times."""
    head = b"POST /rank HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    starts = (b"", head, head + b"Content-Length: 99\r\n\r\n{", head + b"Padding: ")
    body, waits = {"candidates": rows}, []
    with our_server(model) as (port, pid):
        alone = np.median(_latencies(port, "/rank", body))
        with ExitStack() as stack:
            for start in starts * 50:
                stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(start)
            beside = np.median(_latencies(port, "/rank", body))
        for _ in range(20):
            (worker := _worker(pid)).kill()
            killed = time.perf_counter()
            worker.wait()
            with _caller(port, "/rank", body) as call:
                call()
            waits.append(time.perf_counter() - killed)
    print(f"From a worker's kill to the next answer: median {np.median(waits):.2f} s")
    return [
        Figure("Latency beside 200 stalled connections, to alone", [beside / alone], ".2f", most=2),
        Figure("Longest wait after a worker's kill, seconds", [max(waits)], ".1f", most=10),
    ]


def _worker(server: int) -> psutil.Process:
    return psutil.Process(server).children()[0]


if __name__ == "__main__":
    sys.exit(main())
