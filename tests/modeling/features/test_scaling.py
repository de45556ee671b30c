"""The features stage does no more work for each shard when there are more of them."""

import pickle
from concurrent.futures import ThreadPoolExecutor

from benchmarks.scale.data import link_shards
from clickmill.core import workers
from clickmill.core.events import Events
from clickmill.data.shards import row_sets
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.features import counting, stage
from clickmill.operations.recipes import load_recipe
from clickmill.storage import store
from clickmill.storage.store import Spec
from tests.pipeline import run_stages


class Pickling(ThreadPoolExecutor):
    """Runs each call on a pickled copy, as a cluster does, and notes its size."""

    def __init__(self):
        super().__init__(1)
        self.sizes = []

    def submit(self, function, *arguments):
        self.sizes.append(len(sent := pickle.dumps(arguments)))
        return super().submit(function, *pickle.loads(sent))


def test_a_task_is_sent_only_its_own_blocks_and_loads_no_manifest(tmp_path, monkeypatch):
    write_criteo(tmp_path / "log", 50)
    real = store.Manifests.of(run_stages(tmp_path / "store", tmp_path / "log", until="preprocess"))
    monkeypatch.setattr(row_sets, "_BLOCKS_AT_ONCE", 20)
    monkeypatch.setattr(counting, "_BLOCKS_PER_RUN", 20)
    loads, read = [], store.read_manifest
    monkeypatch.setattr(store, "read_manifest", lambda folder: loads.append(folder) or read(folder))

    def largest_task(shards):
        inputs = link_shards(real, tmp_path / f"linked-{shards}", shards, shards).folders
        loads.clear()
        spec = Spec("features", load_recipe(), str(tmp_path), str(tmp_path / f"{shards}"), inputs)
        with Pickling() as pool, workers.installed(workers.Cluster(pool, 1)):
            manifest = stage.run(spec, Events())
        assert sum(manifest.rows.values()) == 50 * shards
        assert loads == [inputs["preprocess"]]
        return max(pool.sizes)

    assert largest_task(300) < 1.1 * largest_task(30)
