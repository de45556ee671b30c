"""Ways to make life hard for a job."""

import json
import subprocess
import sys
from pathlib import Path

#: A name that a shell, TorchX, torchrun or Kubernetes would each read as something else.
ODD = "a b'c\" $(touch oops) `touch oops` ${app_id} $$ $(HOME)\n#SBATCH é,;"


def at_checkpoints(*actions):
    """A listener that takes the next action at each new checkpoint."""
    waiting = [*actions]

    def listener(event):
        if event["kind"] == "checkpoint" and waiting and not event.get("replayed"):
            waiting.pop(0)()

    return listener


def crash_after_submitting(scheduler, store, data, *settings):
    """Run the stages in a process that dies before it can save its job's handle."""
    name = scheduler.capitalize()
    program = (
        f"import os, sys; from components.schedulers.{scheduler} import {name} as S; "
        "from tests.pipeline import run_stages; submit = S.submit; "
        "S.submit = lambda *given: (submit(*given), os._exit(9)); run_stages(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", program, store, data, *settings]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 9
    (record,) = store.rglob("job.json")
    assert json.loads(record.read_text())["handle"] is None
