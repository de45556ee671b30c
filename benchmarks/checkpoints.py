"""Memory and stalls of checkpoints with large tables: ``python -m benchmarks.checkpoints``."""

import argparse
import re
import statistics
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.stages import run_stages
from clickmill.config.recipe import Recipe
from clickmill.core.events import Event
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.features.fitting import hashed_tables
from clickmill.modeling.training.placement.sharding import describe_sharding
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import CRITEO

_DIM = 128
_ALLOWANCE_BYTES = 1.5e9


class _Enough(Exception):
    pass


@dataclass
class _Observer:
    """Lets a job save a few times, then notes each rank's peak resident memory and ends it."""

    saves: int
    stalls: list[float] = field(default_factory=list)
    peaks: dict[int, int] = field(default_factory=dict)
    checkpoints: int = 0

    def __call__(self, event: Event) -> None:
        if event.get("replayed") or self.peaks:
            return
        if event["kind"] == "log":
            print(f"  {event['message']}", file=sys.stderr)
        if event["kind"] == "metrics" and "checkpoint_stall_seconds" in event["values"]:
            self.stalls.append(event["values"]["checkpoint_stall_seconds"])
        self.checkpoints += event["kind"] == "checkpoint"
        if min(self.checkpoints, len(self.stalls)) >= self.saves:
            for process in psutil.Process().children(recursive=True):
                if (rank := process.environ().get("RANK")) is not None:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    self.peaks[int(rank)] = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
                    process.kill()  # A gentler end would save once more.
            raise _Enough


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="size of the tables")
    table_rows = int(parser.parse_args().gigabytes * 1e9 / (4 * _DIM))
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        write_criteo(log, 100_000)
        blocking, background = (_recipe(log, table_rows, each) for each in (False, True))
        plan = describe_sharding(blocking, CRITEO, hashed_tables(blocking.features, CRITEO))
        phases = {
            "train and save": _observe(folder, blocking, saves=2),
            "resume and save": _observe(folder, blocking, saves=1),
            "resume and save in the background": _observe(folder, background, saves=3),
        }

    met = []
    for name, seen in phases.items():
        for rank in plan.ranks:
            share = rank.weights + rank.optimizer
            limit = (2.25 if "background" in name else 1.25) * share + _ALLOWANCE_BYTES
            met.append(seen.peaks[rank.rank] <= limit)
            print(
                f"{name}, rank {rank.rank}: share {share / 1e9:.2f} GB, peak "
                f"{seen.peaks[rank.rank] / 1e9:.2f} GB, limit {limit / 1e9:.2f} GB"
            )
    first, second, third = (seen.stalls for seen in phases.values())
    ratio = statistics.mean(third) / statistics.mean(first + second)
    met.append(ratio <= 0.5)
    for name, stalls in (("blocking", first + second), ("background", third)):
        print(f"stall of {name} saves: {', '.join(f'{each:.2f}' for each in stalls)} s")
    print(f"background / blocking: {ratio:.2f}, limit 0.5")
    print("All targets are met." if all(met) else "A target is MISSED.")
    return 0 if all(met) else 1


def _recipe(log: Path, table_rows: int, background: bool) -> Recipe:
    # Half of the rows are in one table, which has to be split over the ranks.
    settings = [
        "features.ids=hash",
        f"features.hash_rows={table_rows // 50}",
        f"features.hash_rows_by_column.C3={table_rows // 2}",
        f"model.embedding_dim={_DIM}",
        'train.sharding={C3="row_wise"}',
        "train.epochs=1000",
        "train.batch_size=512",
        "train.keep_best=false",
        "train.keep_checkpoints=1",
        "train.checkpoint_minutes=0.05",
        f"train.background_checkpoints={str(background).lower()}",
        "launch.procs_per_node=2",
        "launch.device=cpu",
    ]
    return load_recipe(None, [str(log)], settings)


def _observe(folder: str, recipe: Recipe, saves: int) -> _Observer:
    observer = _Observer(saves)
    with suppress(_Enough):
        run_stages(f"{folder}/store", recipe, "train", observer)
    return observer


if __name__ == "__main__":
    sys.exit(main())
