"""Progress on standard error: bars on a terminal, a line now and then elsewhere."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from clickmill.events import Event, Listener
from clickmill.resources import describe_bytes
from flows.cli.terminal import Terminal, as_text

_LINE_SECONDS = 15


@dataclass
class _Bar:
    """The first and the latest event of one piece of work. A resumed one does not begin at 0."""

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


class _View:
    def __init__(self, terminal: Terminal, title: str) -> None:
        self._terminal = terminal
        self._spinner = Spinner("dots", as_text(title))
        self._bar: _Bar | None = None
        self._loss = ""
        self._printed = time.monotonic()

    def __call__(self, event: Event) -> None:
        if event["kind"] == "stage":
            self._stage(event)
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
        bar = self._bar
        if (
            bar is None
            or bar.latest["label"] != event["label"]
            or bar.latest["done"] > event["done"]
        ):
            bar = self._bar = _Bar(event, event)
        bar.latest = event
        if not self._terminal.err.is_terminal and time.monotonic() - self._printed > _LINE_SECONDS:
            self._printed = time.monotonic()
            self._terminal.say(f"  {event['label']} {bar.describe()}{self._loss}")

    def render(self) -> RenderableType:
        if (bar := self._bar) is None:
            return self._spinner
        row = Table.grid(padding=(0, 1))
        filled = ProgressBar(bar.latest["total"] or None, bar.latest["done"], width=20)
        row.add_row(as_text(bar.latest["label"]), filled, as_text(bar.describe() + self._loss))
        return row


@contextmanager
def showing_progress(terminal: Terminal, title: str = "starting") -> Iterator[Listener]:
    view = _View(terminal, title)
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
