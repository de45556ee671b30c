"""Two runs on the same cores at once, beside one alone."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.comparison import Figure
from benchmarks.processes import CLICKMILL, timed_command
from clickmill.data.sources.synthetic import write_criteo

_ROWS, _MOST_SLOWDOWN = 2_000_000, 2.5


def compare(rounds: int) -> list[Figure]:
    """``clickmill run`` with every default, each in a new work folder. The slower of two counts."""
    whole, training = [], []
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        write_criteo(logs := Path(root, "day_0"), _ROWS)
        _run(logs)  # It fills the machine's caches.
        for _ in range(rounds):
            alone = _run(logs)
            with ThreadPoolExecutor(2) as pool:
                both = [pool.submit(_run, logs) for _ in range(2)]
            shared = [max(each) for each in zip(*(run.result() for run in both), strict=True)]
            for how, (seconds, trained) in (("Alone", alone), ("Beside another", shared)):
                print(f"{how}, a run took {seconds:.1f} s, and its train stage {trained:.1f} s")
            whole.append(shared[0] / alone[0])
            training.append(shared[1] / alone[1])
    return [
        Figure("Two runs at once, over the time of one", whole, ".2f", most=_MOST_SLOWDOWN),
        Figure("Their train stages, likewise", training, ".2f", most=_MOST_SLOWDOWN),
    ]


def _run(logs: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(dir=logs.parent) as folder:
        seconds, printed = timed_command([CLICKMILL, "run", f"--data={logs}", "--json"], folder)
    return seconds, json.loads(printed)["stages"]["train"]["seconds"]
