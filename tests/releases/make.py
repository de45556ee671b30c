"""Write this release's work folder: ``python -m tests.releases.make``. Run it once, to release.

The archive holds generated logs, a registered model in every format, and a second training that
was stopped halfway. In ``feed/`` is a second work folder, of a nightly ranking model after a
backfill, a night, a sweep and a server. Prefect's own database and the logs of processes are left
out. Beside the archive go the release's public surface and the deployments that it registered.
"""

import gzip
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import tomli_w

import clickmill
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.recipes import load_recipe
from tests.commands import User
from tests.feed import FEATURES, LABELS, MEASURED, SHARED, feed
from tests.pipeline import losses, run_stages
from tests.releases.probe import serving
from tests.releases.surface import WRITTEN_IN, record

#: Exports name the folder of the code, so it is fixed.
CHECKOUT = Path("/tmp/clickmill")
SETTINGS = (
    "model.embedding_dim=4",
    "model.bottom_layers=[8]",
    "model.top_layers=[16]",
    "model.cross_rank=4",
    "model.dropout=0",
    "train.precision=fp32",
    "train.batch_size=50",
    "train.epsilon=1e-3",
    "train.checkpoint_every=10",
    "launch.device=cpu",
    "quantize.max_auc_loss=0.01",
    'export.formats=["torchscript", "pt2", "onnx"]',
)
FEED_SETTINGS = (
    *(*FEATURES, LABELS, *MEASURED, *SHARED, *SETTINGS[:6]),
    *("name=feed", "data.time=at", "data.timezone=Asia/Tokyo", 'features.calendar=["hour"]'),
    *("train.warm_start=models:/feed@champion", "train.catch_up=true", "train.dense_lr=0.01"),
    *("launch.device=cpu", "quantize.max_auc_loss=0.01", "promotion.min_rows=100"),
)


class Halfway(Exception):
    pass


def stop_at_a_checkpoint(event):
    if event["kind"] == "checkpoint":
        raise Halfway


def write(folder):
    user = User(folder, {"USER": "clickmill", "LOGNAME": "clickmill"})
    for day, rows in enumerate((2500, 500)):
        write_criteo(folder / "day", rows, day=day)
        (folder / f"day_{day}.gz").write_bytes(gzip.compress((folder / "day").read_bytes()))
    recipe = load_recipe(None, [], SETTINGS).model_dump(mode="json", exclude_none=True)
    recipe["data"]["paths"] = ["day_0.gz"]
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    user.run("run", "recipe.toml")
    user.run("predict", "models:/criteo@champion", "day_1.gz", "--out", "scores.csv")

    second = (folder / "day_0.gz", *SETTINGS, "seed=1", "train.epochs=8")
    whole = run_stages(folder / "elsewhere", *second, until="train")["train"]
    (folder / "losses.txt").write_text("\n".join(map(str, losses(whole.path).values())))
    try:
        run_stages(user.workdir / "stages", *second, listener=stop_at_a_checkpoint)
    except Halfway:
        return
    sys.exit("The second training ended before it could be stopped.")


def write_feed(folder):
    """Three nights of March 2021. The fourth day is only scored."""
    user = User(folder, {"USER": "clickmill", "LOGNAME": "clickmill"})
    for day in range(1, 5):
        rows = feed(500 if day == 4 else 3000, seed=day)
        midnight = pd.Timestamp(2021, 3, day, tz="Asia/Tokyo")
        rows["at"] = midnight + pd.to_timedelta(rows.index * 86_400 // len(rows), "s")
        rows.to_parquet(folder / f"day_{day}.parquet")
    recipe = load_recipe(None, [], FEED_SETTINGS).model_dump(mode="json", exclude_none=True)
    recipe["data"]["paths"] = ["day_[123].parquet"]
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    user.run("backfill", "recipe.toml", "--from", "2021-03-01", "--to", "2021-03-02", "--promote")
    user.run("run", "recipe.toml", "--promote")
    user.run("sweep", "recipe.toml", "--trials", "2")
    user.run("predict", "models:/feed@champion", "day_4.parquet", "--out", "scores.csv")
    with serving("models:/feed@champion", cwd=folder, env=user.env):
        pass


def kept(folder):
    work = folder / ".clickmill"
    with closing(sqlite3.connect(work / "mlflow.db")) as database:
        database.execute("PRAGMA journal_mode=DELETE")
    for pattern in ("recipe.toml", "scores.csv", "losses.txt", "day_*.*"):
        yield from sorted(folder.glob(pattern))
    for path in sorted(work.rglob("*")):
        parts = path.relative_to(work).parts
        skipped = parts[0].startswith(("prefect", "logs", "backups")) or {"jobs", "__pycache__"} & {
            *parts
        }
        if path.is_file() and not skipped:
            yield path


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    if {Path(clickmill.__file__).parents[1], Path(sys.prefix).parent} != {CHECKOUT}:
        sys.exit(f"Clone the project to {CHECKOUT}, install it there, and run this there.")
    WRITTEN_IN.mkdir()
    try:
        write(WRITTEN_IN)
        write_feed(WRITTEN_IN / "feed")
        files = [*kept(WRITTEN_IN), *kept(WRITTEN_IN / "feed")]
        for path in files:
            if f"{Path.home()}/".encode() in path.read_bytes():
                sys.exit(f"{path} names your home folder.")
        archive = Path(__file__).with_name(f"{clickmill.__version__}.tar.xz")
        with tarfile.open(archive, "x:xz") as tar:
            for path in files:
                tar.add(path, path.relative_to(WRITTEN_IN), filter=anonymous)
    finally:
        shutil.rmtree(WRITTEN_IN)
    record(archive)


if __name__ == "__main__":
    main()
