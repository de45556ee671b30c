"""The train stage, as each rank runs it: plan, build, restore, loop, and describe the result."""

from clickmill import storage
from clickmill.core.events import Events
from clickmill.formats.manifests import TrainManifest
from clickmill.metrics.evidence import shortage
from clickmill.modeling.checkpoints.index import is_checkpoint
from clickmill.modeling.networks.position import describe_biases
from clickmill.modeling.training.batches import Targets, training_batches
from clickmill.modeling.training.checkpointing.restoring import checkpoint_to_resume, restore
from clickmill.modeling.training.checkpointing.resuming import checkpoint_name, checkpoint_template
from clickmill.modeling.training.checkpointing.saving import Saver
from clickmill.modeling.training.learner import Learner
from clickmill.modeling.training.loop import PROFILE_FOLDER, Loop, Losses, Reporter, profiled
from clickmill.modeling.training.mllog import MLLog
from clickmill.modeling.training.plan import TrainingPlan, resolve_plan
from clickmill.modeling.training.ranks.gpu_faults import report_transport
from clickmill.modeling.training.ranks.world import World, set_cuda_arithmetic
from clickmill.modeling.training.validation import Validator
from clickmill.storage.store import Spec


def run(spec: Spec, events: Events, world: World) -> TrainManifest:
    """Train to the end, resuming from the attempt's newest checkpoint if it has one."""
    config, template = spec.recipe.train, checkpoint_template(spec)
    resumed = checkpoint_to_resume(spec, template, world, events)
    plan = resolve_plan(spec, resumed.index if resumed else None, world, events)
    if world.cuda:
        set_cuda_arithmetic(config)
    _announce_plan(plan, world, events)

    # Start the reader first, so that it prefetches while the model is built.
    first = resumed.index.progress["step"] if resumed else 0
    batches = training_batches(plan.sampler, first, plan.steps, world, Targets.of(spec))
    mllog = MLLog(spec, plan, world.rank)
    learner = Learner(spec, plan, world)
    start = restore(spec, learner, resumed, events)
    saver = Saver(spec, learner, template, events)
    # A checkpoint resumed from another folder may end up as the result, so save a copy here.
    (missing,) = world.any(not is_checkpoint(spec.path(checkpoint_name(start.step))))
    if start.step and missing:
        saver.save(start, wait=True)

    reporter = Reporter(events, plan, start.step)
    validator = Validator(spec, learner, events)
    mllog.run_started(start.step)
    with profiled(spec, world, plan.steps - start.step) as after_step:
        loop = Loop(plan, learner, validator, saver, reporter, events, mllog, Losses(world))
        end = loop.run(start, batches, after_step)
    mllog.run_stopped(end.step)
    if end.stopped:
        events.info(f"Stopped at step {end.step:,} of {plan.steps:,}: {end.stopped}.")

    result_step = end.result_step(config)
    checkpoint = checkpoint_name(result_step)
    world.barrier()
    if result_step != end.step:
        events.info(f"The result is the best checkpoint, of step {result_step:,}.")
    if config.compact_checkpoint:
        checkpoint = saver.compact(checkpoint)
        world.barrier()
    manifest = TrainManifest(
        checkpoint=checkpoint,
        steps=end.step,
        result_step=result_step,
        stopped=end.stopped,
        val_auc=end.last_auc if result_step == end.step else end.best_auc,
        resumed_from_step=start.step,
        batch_size=plan.batch_size,
        rehearsals=plan.rehearsals,
        world_size=world.size,
        device=world.device.type,
        backend="none" if plan.backend == "local" else world.backend,
        precision=plan.precision,
        compiled=plan.compiled,
        tables=plan.backend,
        plan=learner.sharding.tables,
        rows_trained=plan.sampler.rows_before(end.step) - plan.sampler.rows_before(start.step),
        train_seconds=reporter.seconds,
        data_wait_seconds=reporter.waited,
        profile=PROFILE_FOLDER if storage.exists(spec.path(PROFILE_FOLDER)) else None,
    )
    if validator.has_rows:
        manifest = validator.measure_result(manifest)
    labels = spec.manifests.features.schema.labels
    for label, biases in zip(labels, learner.position_biases(), strict=False):
        events.info(describe_biases(biases.numpy(), label))
    would_choose = plan.stored.best_within_epochs or (config.keep_best and config.epochs > 1)
    if would_choose and manifest.val and (why := shortage(manifest.val)):
        events.info(
            f"The validation rows cannot choose a checkpoint or stop training ({why}), so the "
            "result is the last step."
        )
    return manifest


def _announce_plan(plan: TrainingPlan, world: World, events: Events) -> None:
    how = f"{plan.precision}, compiled" if plan.compiled else plan.precision
    held = "in plain torch" if plan.backend == "local" else f"over {world.backend} with TorchRec"
    events.info(
        f"Training on {world.size} {world.device.type.upper()} rank(s) {held}, in {how}: "
        f"{plan.steps:,} steps of {plan.batch_size:,} rows."
    )
    events.emit("plan", steps=plan.steps, rehearsal_steps=plan.rehearsal_steps)
    if world.cuda and world.size > 1:
        report_transport(world.nccl_log, world.gather, events)
    if plan.rehearsals:
        events.info(
            f"The first {plan.rehearsal_steps:,} steps are {plan.rehearsals} rehearsal(s), after "
            "each of which the tables start afresh (train.rehearsals)."
        )
