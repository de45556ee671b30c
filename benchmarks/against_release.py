"""The time of a whole run, beside release 0.1.0."""

import json
import tempfile
from pathlib import Path

from benchmarks.comparison import Comparison, Figure
from benchmarks.release import Source, checkout, release

_TIMED_ROWS = 2_000_000


def _generate(folder: Path, rows: int, day: int) -> Path:
    """By the release's generator, so that the rows never change."""
    path = folder / f"day_{day}"
    release().call("clickmill.data.synthetic:write_criteo", path, rows, day=day)
    return path


def speed(rounds: int, real: Path | None = None) -> list[Comparison | Figure]:
    """``clickmill run`` with every default, in a new work folder, on 2M rows and on real ones."""
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        lines = _race("2M rows", _generate(Path(root), _TIMED_ROWS, 0), rounds, 1.5)
    return lines + (_race("real rows", real.resolve(), rounds, 1.25) if real else [])


def _race(name: str, logs: Path, rounds: int, target: float) -> list[Comparison | Figure]:
    """The sides take turns to lead. An untimed round fills the caches of compiled code."""
    sides = [release(), checkout()]
    rates: dict[Source, list[float]] = {side: [] for side in sides}
    aucs = {}
    for number in range(rounds + 1):
        for side in sides[:: -1 if number % 2 else 1]:
            with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as work:
                took, printed = side.command("run", "--data", logs, "--workdir", work, "--json")
            result = json.loads(printed)
            spent = ", ".join(f"{n} {each['seconds']:.1f}" for n, each in result["stages"].items())
            print(f"{side.name:>8} took {took:.1f} s ({spent})", flush=True)
            rates[side].append(result["rows"]["read"] / took)
            aucs[side] = result["test"]["auc"]
    then, now = (rates[side][1:] for side in sides)
    return [
        Comparison(f"clickmill run on {name}, against 0.1.0", then, now, target),
        Figure("Its AUC, less 0.1.0's", [aucs[sides[1]] - aucs[sides[0]]], "+.4f", least=-0.0005),
    ]
