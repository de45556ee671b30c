"""Launching a TorchX app, and making sure that it ends with the caller."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchx.runner import Runner
from torchx.schedulers.local_scheduler import create_scheduler
from torchx.specs import AppDef


@contextmanager
def launched(app: AppDef, log_folder: str) -> Iterator[Callable[[], bool]]:
    """Run the app for the length of the block. Yields a function that says if it is running."""
    with _runner() as runner:
        handle = runner.run(app, "local_cwd", {"log_dir": log_folder}, workspace=None)

        def running() -> bool:
            status = runner.status(handle)
            return status is not None and not status.is_terminal()

        try:
            yield running
        finally:
            if running():
                runner.cancel(handle)


def _runner() -> Runner:
    # Making the local scheduler replaces the handlers that Ctrl-C and Prefect's Cancel rely on.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    scheduler = create_scheduler("clickmill")
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return Runner("clickmill", {"local_cwd": lambda *_, **__: scheduler})
