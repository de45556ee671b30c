"""The commands on stored models and checkpoints: predict, serve, evaluate, export and compare."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.loopback import is_loopback
from clickmill.core.resources import describe_bytes
from clickmill_cli.commands import Json, Settings, Workdir, unused_path
from clickmill_cli.terminal import Terminal, session, showing_progress

StoredCheckpoint = Annotated[
    str, Argument(metavar="CHECKPOINT", help="A checkpoint's folder, or an MLflow URI.")
]
StoredModel = Annotated[
    str, Argument(metavar="MODEL", help="An export's folder, or an MLflow URI.")
]
Device = Annotated[Literal["cpu", "cuda"], Option(help="Where the model runs.")]
_MODEL = "NAME/VERSION, NAME@ALIAS, a run's id, or an export's folder."


def predict(
    model: StoredModel,
    files: Annotated[list[str], Argument(metavar="FILE...", help="The rows to score.")],
    out: Annotated[str, Option(metavar="FILE", help="The scores: a .parquet file, or else CSV.")],
    settings: Settings = None,
    device: Device = "cpu",
    as_json: Json = False,
    workdir: Workdir = None,
    dask_address: Annotated[
        str | None, Option(metavar="URL", help="Share the files among this cluster's workers.")
    ] = None,
) -> None:
    """Score raw rows with an exported or registered model."""
    from clickmill.data.sources.discovery import expand
    from clickmill.operations.registry.locating import export_at
    from clickmill.operations.result import describe_metrics

    with session(workdir, as_json) as terminal:
        found, target = expand(files), _absolute(out)
        cluster: AbstractContextManager[None] = nullcontext()
        if dask_address:
            from clickmill.operations.dask_cluster import cluster_at

            places = [found[0], os.path.dirname(target)]
            cluster = cluster_at(dask_address, "--dask-address", places)
        with (
            cluster,
            showing_progress(terminal, "scoring") as listener,
            export_at(model, terminal.workspace) as folder,
        ):
            from clickmill.serving.predict import predict_files

            result = predict_files(folder, files, target, Events(listener), settings or [], device)
        terminal.print_json({"out": target, **result})
        terminal.print(f"Wrote {result['rows']:,} scores to {out}.")
        for table, counts in result.get("lookups", {}).items():
            share = f"{counts['misses'] / counts['rows']:.1%} of {counts['rows']:,} rows"
            terminal.print(f"Looked up in {table}: {share} have a key that it lacks.")
        if result["metrics"]:
            terminal.print(f"Against the rows' labels: {describe_metrics(result['metrics'])}.")


def serve(
    model: StoredModel,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    workers: Annotated[int, Option(min=1, help="Processes; each uses one core.")] = 1,
    workdir: Workdir = None,
) -> None:
    """Score over HTTP. With models:/NAME@ALIAS, follow the alias without a restart."""
    # Arrow's own allocator reserves a gigabyte, which ulimit counts. Arrow reads this on import.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    from clickmill_cli import servers

    with session(workdir, as_json=False) as terminal:
        from clickmill.operations import server
        from clickmill.serving.following import Version

        def announce(version: Version) -> None:
            number = "" if version.number is None else f" (version {version.number})"
            terminal.print(f"Serving {model}{number} at {servers.address_of(listener)}")

        if not is_loopback(host) and not os.environ.get(server.TOKEN_VARIABLE):
            raise UserError(
                f"Others can reach {host}. Set {server.TOKEN_VARIABLE} to a secret, which callers "
                "send as Authorization: Bearer TOKEN."
            )
        with servers.listen(host, port, "--port") as listener:
            log = terminal.err.file.fileno()
            server.serve(model, terminal.workspace, listener, workers, announce, log)


def evaluate(
    checkpoint: StoredCheckpoint,
    files: Annotated[list[str], Argument(metavar="FILE...", help="Labelled rows.")],
    settings: Settings = None,
    device: Device = "cpu",
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Measure a stored checkpoint on other data."""
    from clickmill.data.sources.discovery import expand
    from clickmill.operations.registry.locating import checkpoint_at
    from clickmill.operations.result import metric_fields

    with session(workdir, as_json) as terminal:
        found = expand(files)
        with (
            showing_progress(terminal, "scoring") as listener,
            checkpoint_at(checkpoint, terminal.workspace) as folder,
        ):
            from clickmill.operations.experiments.own_run import own_run
            from clickmill.serving.from_checkpoint import evaluate_files

            events = Events(listener)
            with own_run(terminal.workspace, checkpoint, folder, events) as run:
                metrics = evaluate_files(folder, found, events, settings or [], device, run)
        terminal.print_json({"metrics": metrics})
        terminal.print_fields(metric_fields(metrics))


def export(
    checkpoint: StoredCheckpoint,
    out: Annotated[Path, Option(metavar="FOLDER", help="The export to write.")],
    data: Annotated[
        list[str] | None,
        Option(
            "--data", metavar="PATH", help="Labelled rows for the accuracy gate. Repeat for more."
        ),
    ] = None,
    settings: Settings = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Quantize and export a stored checkpoint again, without training."""
    from clickmill.data.sources.discovery import expand
    from clickmill.formats.manifests import QuantizeManifest, from_record
    from clickmill.metrics.evidence import shortage
    from clickmill.operations.registry.locating import checkpoint_at
    from clickmill.operations.result import describe_metrics, quantized_record

    with session(workdir, as_json) as terminal:
        found, target = expand(data) if data else [], unused_path(out)
        with (
            showing_progress(terminal, "exporting") as listener,
            checkpoint_at(checkpoint, terminal.workspace) as folder,
        ):
            from clickmill.operations.experiments.own_run import own_run
            from clickmill.serving.from_checkpoint import export_again

            events = Events(listener)
            with own_run(terminal.workspace, checkpoint, folder, events) as run:
                result = export_again(folder, str(target), found, events, settings or [], run)
        quantized, metrics = from_record(QuantizeManifest, result["quantized"]), result["metrics"]
        record = {"out": str(target), **result, "quantized": quantized_record(quantized)}
        terminal.print_json(record)
        gate = "not run, so what quantizing cost is unknown; --data measures it"
        if metrics:
            gate = f"passed on {metrics['rows']:,} rows; AUC lost: {quantized.auc_loss:.6f}"
            if why := shortage(metrics):
                gate = f"passed on {metrics['rows']:,} rows, which cannot judge the AUC ({why})"
        fields = {"Precision": quantized.summary, "Gate": gate}
        fields |= {"Quantized": describe_metrics(metrics)} if metrics else {}
        fields["Model size"] = describe_bytes(result["model_bytes"])
        names = dict.fromkeys(re.sub("/.*", "/", file) for file in result["files"])
        terminal.print_fields(fields | {"Export": f"{out}: {', '.join(names)}"})


def compare(
    first: Annotated[str, Argument(metavar="MODEL", help=_MODEL)],
    second: Annotated[str, Argument(metavar="MODEL", help="The model to compare with it.")],
    files: Annotated[
        list[str] | None,
        Argument(metavar="[FILE]...", help="Labelled rows. Else the models' test rows."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Describe the files, as for `evaluate`."),
    ] = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Compare two models on rows that neither has learnt."""
    with session(workdir, as_json, logged=True) as terminal:
        terminal.print_json(show_comparison(terminal, first, second, files or [], settings or []))


def show_comparison(
    terminal: Terminal, first: str, second: str, files: list[str], settings: list[str]
) -> dict[str, Any]:
    """Compare two models, print the result as text, and return it."""
    with showing_progress(terminal, "comparing") as listener:
        from clickmill.modeling.evaluation.differences import describe_interval, in_words
        from clickmill.operations.experiments.compare import compare
        from clickmill.operations.experiments.origins import describe_changes

        result = compare(terminal.workspace, first, second, files, Events(listener), settings)
    where = "test rows" if result["split"] == "test" else "rows of the files"
    rows = f"{result['rows']:,} {where}, which neither has learnt"
    if earlier := result["before_catch_up"]:
        rows += f"; {' and '.join(earlier)} as before catching up"
    fields = {"First": first, "Second": second, **describe_changes(result), "Rows": rows}
    terminal.print_fields(fields)
    table = []
    for line in result["differences"]:
        values = [f"{line['first']:.4f}", f"{line['second']:.4f}", f"{line['difference']:+.4f}"]
        table.append([line["title"], *values, describe_interval(line), in_words(line)])
    calibrations = [f"{metrics['calibration']:.4f}" for metrics in result["metrics"]]
    table.append(["calibration", *calibrations, "", "", ""])
    titles = ["", "First", "Second", "Difference", "95% interval", "The second is"]
    terminal.print()
    terminal.print_table(titles, table)
    return result


def _absolute(out: str) -> str:
    from clickmill import storage

    if not storage.is_local(out):
        return out.rstrip("/")
    if "://" in out:
        raise UserError("--out must be a path on this machine, or s3://BUCKET/PATH.")
    return os.path.abspath(os.path.expanduser(out))
