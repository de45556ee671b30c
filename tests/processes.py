"""Finding the processes of a test's own training job."""

import time
from contextlib import suppress

import psutil


def job_processes(folder):
    """The live agents and workers whose spec file lies under the folder."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            ours = {"clickmill.operations.job.agent", "clickmill.operations.job.worker"} & {*words}
            if ours and any(word.startswith(str(folder)) for word in words):
                found.append(process)
    return found


def workers(folder):
    return [p for p in job_processes(folder) if "clickmill.operations.job.agent" not in p.cmdline()]


def worker(folder, rank):
    return next(p for p in workers(folder) if p.environ()["RANK"] == str(rank))


def wait_until(condition, seconds=300, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return result
