"""One rank of a job: ``python -m clickmill.training.worker SPEC JOB``, under torchrun."""

import argparse
import os
import sys
import time
import traceback

from clickmill import storage
from clickmill.errors import GateError
from clickmill.events import Events
from clickmill.imports import importing
from clickmill.spec import Spec
from clickmill.stages import STAGES
from clickmill.training.agent import unpack
from clickmill.training.failures import Failure, record, record_exception
from clickmill.training.lifetime import die_with

RESULT_FILE = "result.json"
#: The author of a failure that is a missed quality limit, on which the flow writes a report.
GATE = "the gate"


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
    stage = STAGES[spec.stage]
    with importing():
        from clickmill.training.world import join

        if stage.function is None:
            import clickmill.data.gather  # noqa: F401
            from clickmill.training import job

    world = join(spec.recipe.launch.for_stage(spec.stage))
    events = Events(spec.folder if world.rank == 0 else None)
    result = stage.run(spec, events) if stage.function else job.run(spec, events, world)
    if world.rank == 0:
        storage.write_json(spec.path(RESULT_FILE), result)
    world.barrier()


if __name__ == "__main__":
    main()
