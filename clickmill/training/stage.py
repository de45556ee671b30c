"""The train stage, as each rank runs it."""

import ctypes
import signal
import threading
from typing import Any

import torch

from clickmill import storage
from clickmill.checkpoints.index import TRAINING_VERSION, Index, is_checkpoint, training_settings
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.dataset.sampler import Sampler
from clickmill.dataset.splits import SAMPLED, RowSet
from clickmill.features import ENCODER_FILE
from clickmill.features.encoder import load_encoder
from clickmill.models.predictor import Network
from clickmill.storage.spec import Spec
from clickmill.training.learner import Learner
from clickmill.training.loop import PROFILE_FOLDER, Loop, Reporter, make_room, profiled
from clickmill.training.mllog import MLLog
from clickmill.training.plan import Schedule, choose_compile, rehearsals_and_batch_size
from clickmill.training.restoring import check_starting_points, restore, warm_checkpoint
from clickmill.training.saving import Saver, checkpoint_name
from clickmill.training.sharding import ShardingReport, make_sharding
from clickmill.training.table_update import spin_unless_crowded
from clickmill.training.world import World, has_bf16

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def run(spec: Spec, events: Events, world: World) -> dict[str, Any]:
    config, data = spec.recipe.train, (spec.inputs["preprocess"], spec.inputs["features"])
    keep_freed_memory()
    spin_unless_crowded()
    template = checkpoint_template(spec)
    check_starting_points(spec, template)
    rows = RowSet.open(*data, SAMPLED)
    features = spec.manifest("features")
    # A warm start learns from fewer rows, but in batches as large as a fresh start would.
    in_window = features["window"]["rows"] * rows.rows // features["rows"]["train"]
    values = sum(features["tables"].values()) * spec.recipe.model.embedding_dim
    rehearsals, batch_size = rehearsals_and_batch_size(config, in_window, values)
    if features["warm_start"]:
        rehearsals = 0  # They would throw its tables away.
    order = Sampler.of(rows, batch_size, spec.recipe)
    schedule = Schedule(config, order.steps_per_epoch, rehearsals)
    steps = schedule.steps
    precision = _choose_precision(config.precision, world, events)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if config.tf32 else "ieee"
    compiled = choose_compile(config, steps, order.batch_size, world, events)
    events.info(
        f"Training on {world.size} {world.device.type.upper()} rank(s) over {world.backend}, in "
        f"{precision}{', compiled' * compiled}: {steps:,} steps of {order.batch_size:,} rows."
    )
    if rehearsals:
        events.info(
            f"The first {schedule.rehearsed:,} steps are {rehearsals} rehearsal(s), after each of "
            "which the tables start afresh (train.rehearsals)."
        )

    mllog = MLLog(spec, order, world.rank)
    learner, plan = build_learner(spec, world, order.batch_size, precision, compiled)
    make_room(learner, schedule)
    start = restore(spec, learner, template, events)
    if start.step >= schedule.first_epoch_end:
        learner.rehearsal_sums.clear()
    saver = Saver(spec, learner, template, events)
    # A checkpoint from elsewhere may turn out to be the result, so the attempt needs its own.
    (lacking,) = world.any(not is_checkpoint(spec.path(checkpoint_name(start.step))))
    if start.step and lacking:
        saver.save(start, wait=True)
    reporter = Reporter(events, schedule, order, start.step)
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    val = RowSet.open(*data, "val")
    loop = Loop(learner, order, schedule, val, saver, reporter, events, mllog, stopping)
    mllog.run_started(start.step, steps)
    with profiled(spec, world, steps - start.step) as after_step:
        end = loop.run(start, after_step)
    mllog.run_stopped(end.step)
    if end.stopped:
        events.info(f"Stopped at step {end.step:,} of {steps:,}: {end.stopped}.")

    result_step = end.result_step(config)
    checkpoint = checkpoint_name(result_step)
    world.barrier()
    if result_step != end.step:
        events.info(f"The result is the best checkpoint, of step {result_step:,}.")
    return {
        "checkpoint": saver.compact(checkpoint) if config.compact_checkpoint else checkpoint,
        "steps": end.step,
        "result_step": result_step,
        "stopped": end.stopped,
        "val_auc": end.last_auc if result_step == end.step else end.best_auc,
        "resumed_from_step": start.step,
        "batch_size": order.batch_size,
        "rehearsals": rehearsals,
        "world_size": world.size,
        "device": world.device.type,
        "backend": world.backend,
        "precision": precision,
        "compiled": compiled,
        "plan": plan.tables,
        "rows_trained": order.rows_before(end.step) - order.rows_before(start.step),
        "train_seconds": reporter.seconds,
        "data_wait_seconds": reporter.waited,
        "profile": PROFILE_FOLDER if storage.exists(spec.path(PROFILE_FOLDER)) else None,
    }


def build_learner(
    spec: Spec, world: World, batch_size: int, precision: str, compiled: bool = False
) -> tuple[Learner, ShardingReport]:
    """The sharded model. Its tables still have to be initialised or loaded."""
    train = spec.recipe.train.model_copy(update={"batch_size": batch_size})
    recipe, features = spec.recipe.model_copy(update={"train": train}), spec.manifest("features")
    tables, numbers = features["tables"], len(features["schema"]["numbers"])
    # Nodes can differ in memory, so all follow the first rank's plan.
    planned = None
    if world.rank == 0:
        planned = make_sharding(recipe, tables, numbers, batch_size, world.device.type)
    planned = world.gather(planned)[0]
    assert planned is not None
    torch.manual_seed(recipe.seed)
    clicks, rows = features["window"]["clicks"], features["window"]["rows"]
    click_rate = clicks / (clicks + (rows - clicks) / recipe.data.logged_negatives)
    network = Network(recipe.model, numbers, len(tables), click_rate)
    encoder = load_encoder(spec.inputs["features"])
    learner = Learner(
        recipe, world, encoder, network, tables, planned[0], precision == "bf16", compiled
    )
    return learner, planned[1]


def checkpoint_template(spec: Spec) -> Index:
    """What all checkpoints of this training have in common."""
    # How the result is stored does not change what is learnt on the way.
    train = spec.recipe.train.model_copy(update={"compact_checkpoint": False})
    recipe, features = spec.recipe.model_copy(update={"train": train}), spec.manifest("features")
    sections = {
        name: getattr(recipe, name).keyed() for name in ("data", "features", "model", "train")
    }
    learnt = [each for each in spec.sources if each.digest in features["trained_on"]["ranges"]]
    parent = warm_checkpoint(spec)
    inherited = parent.index.sources if parent else {}
    return Index(
        training=fingerprint([TRAINING_VERSION, features["content"], training_settings(recipe)]),
        recipe={"seed": recipe.seed, **sections},
        schema=features["schema"],
        tables=features["tables"],
        trained_on=features["trained_on"],
        sources=inherited | {each.path: each.digest for each in learnt},
        progress={},
        files={ENCODER_FILE: features["encoder_checksum"]},
        chunks=(),
    )


def _choose_precision(wanted: str, world: World, events: Events) -> str:
    (lacking,) = world.any(not has_bf16(world.device.type))
    if wanted == "bf16" and lacking:
        events.warn("This hardware only emulates bf16, which is slower than fp32.")
    return ("fp32" if lacking else "bf16") if wanted == "auto" else wanted


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step would fault them in anew.

    Blocks above 32 MB, such as a checkpoint's chunks, still go back at once.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
