"""Filters on Prefect's log of a flow run, so that it is short and ends with the run's outcome."""

import logging
import re
from contextlib import suppress
from uuid import UUID

from prefect import get_client
from prefect.exceptions import ParameterBindError, SignatureMismatchError

from clickmill.core.errors import ClickmillError
from tasks.wording import as_shown

_EXPLAINED = (ClickmillError, ParameterBindError, SignatureMismatchError)
#: Lines that would follow the cause of a failure, and add nothing to it.
_AFTER_THE_CAUSE = re.compile(r"Engine execution exited with unexpected|Running hook |Hook %r fin")


def filter_logs() -> None:
    """Install the filters in this process."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        for each in (_without_needless_lines, _without_crash_on_cancel, _with_fields):
            logging.getLogger(name).addFilter(each)


def _without_needless_lines(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], _EXPLAINED):
        record.exc_info = None
    return not _AFTER_THE_CAUSE.match(str(record.msg))


def _without_crash_on_cancel(record: logging.LogRecord) -> bool:
    """Prefect ends a cancelled run with SIGTERM, which its engine then reports as a crash."""
    if not re.match("Crash detected|Finished in state Crashed", record.getMessage()):
        return True
    with suppress(Exception), get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(str(getattr(record, "flow_run_id", "")))).state
        return not (state and (state.is_cancelling() or state.is_cancelled()))
    return True


def _with_fields(record: logging.LogRecord) -> bool:
    if (shown := as_shown(message := record.getMessage())) != message:
        record.msg, record.args = shown, None
    return True
