"""Terminal output: messages and progress go to the user, and libraries' output to a log file."""

import json
import logging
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
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import typer
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from clickmill.core.errors import ClickmillError, DamagedError, UserError
from clickmill.core.events import WAITING, Event, Listener
from clickmill.core.exhaustion import exhaustion
from clickmill.core.findings import describe_finding
from clickmill.core.resources import describe_bytes
from clickmill.core.stage_names import STAGES

if TYPE_CHECKING:  # `--help` should not wait for pydantic and NumPy.
    from clickmill.storage.workspace import Workspace

_LINE_SECONDS = 15
_STYLES = {"stop": "red", "hold": "yellow", "note": ""}


@dataclass(frozen=True)
class Terminal:
    """A command's console. ``print`` writes results to stdout, ``say`` messages to stderr.

    A command gives its result both ways: ``print_json`` writes only with ``--json``, and the other
    ``print`` methods only without it.
    """

    workspace: "Workspace"
    out: Console
    err: Console
    log: Path | None

    def say(self, message: str, style: str = "") -> None:
        self.err.print(as_text(message, style))

    def warn(self, message: str) -> None:
        self.say(f"Warning: {message}", "yellow")

    def print(self, message: str = "", style: str = "") -> None:
        self.out.print(as_text(message, style))

    def print_json(self, record: Mapping[str, Any]) -> None:
        if self.out.quiet:
            text = json.dumps({"format_version": 1, **record}, indent=1)
            print(text, file=self.out.file, flush=True)

    def print_fields(self, fields: Mapping[str, str]) -> None:
        """Print titles and values, never wrapped, so that paths and commands can be copied."""
        width = max(map(len, fields), default=0) + 2
        for title, value in fields.items():
            lines = value.replace("\n", "\n" + " " * width)
            self.out.print(as_text(title.ljust(width), "bold") + as_text(lines))

    def print_findings(self, findings: Sequence[Mapping[str, Any]]) -> None:
        for finding in findings:
            self.print(describe_finding(finding), _STYLES[finding["effect"]])

    def print_table(self, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
        for row in (titles, *rows):
            line = "  ".join(map(str.ljust, row, widths)).rstrip()
            self.print(line, "bold" if row is titles else "")


def as_text(message: str, style: str = "") -> Text:
    """The message as literal text: markup is not parsed, and control codes are escaped."""
    escaped = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], message)
    return Text(escaped, style)


@contextmanager
def session(
    workdir: Path | str | None, as_json: bool, logged: bool = False, log_name: str | None = None
) -> Iterator[Terminal]:
    """Run a command: set the environment, silence libraries, and turn errors into exit statuses.

    A ``logged`` command has a work folder and keeps a log in it, by default under a new name.
    """
    from clickmill.operations import environment
    from clickmill.storage import logs

    out, err = _console(1), _console(2)
    log, workspace, out.quiet = None, None, as_json
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        workspace = environment.prepare(workdir, create=logged)
        if logged:
            log = workspace.logs / (log_name or logs.command_log())
        # Redirect the descriptors, not sys.stderr: C++ libraries and child processes write too.
        with logs.open_log(log) if log else tempfile.TemporaryFile() as sink:
            for descriptor in (1, 2):
                os.dup2(sink.fileno(), descriptor)
        WAITING.handlers = [logging.StreamHandler(err.file)]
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


def _explain(error: BaseException, workspace: "Workspace | None") -> str | None:
    """The message for an expected error, or None for one that is a bug."""
    if workspace and (cause := exhaustion(error, str(workspace.root))):
        return str(cause)
    if workspace and isinstance(error, DamagedError) and error.location:
        return f"{error} {_remedy(error.location, workspace)}"
    if isinstance(error, ClickmillError):
        return str(error)
    if isinstance(error, BrokenPipeError):
        return ""
    if not isinstance(error, Exception):
        return "Interrupted. Finished work is kept: the same command resumes from here."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if (httpx := sys.modules.get("httpx")) and isinstance(error, httpx.TransportError):
        return "The Prefect server stopped answering. Finished work is kept: run the command again."
    mlflow = sys.modules.get("mlflow")
    if mlflow and workspace and isinstance(error, mlflow.MlflowException):
        from clickmill.operations.registry.client import explain_failure

        return explain_failure(error, workspace)
    return None


def _remedy(location: str, workspace: "Workspace") -> str:
    if not (parts := workspace.store.parts_of(location)):
        return "Copy or download it again."
    stage = parts[0] if parts[0] in STAGES else "preprocess" if parts[0] == "parse" else "train"
    return f"Run its recipe again with --redo {stage}. If that repeats, check the disk."


@dataclass
class _Bar:
    """A progress bar's first and latest event. Resumed work does not begin at 0."""

    first: Event
    latest: Event

    def describe(self) -> str:
        done, total, unit = (self.latest[key] for key in ("done", "total", "unit"))
        text = f"{done / total:4.0%}" if total else _amount(done, unit)
        seconds = self.latest["time"] - self.first["time"]
        if seconds > 0 and (rate := (done - self.first["done"]) / seconds) > 0:
            text += f"  {_amount(rate, unit)}/s"
            if total:
                text += f"  {timedelta(seconds=round(max(0, total - done) / rate))} left"
        return text


class _ProgressView:
    """A listener that prints a run's events, and draws its spinner or progress bar."""

    def __init__(self, terminal: Terminal, title: str) -> None:
        self._terminal = terminal
        self._spinner = Spinner("dots", as_text(title))
        self._bar: _Bar | None = None
        self._loss = ""
        self._printed = time.monotonic()

    def __call__(self, event: Event) -> None:
        if event["kind"] == "stage":
            self._stage(event)
        elif "finding" in event:
            effect = event["finding"]["effect"].capitalize()
            self._terminal.say(f"  {effect}: {event['message']}", "yellow")
        elif event["kind"] == "log":
            warning = event["level"] == "warning"
            prefix = "  Warning: " if warning else "  "
            self._terminal.say(prefix + event["message"], "yellow" if warning else "dim")
        elif event["kind"] == "metrics" and "train_loss" in event["values"]:
            self._loss = f"  loss {event['values']['train_loss']:.4f}"
        elif event["kind"] == "progress":
            self._progress(event)

    def _stage(self, event: Event) -> None:
        self._bar, self._loss, self._printed = None, "", time.monotonic()
        if event["state"] == "started":
            self._spinner.update(text=as_text(event["stage"]))
            return
        self._spinner.update(text=as_text("recording the run"))
        took = "reused" if event["state"] == "reused" else f"{event['seconds']:.1f} s"
        self._terminal.say(f"{event['stage']:<11}{took}", "green")

    def _progress(self, event: Event) -> None:
        bar, label = self._bar, event["label"]
        if bar is None or bar.latest["label"] != label or bar.latest["done"] > event["done"]:
            bar = self._bar = _Bar(event, event)
        bar.latest = event
        if not self._terminal.err.is_terminal and time.monotonic() - self._printed > _LINE_SECONDS:
            self._printed = time.monotonic()
            self._terminal.say(f"  {label} {bar.describe()}{self._loss}")

    def render(self) -> RenderableType:
        if (bar := self._bar) is None:
            return self._spinner
        row = Table.grid(padding=(0, 1))
        filled = ProgressBar(bar.latest["total"] or None, bar.latest["done"], width=20)
        row.add_row(as_text(bar.latest["label"]), filled, as_text(bar.describe() + self._loss))
        return row


@contextmanager
def showing_progress(terminal: Terminal, title: str = "starting") -> Iterator[Listener]:
    """Yield a listener that shows events: as a live bar on a terminal, else as lines."""
    view = _ProgressView(terminal, title)
    if not terminal.err.is_terminal:
        yield view
        return
    with Live(
        console=terminal.err,
        get_renderable=view.render,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ):
        yield view


def _amount(count: float, unit: str) -> str:
    if unit in ("bytes", "B"):
        return describe_bytes(count)
    return f"{count:.2g} {unit}" if count < 10 else f"{count:,.0f} {unit}"
