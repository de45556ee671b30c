"""One rank of a job: ``python -m clickmill.runtime.worker SPEC JOB``, under torchrun."""

import argparse
import os
import sys
import time
import traceback
from urllib.parse import quote, unquote

from clickmill import storage
from clickmill.core.errors import GateError
from clickmill.core.events import Events
from clickmill.core.manifests import to_record
from clickmill.core.process import die_with, importing
from clickmill.runtime.failures import Failure, record, record_exception
from clickmill.runtime.stages import stage_function
from clickmill.storage.event_log import logged_events
from clickmill.storage.spec import Spec

RESULT_FILE = "result.json"
#: The author of a failure that is a missed quality limit, on which the flow writes a report.
GATE = "the gate"


def pack(path: str) -> str:
    """A path as an argument. TorchX, torchrun and Kubernetes each expand "$" in their own way."""
    return "".join(
        char if char.isprintable() and char not in "$%" else quote(os.fsencode(char))
        for char in path
    )


def unpack(argument: str) -> str:
    return unquote(argument, errors="surrogateescape")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=unpack, help="the stage's spec file")
    parser.add_argument("job", type=unpack, help="the folder of this launch, for its failures")
    parser.add_argument("--parent", type=int, help="end when this process does")
    arguments = parser.parse_args()
    die_with(arguments.parent or os.getppid())

    status = 1
    try:
        _run(Spec.read(arguments.spec))
        status = 0
    except GateError as error:
        record(arguments.job, Failure("fatal", GATE, str(error), time.time()))
    except Exception as error:
        traceback.print_exc()
        record_exception(arguments.job, f"rank {os.environ['RANK']}", error)
    finally:
        # A normal exit would wait for reader threads, and for ranks that may be gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _run(spec: Spec) -> None:
    # Imported here, so that a broken installation reaches the user like any other failure.
    with importing():
        from clickmill.training.world import join

        if spec.stage == "train":
            import clickmill.dataset.gather  # noqa: F401
            from clickmill.training.stage import run as train
    world = join(spec.recipe.launch.for_stage(spec.stage))
    events = logged_events(spec.folder) if world.rank == 0 else Events()
    if spec.stage == "train":
        result = train(spec, events, world)
    else:
        result = stage_function(spec.stage)(spec, events)
    if world.rank == 0:
        storage.write_json(spec.path(RESULT_FILE), to_record(result))
    world.barrier()


if __name__ == "__main__":
    main()
