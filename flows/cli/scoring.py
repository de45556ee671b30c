"""The commands that use a stored model or checkpoint: predict, evaluate and export."""

import os
from typing import Annotated

import typer

from clickmill.errors import UserError
from flows.cli.options import Json, Settings, Workdir


def predict(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An export's folder, or an MLflow URI.")
    ],
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="The rows to score.")],
    out: Annotated[
        str, typer.Option(metavar="FILE", help="The scores: Parquet if it ends so, else CSV.")
    ],
    settings: Settings = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Score raw rows with an exported or registered model."""
    from clickmill.data.sources import expand
    from clickmill.events import Events
    from clickmill.locating import export_at
    from flows.cli.progress import showing_progress
    from flows.cli.terminal import session
    from tasks.results import describe_metrics

    with session(workdir) as terminal:
        expand(files)
        target = _in_full(out)
        with (
            showing_progress(terminal, "scoring") as listener,
            export_at(model, terminal.workspace) as folder,
        ):
            from clickmill.export.predict import predict_files

            result = predict_files(folder, files, target, Events(listener=listener), settings or [])
        if as_json:
            terminal.print_json({"out": target, **result})
            return
        terminal.print(f"Wrote {result['rows']:,} scores to {out}.")
        if result["metrics"]:
            terminal.print(f"Against the rows' labels: {describe_metrics(result['metrics'])}.")


def _in_full(out: str) -> str:
    from clickmill import storage

    if not storage.is_local(out):
        return out.rstrip("/")
    if "://" in out:
        raise UserError("--out must be a path on this machine, or s3://BUCKET/PATH.")
    return os.path.abspath(os.path.expanduser(out))
