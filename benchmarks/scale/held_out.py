"""Evaluating, quantizing and exporting after a run on 2M rows, beside release 0.1.0."""

import json
from pathlib import Path

from benchmarks.comparison import Comparison
from benchmarks.release import Source, checkout, release
from clickmill.data.sources.synthetic import write_criteo

ROWS, _MOST_SHARE = 2_000_000, 0.4
_STAGES = ("evaluate", "quantize", "export")
#: A short training gives a model of the same size, which costs these stages the same.
_SETTINGS = ("--set=train.max_steps_per_epoch=100", "--set=train.compile=never")


def compare_stages(folder: Path, rounds: int) -> Comparison:
    """The stages' own times in ``clickmill run``, imports included."""
    write_criteo(folder / "log", ROWS)

    def rate(source: Source) -> float:
        words = [f"--data={folder / 'log'}", f"--workdir={folder / source.name}", *_SETTINGS]
        printed = source.command("run", *words, "--redo=train", "--until=export", "--json")[1]
        seconds = [json.loads(printed)["stages"][stage]["seconds"] for stage in _STAGES]
        each = ", ".join(f"{stage} {s:.2f} s" for stage, s in zip(_STAGES, seconds, strict=True))
        print(f"{source.name} on {ROWS:,} rows: {each}", flush=True)
        return ROWS / sum(seconds)

    theirs, ours = zip(*((rate(release()), rate(checkout())) for _ in range(rounds)), strict=True)
    return Comparison("Evaluate, quantize and export on 2M rows", theirs, ours, 1 / _MOST_SHARE)
