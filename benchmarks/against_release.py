"""Check that the checkout learns what release 0.1.0 learnt, bit for bit in fp32, and sooner."""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.comparison import Comparison, Figure, report
from benchmarks.release import COMMIT, Source, checkout, release

_CASES = ("defaults", "lists", "hashing", "ranks", "warm")
_SMALL_ROWS, _TIMED_ROWS = 20_000, 2_000_000
_FP32 = ("train.precision=fp32", "launch.device=cpu")
#: Quantized tables would hide a small change of the weights.
_UNQUANTIZED = "quantize.precision=fp32"

Outcome = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    #: A run trains on all of them, and its model scores the last.
    files: tuple[Path, ...]
    settings: tuple[str, ...]
    #: Start from a model of the files before the last.
    warm: bool = False

    def key(self) -> str:
        """Of what the release's outcome depends on. The number of threads can change a sum."""
        cores = len(os.sched_getaffinity(0))
        digest = hashlib.sha256(repr((COMMIT, cores, self.settings, self.warm)).encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:12]


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parts = (*_CASES, "speed")
    parser.add_argument("--only", nargs="+", choices=(*parts, "equality"), default=parts)
    parser.add_argument("--real", type=Path, help="a file of real rows, for the case `defaults`")
    parser.add_argument(
        "--keep", type=Path, help="keep the release's outcomes here, and reuse them"
    )
    parser.add_argument("--record", action="store_true", help="only fill --keep; compare nothing")
    parser.add_argument("--rounds", type=int, default=3, help="time this many runs of each side")
    options = parser.parse_args()
    cases = [name for name in _CASES if {name, "equality"} & {*options.only}]
    if "defaults" in cases and not (options.real and options.real.is_file()):
        parser.error("the case `defaults` needs real rows: give --real FILE, or choose with --only")
    if options.record and not options.keep:
        parser.error("--record needs --keep FOLDER")
    if options.rounds < 1:
        parser.error("give at least one round")

    failed = False
    for name in cases:
        with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
            case = _case(name, Path(root), options.real)
            kept = (options.keep or Path(root)) / f"{name}-{case.key()}.npz"
            if not kept.exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                np.savez(kept, allow_pickle=False, **_outcome(release(), case, Path(root)))
            if not options.record:
                failed |= not _equal(name, np.load(kept), _outcome(checkout(), case, Path(root)))
    if "speed" in options.only and not options.record:
        failed |= bool(report(speed(options.rounds, options.real)))
    return int(failed)


def _case(name: str, folder: Path, real: Path) -> Case:
    if name == "defaults":
        return Case((real.resolve(),), _FP32)
    if name == "lists":
        columns = ('data.numbers=["price"]', 'data.categories=["site"]', "data.lists.tags=4")
        return Case((_write_lists(folder / "lists.parquet"),), (*_FP32, _UNQUANTIZED, *columns))
    settings = {"hashing": ["features.ids=hash"], "ranks": ["launch.procs_per_node=2"], "warm": []}
    warm = name == "warm"
    days = tuple(_generate(folder, _SMALL_ROWS, day) for day in range(1 + warm))
    return Case(days, (*_FP32, _UNQUANTIZED, *settings[name]), warm)


def _generate(folder: Path, rows: int, day: int) -> Path:
    """By the release's generator, so that the rows never change."""
    path = folder / f"day_{day}"
    release().call("clickmill.data.synthetic:write_criteo", path, rows, day=day)
    return path


def _write_lists(path: Path) -> Path:
    """Some lists are empty, and some are longer than the four ids that are used."""
    random = np.random.default_rng(0)
    sizes = random.integers(0, 7, _SMALL_ROWS)
    tags = [[f"t{n}" for n in random.choice(30, size, replace=False)] for size in sizes]
    price, site = random.random(_SMALL_ROWS), random.integers(0, 50, _SMALL_ROWS)
    chance = 0.05 + 0.6 * np.array(["t0" in each for each in tags]) + 0.3 * price
    label = (random.random(_SMALL_ROWS) < chance).astype(int)
    pq.write_table(pa.table({"label": label, "price": price, "site": site, "tags": tags}), path)
    return path


def _outcome(source: Source, case: Case, root: Path) -> Outcome:
    """The loss of each step, the checkpoint's test metrics, and the exported model's scores."""
    workdir, scores = root / source.name, root / f"{source.name}.parquet"

    def run(files: tuple[Path, ...], *words: str) -> dict[str, Any]:
        given = [*(f"--data={f}" for f in files), *(f"--set={s}" for s in case.settings), *words]
        return json.loads(source.command("run", *given, "--workdir", workdir, "--json")[1])

    start = []
    if case.warm:
        earlier = run(case.files[:-1], "--until=train")["mlflow_run_id"]
        start = [f"--set=train.warm_start=runs:/{earlier}/checkpoint"]
    result = run(case.files, *start, "--until=export")
    stages = result["stages"]
    source.command("predict", stages["export"]["path"], case.files[-1], "--out", scores)
    return {
        "losses": _losses(Path(stages["train"]["path"])),
        "test metrics": np.array([result["test"][key] for key in ("auc", "logloss")]),
        "scores": pq.read_table(scores)["probability"].to_numpy(),
    }


def _losses(folder: Path) -> np.ndarray:
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return np.concatenate([event["values"] for event in events if event["kind"] == "losses"])


def _equal(name: str, then: Outcome, now: Outcome) -> bool:
    unequal = [key for key in now if then[key].tobytes() != now[key].tobytes()]
    for key in unequal:
        if len(then[key]) != len(now[key]):
            how = f"the release has {len(then[key]):,}, the checkout {len(now[key]):,}"
        else:
            first, most = np.argmax(then[key] != now[key]), np.abs(then[key] - now[key]).max()
            how = f"from number {first + 1:,} of {len(now[key]):,}, by at most {most:.3g}"
        print(f"{name}: the {key} DIFFER: {how}", flush=True)
    if not unequal:
        counts = ", ".join(f"{len(values):,} {key}" for key, values in now.items())
        print(f"{name}: equal bit for bit ({counts})", flush=True)
    return not unequal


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


if __name__ == "__main__":
    sys.exit(main())
