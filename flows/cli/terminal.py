"""The user's terminal: our lines go to it, the libraries' noise to a log file."""

import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import typer
from rich.console import Console
from rich.text import Text

from clickmill.errors import ClickmillError, UserError
from clickmill.workspace import Workspace, without_password
from flows import environment


@dataclass(frozen=True)
class Terminal:
    workspace: Workspace
    out: Console
    err: Console
    log: Path | None

    def say(self, message: str, style: str = "") -> None:
        self.err.print(as_text(message, style))

    def print(self, message: str = "", style: str = "") -> None:
        self.out.print(as_text(message, style))

    def print_json(self, record: Mapping[str, Any]) -> None:
        print(json.dumps({"format_version": 1, **record}, indent=1), file=self.out.file, flush=True)

    def print_fields(self, fields: Mapping[str, str]) -> None:
        """Lines are never broken, so that paths and commands can be copied."""
        width = max(map(len, fields), default=0) + 2
        for title, value in fields.items():
            lines = value.replace("\n", "\n" + " " * width)
            self.out.print(as_text(title.ljust(width), "bold") + as_text(lines))

    def print_table(self, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
        for row in (titles, *rows):
            line = "  ".join(map(str.ljust, row, widths)).rstrip()
            self.print(line, "bold" if row is titles else "")


def as_text(message: str, style: str = "") -> Text:
    """File names and tags may hold markup or a terminal's control codes; they stay text."""
    return Text(
        re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], message), style
    )


@contextmanager
def session(workdir: Path | None, logged: bool = False) -> Iterator[Terminal]:
    """Run a command: set the environment, silence libraries, and turn errors into exit statuses.

    A ``logged`` command has a work folder and keeps a log in it.
    """
    out, err = _console(1), _console(2)
    log, workspace = None, None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        workspace = environment.prepare(workdir, create=logged)
        if logged:
            log = workspace.root / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        # Descriptors and not sys.stderr: C++ libraries and child processes write there too.
        with log.open("ab") if log else tempfile.TemporaryFile() as noise:
            for descriptor in (1, 2):
                os.dup2(noise.fileno(), descriptor)
        yield Terminal(workspace, out, err, log)
    except (typer.Exit, SystemExit):
        raise
    except BaseException as error:
        message = _explain(error, workspace)
        if message is None:
            details = f"The traceback is in {log}." if log else traceback.format_exc()
            message = f"{type(error).__name__}: {error}\n{details}"
        if log:
            with suppress(OSError):
                traceback.print_exc()
        if message:
            err.print(Text("Error: ", "bold red") + as_text(message))
        raise typer.Exit(2 if isinstance(error, UserError) else 1) from None


def _console(descriptor: int) -> Console:
    file: TextIO = open(os.dup(descriptor), "w", errors="backslashreplace")  # noqa: SIM115
    # Rich asks the standard descriptors for the size, and those are about to be the log.
    width = os.get_terminal_size(descriptor).columns if file.isatty() else 0
    return Console(file=file, width=width or 160, highlight=False, markup=False, soft_wrap=True)


def _explain(error: BaseException, workspace: Workspace | None) -> str | None:
    """The whole message for an error that is no bug."""
    if isinstance(error, ClickmillError):
        return str(error)
    if isinstance(error, BrokenPipeError):
        return ""
    if not isinstance(error, Exception):
        return "Interrupted. Finished work is kept: the same command goes on from here."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if (httpx := sys.modules.get("httpx")) and isinstance(error, httpx.TransportError):
        return "The Prefect server stopped answering. Finished work is kept: run the command again."
    mlflow = sys.modules.get("mlflow")
    if mlflow and workspace and isinstance(error, mlflow.MlflowException):
        address = without_password(workspace.tracking_uri)
        if re.search(r"Max retries exceeded|timeout exception", error.message):
            return f"No MLflow server answers at {address}. Check it, and MLFLOW_TRACKING_URI."
        if error.get_http_status_code() == 401 or "error code 401" in error.message:
            return (
                f"The MLflow server at {address} wants a password. Set MLFLOW_TRACKING_USERNAME "
                "and MLFLOW_TRACKING_PASSWORD."
            )
        return f"MLflow at {address} says: {error.message[:500]}"
    return None
