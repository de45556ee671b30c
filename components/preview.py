"""``clickmill run --dry-run``: what would be sent to the scheduler."""

from clickmill import storage
from clickmill.recipe import Recipe
from clickmill.spec import Spec
from clickmill.stages import STAGES
from components.app import stage_app
from components.preflight import check_launch
from components.schedulers import Job, scheduler_for


def preview_jobs(recipe: Recipe, store: str, until: str = "export") -> dict[str, str]:
    """Each job's script or manifest, by stage. This reads no data and contacts no scheduler.

    A stage's key and attempt depend on the data, so the paths have KEY and ATTEMPT in their place.
    """
    check_launch(recipe, store)
    previews = {}
    for stage in STAGES:
        if stage in ("train", *recipe.launch.jobs):
            spec = Spec(stage, recipe, store, storage.join(store, stage, "KEY", "ATTEMPT"))
            launch = recipe.launch.for_stage(stage)
            job = Job(f"clickmill-{stage}-dry-run", launch, spec.path("jobs", "1"))
            previews[stage] = scheduler_for(job).preview(stage_app(spec, job.folder)).rstrip("\n")
        if stage == until:
            break
    return previews
