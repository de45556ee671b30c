"""The last step of the image's build: import the whole stack, and take one compiled step."""

import ctypes
import importlib
import math
import os
import tempfile
from pathlib import Path

STACK = (
    "torchrec",
    "fbgemm_gpu",
    "torchx.runner",
    "flows.pipeline",
    "boto3",
    "kubernetes",
    "psycopg2",
)


def main(scratch: Path) -> None:
    # Whatever the libraries write in a home folder stays out of the image.
    os.environ["HOME"] = str(scratch)
    from clickmill import fbgemm

    ctypes.CDLL("libibverbs.so.1")  # By this name, as NCCL does.

    fbgemm.prepare()
    for module in STACK:
        importlib.import_module(module)

    from clickmill.data.sources.discovery import find_sources
    from clickmill.data.sources.synthetic import write_criteo
    from clickmill.operations.recipes import load_recipe
    from clickmill.storage.event_log import EventReader
    from clickmill.storage.store import Output, Store
    from components.execution import execute

    write_criteo(scratch / "clicks.tsv", 2_000)
    settings = ["launch.device=cpu", "launch.max_restarts=0", "train.batch_size=2000"]
    settings += ["train.compile=always", "train.tables=torchrec"]
    recipe = load_recipe(None, [str(scratch / "clicks.tsv")], settings)
    store = Store(str(scratch / "stages"))
    sources = find_sources(recipe.data, store.root)
    outputs: dict[str, Output] = {}
    for stage in ("preprocess", "features", "train"):
        outputs[stage] = execute(store, stage, recipe, sources, outputs)
    events = EventReader(outputs["train"].path).poll()
    losses = [loss for event in events if event["kind"] == "losses" for loss in event["values"]]
    if len(losses) != 1 or not math.isfinite(losses[0]):
        raise SystemExit(f"One training step should give one finite loss, not {losses}.")
    print(
        f"Loaded libibverbs and the stack, and took one compiled step, with loss {losses[0]:.4f}."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
