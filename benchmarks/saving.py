"""What initialising, saving, uploading and restoring cost, projected to the ``mlperf`` recipe."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.stages import run_stages
from clickmill import storage
from clickmill.core.events import Events
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.checkpoints import tensors
from clickmill.modeling.features.fitting import largest_tables
from clickmill.modeling.training.checkpointing.restoring import checkpoint_to_resume
from clickmill.modeling.training.checkpointing.resuming import checkpoint_name, checkpoint_template
from clickmill.modeling.training.checkpointing.saving import (
    SPARE_GPU_SHARE,
    Progress,
    Saver,
)
from clickmill.modeling.training.learner import Learner
from clickmill.modeling.training.placement.sharding import describe_sharding
from clickmill.modeling.training.plan import resolve_plan
from clickmill.modeling.training.ranks.world import World
from clickmill.operations import environment
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Spec
from clickmill.storage.workspace import Workspace

_DIM, _TABLES, _GPUS_A_NODE = 128, 26, 8
#: For growth, chunks of few rows, and as many as mlperf has. For rates, a few of the real size.
_SMALL_CHUNK_ROWS, _CHUNKS_A_TABLE, _RATE_ROWS = 16, (12, 120), 2**19
_VALIDATIONS = 20
#: Assumed bytes a second: of a copy within an H100 (a third of what its memory allows), of one to
#: page-locked host memory, and of page-locking that memory.
_WITHIN_GPU, _TO_HOST, _LOCKING = 500e9, 20e9, 2e9

Pair = tuple[float, float]
WORKS = ("initialise", "save", "upload", "restore")


@dataclass(frozen=True)
class Costs:
    """Pairs are seconds for the two numbers of ``chunks``, of which the second is mlperf's."""

    chunks: tuple[int, int]
    initialise: Pair
    save: Pair
    upload: Pair
    restore: Pair
    #: What training waits for at the end of a background save.
    index: Pair
    #: What holding the best model costs the host, with mlperf's dense layers.
    hold: float
    #: For each of ``WORKS``: a checkpoint's bytes over the CPU time.
    bytes_per_core_second: dict[str, float]
    #: How many files are on their way to MLflow at once.
    upload_threads: int


@dataclass(frozen=True)
class Projection:
    checkpoint_bytes: int
    stall_seconds: float
    stall_share: float
    final_save_seconds: float
    upload_seconds: float
    restore_seconds: float
    assumptions: list[str]


def measure(folder: Path) -> Costs:
    """On one rank in this process, with the real learner, saver and upload."""
    folder.mkdir(parents=True, exist_ok=True)
    write_criteo(folder / "clicks", 2000)
    upload, threads = _uploader(folder / "work")
    world = World(0, 1, 1, 1, torch.device("cpu"), torch.get_num_threads())
    run = partial(_time, folder, world, upload)
    with mock.patch.object(tensors, "CHUNK_BYTES", 4 * _DIM * _SMALL_CHUNK_ROWS):
        sizes = [f"features.hash_rows={n * _SMALL_CHUNK_ROWS}" for n in _CHUNKS_A_TABLE]
        rounds = [[run(time.perf_counter, size)[0] for size in sizes] for _ in range(3)]
    few, many = (
        {key: statistics.median(each[key] for each in side) for key in side[0]}
        for side in zip(*rounds, strict=True)
    )
    large = ("features.hash_rows=16", f"features.hash_rows_by_column.C1={_RATE_ROWS}")
    cpu, size = run(time.process_time, *large)
    dense = ("features.hash_rows=16", "model.top_layers=[4096, 512]")  # 16M weights too.
    held = run(time.perf_counter, *dense)[0]["hold"]
    return Costs(
        (_TABLES * _CHUNKS_A_TABLE[0], _TABLES * _CHUNKS_A_TABLE[1]),
        initialise=(few["initialise"], many["initialise"]),
        save=(few["save"], many["save"]),
        upload=(few["upload"], many["upload"]),
        restore=(few["restore"], many["restore"]),
        index=(few["index"], many["index"]),
        hold=held,
        bytes_per_core_second={key: size / cpu[key] for key in WORKS},
        upload_threads=threads,
    )


def project(
    costs: Costs, gpus: int, cores: float, storage_rate: float, training_seconds: float
) -> Projection:
    """For H100s in nodes of eight, each with so many cores. All share the storage's rate."""
    nodes = gpus // _GPUS_A_NODE
    recipe = load_recipe("mlperf", [], [f"launch.nodes={nodes}", "launch.memory_gb=1000"])
    plan = describe_sharding(
        recipe, recipe.columns, largest_tables(recipe.features, recipe.columns)
    )
    share = max(rank.save_buffer for rank in plan.ranks)
    size = sum(rank.save_buffer for rank in plan.ranks) + plan.ranks[0].vocabulary
    room = (1 - SPARE_GPU_SHARE) * plan.device_bytes - max(rank.on_device for rank in plan.ranks)

    def seconds(work: str, passes: int) -> float:
        rate = costs.bytes_per_core_second[work] * cores / _GPUS_A_NODE
        return max(passes * size / storage_rate, share / rate)

    # A second buffer is needed only for a better model that comes while a checkpoint is written.
    saves = math.floor(training_seconds / (60 * recipe.train.checkpoint_minutes))
    buffers = 2 if saves else 1
    on_host = buffers - min(int(room // share), buffers)
    copy = share / (_TO_HOST if on_host else _WITHIN_GPU)
    stall = (_VALIDATIONS + saves) * (copy + costs.hold) + saves * costs.index[1]
    stall += on_host * share / _LOCKING
    upload_rate = min(
        costs.bytes_per_core_second["upload"] * costs.upload_threads, storage_rate / 2
    )
    place = "to host memory" if on_host else "within its GPU"
    return Projection(
        checkpoint_bytes=size,
        stall_seconds=stall,
        stall_share=stall / training_seconds,
        final_save_seconds=seconds("save", 1) + costs.index[1],
        upload_seconds=size / upload_rate + costs.upload[1],
        restore_seconds=seconds("restore", 2),
        assumptions=[
            f"Each of {_VALIDATIONS} validations is the best so far. A rank then copies "
            f"{share / 1e9:.0f} GB {place}, at {share / copy / 1e9:.0f} GB/s.",
            "MLflow's artifacts are on the same storage, with no server between, so an upload "
            "reads and writes each byte once.",
        ],
    )


def _uploader(root: Path) -> tuple[Callable[[str], None], int]:
    """What sends a checkpoint to an MLflow store in this folder, and its number of threads."""
    root.mkdir()
    workspace, numbers = Workspace(root), itertools.count()
    os.environ.update(environment.ALWAYS)  # MLflow reads these on import.
    from clickmill.operations.registry import artifacts
    from clickmill.operations.registry.client import connect
    from clickmill.operations.registry.uploads import upload_checkpoint

    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=workspace.embedded_uri):
        client = connect(workspace)
    run_id = client.create_run("0").info.run_id
    client.log_text(run_id, "", "first.txt")  # The first artifact also looks its store up.

    def upload(checkpoint: str) -> None:
        upload_checkpoint(client, run_id, checkpoint, f"checkpoint-{next(numbers)}")

    return upload, artifacts.UPLOAD_THREADS


def _time(
    folder: Path,
    world: World,
    upload: Callable[[str], None],
    clock: Callable[[], float],
    *settings: str,
) -> tuple[dict[str, float], int]:
    """The seconds of each part, and the checkpoint's bytes."""
    common = ["features.ids=hash", "features.number_buckets=0", "launch.device=cpu"]
    common += [f"model.embedding_dim={_DIM}", "model.kind=dcn", "model.cross_layers=1"]
    common += ["model.cross_rank=8", "model.top_layers=[8]", "train.rehearsals=0"]
    common += ["train.table_optimizer=adagrad", "train.dense_optimizer=adagrad"]
    recipe = load_recipe(None, [str(folder / "clicks")], [*common, *settings])
    inputs = {k: v.path for k, v in run_stages(folder / "store", recipe, "features").items()}
    spec = Spec("train", recipe, str(folder / "store"), str(folder / "attempt"), inputs)
    events, template, seconds = Events(), checkpoint_template(spec), {}
    learner = Learner(spec, resolve_plan(spec, None, world, events), world)
    saver = Saver(spec, learner, template, events)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        started = clock()
        yield
        seconds[name] = clock() - started

    with timed("initialise"):
        learner.initialise_tables(events)
    with timed("save"):
        saver.save(Progress(step=1), wait=True)
    size = storage.size(spec.path("checkpoints"))
    with timed("upload"):
        upload(spec.path(checkpoint_name(1)))
    with timed("restore"):
        checkpoint = checkpoint_to_resume(spec, template, world, events)
        assert checkpoint is not None
        learner.load(checkpoint, with_state=True, events=events)
    for step in (2, 3):  # The first one allocates.
        with timed("hold"):
            saver.hold_best(Progress(step, best_step=step))
    saver.save_if_due(Progress(3), overdue=True)
    while saver.writing:
        time.sleep(0.01)
    with timed("index"):
        saver.commit()
    saver.finish(Progress(4, best_step=3))
    storage.remove(spec.folder)
    return seconds, size
