"""Using the seconds in which a training job starts, and the flow would only wait."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from clickmill.imports import preload
from clickmill.store import Output
from tasks import figures
from tasks.context import Run
from tasks.publishing.pyfunc import check_requirements

_LATER_IMPORTS = ("clickmill.evaluation.stage", "clickmill.export.stage", "clickmill.report.charts")
#: The figures load the vocabulary. A larger one must not compete with training for memory.
_MOST_TABLE_ROWS = 10**7
_logger = logging.getLogger(__name__)


@contextmanager
def head_start(run: Run, outputs: Mapping[str, Output]) -> Iterator[None]:
    """Beside the block, do what the steps after training would otherwise begin with."""
    unwanted = threading.Event()
    # No daemon: one that is inside torch when Python exits aborts the process.
    thread = threading.Thread(target=_work, args=[run, outputs, unwanted], daemon=False)
    thread.start()
    try:
        yield
    except Exception:  # An interruption must first be recorded, so it does not wait here.
        unwanted.set()
        thread.join()
        raise
    finally:
        unwanted.set()
    thread.join()


def _work(run: Run, outputs: Mapping[str, Output], unwanted: threading.Event) -> None:
    try:
        preload(*_LATER_IMPORTS)
        check_requirements()
        if sum(outputs["features"].manifest["tables"].values()) <= _MOST_TABLE_ROWS:
            for figure in (figures.baseline, figures.unseen):
                if not unwanted.is_set():
                    figure(run, outputs)
    except Exception as error:
        # The step that needs this does it again, and reports what goes wrong.
        _logger.warning("Could not work ahead: %s", error)
