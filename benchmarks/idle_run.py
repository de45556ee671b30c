"""A run with nothing to do, against an empty Prefect flow that opens one MLflow run."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.comparison import Comparison, report
from benchmarks.processes import CLICKMILL, timed_command
from clickmill.data.sources.synthetic import write_criteo

_ROWS = 20_000
_MOST_SLOWDOWN = 1.3


def compare(rounds: int) -> Comparison:
    """Each side is a new process on the same work folder, and starts its own Prefect server."""
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        write_criteo(day := Path(root, "day_0"), _ROWS)
        empty = [sys.executable, "-P", str(Path(__file__).with_name("empty_flow.py"))]
        ours = [CLICKMILL, "run", f"--data={day}", "--json"]
        for first in (ours, empty):
            timed_command(first, root)
        baseline, idle = [], []
        for _ in range(rounds):
            baseline.append(timed_command(empty, root)[0])
            seconds, printed = timed_command(ours, root)
            if not all(stage["reused"] for stage in json.loads(printed)["stages"].values()):
                sys.exit(f"The run had something to do:\n{printed}")
            idle.append(seconds)
            print(f"An empty flow took {baseline[-1]:.2f} s, and an idle run {seconds:.2f} s")
    theirs, our_rates = ([3600 / seconds for seconds in side] for side in (baseline, idle))
    return Comparison(
        "A run with nothing to do (runs an hour)", theirs, our_rates, 1 / _MOST_SLOWDOWN
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.idle_run", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="report the median of this many")
    if (rounds := parser.parse_args().rounds) < 1:
        parser.error("give at least one round")
    return report([compare(rounds)])


if __name__ == "__main__":
    sys.exit(main())
