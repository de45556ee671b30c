"""Running the stages for real, without Prefect and MLflow."""

from types import SimpleNamespace

from clickmill.core.events import Events
from clickmill.core.stage_names import STAGES
from clickmill.data.sources.discovery import find_sources
from clickmill.operations.recipes import load_recipe
from clickmill.storage.event_log import EventReader
from clickmill.storage.store import Store
from components.execution import execute


def run_stages(root, data, *settings, until="export", listener=lambda event: None):
    paths = [str(path) for path in (data if isinstance(data, list) else [data])]
    recipe = load_recipe(None, paths, settings)
    store = Store(str(root))
    sources = find_sources(recipe.data, store.root, past=recipe.columns.past)
    outputs = {}
    for stage in STAGES:
        outputs[stage] = execute(store, stage, recipe, sources, outputs, listener)
        if stage == until:
            break
    return outputs


def hearing(said):
    """Events that add the message of each finding to the list."""
    return Events(lambda event: said.extend([event["message"]] if "finding" in event else []))


def stops(review):
    return "\n".join(finding.message for finding in review.findings if finding.effect == "stop")


def losses(folder):
    """The loss of each step, from 1. Where a step was trained twice, the later one counts."""
    by_step = {}
    for event in EventReader(str(folder)).poll():
        if event["kind"] == "losses":
            first = event["step"] - len(event["values"]) + 1
            by_step |= dict(enumerate(event["values"], first))
    return by_step


def messages(folder):
    return [e["message"] for e in EventReader(str(folder)).poll() if e["kind"] == "log"]


def weights(checkpoint):
    """A checkpoint's tables and dense weights as one vector, whatever sharding wrote them."""
    import torch

    dense = [tensor for _, tensor in sorted(checkpoint.dense("weights.").items())]
    tables = table_blocks(checkpoint)
    return torch.cat([tensor.flatten() for tensor in (*tables, *dense)])


def table_blocks(checkpoint):
    """All tables' weights in order, a block of rows at a time."""
    return [checkpoint.read_block(*block).weight for block in checkpoint.blocks()]


def measure(score, batches):
    from clickmill.modeling.evaluation.measuring import LabelledRows

    return LabelledRows(lambda: batches).measure(score, Events(), "")


def overall(metrics):
    """Metrics without the slices of unseen ids, in whose few rows rounding moves an AUC."""
    return {key: value for key, value in metrics.items() if key != "unseen"}


def checkpoint_of(output):
    from clickmill.modeling.checkpoints.tensors import Checkpoint

    return Checkpoint.open(f"{output.path}/{output.manifest['checkpoint']}")


def each_batch(rounds):
    """The sampler's steps one by one."""
    for steps in rounds:
        for n, (real, total) in enumerate(zip(steps.real, steps.real_on_all_ranks, strict=True)):
            yield SimpleNamespace(
                rows=steps.part(n, n + 1).rows, real=real, real_on_all_ranks=total
            )
