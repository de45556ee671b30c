"""One rank of a training job: ``python -m clickmill.training.worker SPEC JOB``, under torchrun."""

import argparse
import os
import sys
import traceback

from clickmill import storage
from clickmill.events import Events
from clickmill.spec import Spec
from clickmill.training.failures import record_exception
from clickmill.training.lifetime import die_with

RESULT_FILE = "result.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", help="the stage's spec file")
    parser.add_argument("job", help="the folder of this launch, for its failures")
    parser.add_argument("--parent", type=int, help="end when this process does")
    arguments = parser.parse_args()
    die_with(arguments.parent or os.getppid())

    status = 1
    try:
        _train(Spec.read(arguments.spec))
        status = 0
    except Exception as error:
        traceback.print_exc()
        record_exception(arguments.job, f"rank {os.environ['RANK']}", error)
    finally:
        # A normal exit would wait for reader threads, and for ranks that may be gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _train(spec: Spec) -> None:
    # Imported here, so that a broken installation reaches the user like any other failure.
    from clickmill.training import job
    from clickmill.training.world import join

    world = join(spec.recipe.launch)
    result = job.run(spec, Events(spec.folder if world.rank == 0 else None), world)
    if world.rank == 0:
        storage.write_json(spec.path(RESULT_FILE), result)
    world.barrier()


if __name__ == "__main__":
    main()
