"""Which faults pass by themselves, and the task decorator that waits them out."""

import errno
from typing import Any

from mlflow import MlflowException
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import State
from sqlalchemy.exc import OperationalError

DELAYS = [2.0, 5.0, 15.0, 30.0, 60.0, 120.0]
_LASTING = {
    errno.EACCES,
    errno.EDQUOT,
    errno.EEXIST,
    errno.EISDIR,
    errno.ENOENT,
    errno.ENOSPC,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
}


def is_passing(error: BaseException) -> bool:
    """Networks, servers and busy databases recover. Mistakes, gates and bugs do not."""
    if isinstance(error, MlflowException):
        status = error.get_http_status_code()
        return status >= 500 or status == 429
    if isinstance(error, OSError):
        # An HTTP error from `requests` is an OSError too.
        response = getattr(error, "response", None)
        status = 500 if response is None else response.status_code
        return error.errno not in _LASTING and (status >= 500 or status == 429)
    return isinstance(error, OperationalError)


def _should_retry(task: Any, task_run: Any, state: State) -> bool:
    error = state.result(raise_on_failure=False)
    return isinstance(error, BaseException) and is_passing(error)


# Prefect's cache stays off: the stage store decides what is reused.
patient_task = task(
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=len(DELAYS),
    retry_delay_seconds=DELAYS,
    retry_condition_fn=_should_retry,
)
