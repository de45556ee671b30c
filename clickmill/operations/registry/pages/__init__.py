"""Writes today's state at the head of MLflow's pages: a model's, its versions', runs and reports.

The pages are derived from the registry, so ``refresh`` also repairs what a killed process left. In
a description only a marked block is ours, and whatever else a user wrote there stays.
"""

import html
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NOTE

from clickmill import storage
from clickmill.core.errors import ClickmillError
from clickmill.formats import upgrade
from clickmill.metrics.counts import describe_figure
from clickmill.operations.registry import artifacts, lineage, runs, series
from clickmill.operations.registry.client import Warn, log_warning, tag_equals
from clickmill.operations.registry.lock import Lock, locked
from clickmill.operations.registry.pages.states import Registry, sentence
from clickmill.operations.registry.versions import CHALLENGER, CHAMPION
from clickmill.storage.workspace import Journal, Workspace

_BEGIN, _END = "<!--state-->", "<!--/state-->"
#: In a description, the block begins with the line that ends in its mark, because MLflow's tables
#: show the raw text of the first line.
_BLOCK = re.compile(rf"^[^\n]*{_BEGIN}.*?{_END}", re.MULTILINE | re.DOTALL)
_HINT = "<!--Your own notes stay if you write them below this line.-->"
#: In a version's block: a page of one of its runs could not be written, and is tried again.
_UNFINISHED = "<!--unfinished-->"
_FACTS = "**When it was registered**"
#: MLflow's descriptions hold 5,000 characters.
_LONGEST_FACTS, _LONGEST_OUTCOME = 2500, 1000
_DAYS_SHOWN = 7
#: A move rewrites the pages of at most so many versions, and the next run those of the rest.
_MOST_AT_A_MOVE = 10
_UNEQUAL = "Ignore the logistic regression below: it learnt fewer rows than this model."
_LINKED = {
    "report.html": "open the report",
    "trials.svg": "open the chart",
    "best.toml": "open the best recipe",
    "backfill.svg": "open the chart",
}


def refresh(lock: Lock, warn: Warn = log_warning) -> None:
    """Rewrite the model's page, and all pages of the versions whose state has changed.

    Whatever changes a version's state calls this. A failure only warns, since the change stands.
    """
    _refresh(lock, Registry.read(lock.client, lock.name), warn, most=_MOST_AT_A_MOVE)


def close_run(
    client: MlflowClient, name: str, run_id: str, facts: Sequence[str], warn: Warn
) -> None:
    """Write the pages of a run that has ended. ``facts`` describe the version that it made."""
    run = client.get_run(run_id)
    if not {runs.VERSION, runs.SERIES} & run.data.tags.keys():
        describe_run(client, name, run_id)
        return
    with locked(client, name) as lock:
        registry, number = Registry.read(client, name), runs.version_of(run)
        _refresh(lock, registry, warn, skipped=number)
        with _warning(warn, f"run {run_id}"):
            _write_run(client, registry, run)
        if number and number in registry.known:
            _write_version(client, registry, number, warn, facts)


def describe_run(client: MlflowClient, name: str, run_id: str) -> None:
    """Write the description of a run that has begun, or that has changed no other page."""
    run = client.get_run(run_id)
    _write_run(client, Registry.read(client, name) if runs.version_of(run) else None, run)


def as_text(text: str) -> str:
    """One line of Markdown that shows this text as it is.

    In MLflow's dialect a backslash does not escape all, and "@name" and ":name:" mean something.
    """
    text = re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"[<>&~@]|:(?=[\w\\+-]+:)", lambda found: f"&#{ord(found[0])};", text)


def _refresh(
    lock: Lock, registry: Registry, warn: Warn, skipped: int | None = None, most: int | None = None
) -> None:
    with _warning(warn, registry.name):
        _write_model(lock.client, registry)
    stale = [n for n in reversed([*registry.known]) if not _is_current(registry, n)]
    stale.sort(key=lambda number: -move.time if (move := registry.latest_move(number)) else 0)
    for number in stale[:most]:
        if number != skipped:
            _write_version(lock.client, registry, number, warn)


def _is_current(registry: Registry, number: int) -> bool:
    """Whether the version's runs and reports show its state. Its own page is written after them."""
    head = f"{as_text(registry.state(number))} {_BEGIN}\n"
    description = registry.known[number].description or ""
    return description.startswith(head) and _UNFINISHED not in description


@contextmanager
def _warning(warn: Warn, what: str) -> Iterator[None]:
    try:
        yield
    except (MlflowException, OSError, ClickmillError) as error:
        warn(f"A page of {what} in MLflow is out of date until the next run. {error}")


def _write_version(
    client: MlflowClient, registry: Registry, number: int, warn: Warn, facts: Sequence[str] = ()
) -> None:
    name, version, problems = registry.name, registry.known[number], list[str]()
    what = f"version {number} of {name}"
    with _warning(warn, what):
        found = runs.search(client, name, tag_equals(runs.VERSION, str(number)))
        own = {run.info.run_id: run for run in found}
        for run in () if _is_current(registry, number) else own.values():
            with _warning(problems.append, what):
                _write_run(client, registry, run)
        links = []
        # The report of the run that decided says why. Another run's would say "not considered".
        for run_id in (registry.deciding_run(number), version.run_id, *own):
            if run_id and run_id in own and lineage.REPORT in _files(client, run_id):
                links.append(_link("Open the report", _path(own[run_id], lineage.REPORT)))
                links.append(_link("Open its run", _path(own[run_id])))
                break
        links.append(_link("See what serves", f"models/{name}"))
        line = " · ".join(links) + (_UNFINISHED if problems else "")
        text = _with_block(version.description, as_text(registry.state(number)), line)
        if facts and _FACTS not in text:
            listed = "".join(f"\n- {as_text(sentence(fact).rstrip('.'))}" for fact in facts)
            text += f"\n\n{_FACTS}\n" + f"{listed}\n"[:_LONGEST_FACTS].rpartition("\n")[0]
        if text != version.description:
            client.update_model_version(name, str(number), text)
    for problem in problems[:1]:
        warn(problem)


def _write_run(client: MlflowClient, registry: Registry | None, run: Run) -> None:
    """Write a run's description, and the state in its report."""
    run_id, tags, number = run.info.run_id, run.data.tags, runs.version_of(run)
    files = _files(client, run_id)
    paragraphs, links, block = [as_text(_outcome(run))], [], ""
    if registry and number:
        title, state = f"Version {number} today.", registry.state(number, run_id)
        paragraphs.insert(0, f"{title} {as_text(state)}")
        links.append(_link(f"Open version {number}", f"models/{registry.name}/versions/{number}"))
        block = f'<p class="state"><b>{title}</b> {html.escape(state)}</p>'
        is_warm = runs.STARTED_FROM["warm_start"] in tags
        if len(upgrade.comparable_metrics(run.data.metrics, is_warm)) < len(run.data.metrics):
            block += f'<p class="state">{_UNEQUAL}</p>'
    if flow_run := tags.get(runs.FLOW_RUN_LINK):
        links.append(f"[Open the flow run in Prefect]({flow_run})")
    # MLflow folds a long description away, and only its first two lines still take a click.
    if shown := [_link(text, _path(run, file)) for file, text in _LINKED.items() if file in files]:
        lead, mark, rest = re.split("([.:])", paragraphs[0], maxsplit=1)
        paragraphs[0] = f"{lead} ({', '.join(shown)}){mark}{rest}"
    note = _with_block(tags.get(MLFLOW_RUN_NOTE), *paragraphs, " · ".join(links))
    if note != tags.get(MLFLOW_RUN_NOTE):
        client.set_tag(run_id, MLFLOW_RUN_NOTE, note)
    if block and lineage.REPORT in files:
        _write_report(client, run, block)


def _outcome(run: Run) -> str:
    """A run's error or its decision."""
    tags, status = run.data.tags, run.info.status
    if status == "RUNNING":
        return "This run is under way, or was killed. The next run will tell which."
    if status == "KILLED":
        return "This run was cancelled or killed before it ended."
    if status == "FAILED":
        return f"This run failed: {sentence(tags.get(runs.ERROR, ''), _LONGEST_OUTCOME)}"
    if decision := tags.get(runs.DECISION):
        return f"This run's outcome: {sentence(decision, _LONGEST_OUTCOME)}"
    return "This run finished, and was not asked to register a version."


def _write_report(client: MlflowClient, run: Run, block: str) -> None:
    """Put the block into the run's report, and into the copy in the work folder."""
    stored = artifacts.read(client, run.info.run_id, lineage.REPORT)
    before, _, rest = upgrade.report(stored.decode(errors="replace")).partition(_BEGIN)
    _, is_whole, after = rest.partition(_END)
    page = f"{before}{_BEGIN}{block}{_END}{after}"
    if not is_whole or page.encode() == stored:
        return
    artifacts.rewrite(client, run.info.run_id, lineage.REPORT, page)
    flow_run, day = (run.data.tags.get(tag, "") for tag in (runs.FLOW_RUN, runs.BACKFILL_DAY))
    copy = Journal(Workspace.current(), flow_run, day).folder / lineage.REPORT
    if copy.is_file() and copy.read_bytes() == stored:
        storage.write_bytes(str(copy), page.encode())


def _write_model(client: MlflowClient, registry: Registry) -> None:
    """Write what serves and why, how the champion has been doing, and the challenger."""
    name, paragraphs = registry.name, ["No version serves, as there is no champion."]
    if champion := registry.held.get(CHAMPION):
        paragraphs = [f"Version {champion} serves. {as_text(registry.state(champion))}"]
        paragraphs += _last_days(client, registry, champion)
    if (challenger := registry.held.get(CHALLENGER)) and challenger != champion:
        paragraphs.insert(1, f"Version {challenger}: {as_text(registry.state(challenger))}")
    old = client.get_registered_model(name).description
    if (text := _with_block(old, *paragraphs)) != old:
        client.update_registered_model(name, text)


def _last_days(client: MlflowClient, registry: Registry, champion: int) -> list[str]:
    """Paragraphs on how each night's champion did on that night's newest day."""
    points = series.read(client, registry.name)
    paragraphs = [f"Version {champion} has not been measured on a new day yet."]
    if own := [point for point in points if point.version == champion]:
        paragraphs = [f"Last measured: {as_text(own[-1].describe())}."]
    if not (points := points[-_DAYS_SHOWN:]):
        return paragraphs
    if not any(move.run_id is None and move.time > points[-1].time for move in registry.moves):
        measured = next(runs.search(client, registry.name, f"tags.`{runs.SERIES}` != ''"))
        notes = (f for f in lineage.read_findings(client, measured) if f["subject"] == "degraded")
        paragraphs += (f"**{as_text(sentence(note['message']))}**" for note in notes)
    rows = [
        ["The champion on", *(point.day[5:] if point.day else "–" for point in points)],
        ["Version", *(str(point.version) for point in points)],
        ["AUC", *(describe_figure(point.auc) + r"\*" * bool(point.shortage) for point in points)],
        ["Calibration", *(describe_figure(point.calibration, 3) for point in points)],
    ]
    # MLflow's tables have no padding.
    head, *body = (f"|{''.join(f' {cell}&emsp; |' for cell in row)}" for row in rows)
    paragraphs.append("\n".join([head, "|" + " --- |" * len(rows[0]), *body]))
    if any(point.shortage for point in points):
        paragraphs.append(r"\* Unreliable: too few clicks or non-clicks.")
    return paragraphs


def _with_block(description: str | None, head: str, *paragraphs: str) -> str:
    """The description, with our block first and the rest as it was."""
    rest = _BLOCK.sub("", upgrade.description(description or "")).strip("\r\n")
    return "\n\n".join(filter(None, (f"{head} {_BEGIN}", *paragraphs, _HINT + _END, rest)))


def _files(client: MlflowClient, run_id: str) -> set[str]:
    return {entry.path for entry in artifacts.listing(client, run_id)}


def _path(run: Run, artifact: str = "") -> str:
    page = f"experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    return f"{page}/artifacts/{artifact}" if artifact else page


def _link(title: str, page: str) -> str:
    """A link within MLflow's UI. It is relative, so it works on any port."""
    return f"[{title}](#/{page}?workflowType=machine_learning)"
