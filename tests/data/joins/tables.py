"""Writing small tables, and reading back what the preprocess stage makes of them."""

import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from clickmill.config.recipe import parse_recipe
from clickmill.data.shards.blocks import Shards
from clickmill.data.sources.discovery import find_sources
from clickmill.scorer.id_rules import to_hashed_ids
from clickmill.storage.store import Manifests, Spec, Store
from components.execution import execute

#: 2030-02-01 in Unix seconds.
START, DAY = 1_896_134_400, 86_400


def write(path, rows):
    """Write rows, or columns by name, in the format of the path's ending."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(rows) if isinstance(rows, dict) else pa.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    else:
        pyarrow.csv.write_csv(table, path)
    return str(path)


def id_of(value):
    return None if value is None else int(to_hashed_ids(pa.array([value]))[0])


def preprocess(folder, paths, features=None, checks=None, store=None, **data):
    """Run the stage. The result has its manifest, its columns, and what it said."""
    paths = [str(path) for path in (paths if isinstance(paths, list) else [paths])]
    sections = {"features": features or {}, "checks": checks or {}}
    recipe = parse_recipe({"data": {"paths": paths, "label": "click", **data}, **sections})
    store, heard = Store(store or str(folder / "store")), []
    sources = find_sources(recipe.data, store.root, past=recipe.columns.past)
    output = execute(store, "preprocess", recipe, sources, {}, heard.append)
    manifests = Manifests({"preprocess": output.path})
    shards = Shards.of(manifests)
    table = pa.Table.from_batches(map(shards.read, range(len(shards))))
    return SimpleNamespace(
        manifest=manifests.preprocess,
        columns=table.to_pydict(),
        said="\n".join(event["message"] for event in heard if event["kind"] == "log"),
        sources=sources,
        store=store,
        output=output,
        spec=Spec("export", recipe, store.root, "", {"preprocess": output.path}),
    )
