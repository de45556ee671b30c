"""Parsing a run's log and side tables, and joining them."""

from dataclasses import replace
from itertools import groupby

from clickmill.core.events import Events
from clickmill.core.findings import Finding, Stopped
from clickmill.data.files.partitions import values_named
from clickmill.data.joins.added import LogFile, with_side
from clickmill.data.joins.planning import Join, JoinPlan, plan_joins
from clickmill.data.joins.settling import settled
from clickmill.data.joins.sides import Side, prepare_side
from clickmill.data.shards.preprocess import (
    FileShards,
    list_shards,
    none_kept,
    parse_without_outliers,
)
from clickmill.formats.manifests import PreprocessManifest
from clickmill.schema.columns import Schema
from clickmill.storage.store import Output, Spec


def joined_rows(spec: Spec, schema: Schema, events: Events) -> PreprocessManifest:
    """Shards with every column of ``schema.to_read()``. The manifest has ``schema`` itself."""
    plan = plan_joins(spec, schema, events)
    # The side tables come first: they are smaller, so their faults show sooner.
    sides = [prepare_side(spec, join, events) for join in plan.joins]
    parsed, others = _parse_log(spec, plan, events), [f for side in sides for f in side.parsed]
    listed = list_shards(spec, plan.log, parsed, events, others)
    joined = tuple(join.joined for join in plan.joins)
    listed = replace(listed, schema=replace(schema, clock=listed.schema.clock, joined=joined))
    if sides:
        listed = _with_sides(spec, plan, sides, listed, events)
    if spec.recipe.data.where:
        rows = sum(file.rows for file in listed.files if file.role != "past")
        events.info(f"data.where drops {listed.dropped:,} of {rows + listed.dropped:,} rows.")
    return listed


def _parse_log(spec: Spec, plan: JoinPlan, events: Events) -> list[FileShards]:
    columns = [plan.config.label, *plan.log.names]
    sources = (source for source in spec.sources if source.role != "join")
    own = tuple(replace(each, values=values_named(each.path, columns)) for each in sources)
    recipe = spec.recipe.model_copy(update={"data": plan.config})
    return parse_without_outliers(replace(spec, recipe=recipe, sources=own), plan.log, events)


def _with_sides(
    spec: Spec, plan: JoinPlan, sides: list[Side], listed: PreprocessManifest, events: Events
) -> PreprocessManifest:
    by_file = groupby(listed.shards, key=lambda shard: shard.digest)
    logs = [LogFile(file, [*own]) for file, (_, own) in zip(listed.files, by_file, strict=True)]
    for_past, matched = _needed_by_past(listed.schema, plan), {}
    for side in sides:
        logs = with_side(spec, plan.whole, side, for_past, logs, events)
        matched[side.join.name] = _share_matched(side.join, logs, events)
    before, logs = logs, settled(spec, plan, logs)
    pairs = zip(before, logs, strict=True)
    dropped = sum(old.file.rows - new.file.rows for old, new in pairs if new.file.role != "past")
    outputs = [output for log in logs for output in log.uses] + [side.check for side in sides]
    outputs += (output for side in sides for _, output, _ in side.parsed)
    files = [log.file for log in logs if log.file.rows]
    roles = {"past", *(file.role for file in files)}
    if emptied := [log.file.path for log in logs if log.file.role not in roles]:
        raise none_kept(emptied[0], spec.recipe.data)
    return replace(
        listed,
        rows=sum(file.rows for file in files),
        clicks=sum(file.clicks for file in files),
        files=files,
        shards=[shard for log in logs for shard in log.shards],
        uses=_ids_by_kind(outputs),
        matched=matched,
        sides=[side.rows.table for side in sides],
        dropped=listed.dropped + dropped,
    )


def _needed_by_past(schema: Schema, plan: JoinPlan) -> set[str]:
    """The shards' columns that histories read, or that decide on which rows and values."""
    if not (past := schema.past):
        return set()
    whole = plan.whole
    needed = {whole.label, *([whole.weight.stored] if whole.weight else [])}
    needed |= {*map(whole.key_column, (*past.keys, *(each.of for each in past.histories)))}
    needed |= {each.stored for each in (*past.conditions, *plan.filters)}
    for join in reversed(plan.joins):
        if any(column.stored in needed for column in join.columns):
            needed |= {*map(whole.key_column, join.settings.on)}
    return needed


def _share_matched(join: Join, logs: list[LogFile], events: Events) -> float:
    """Report the share of the run's rows that have a match. If none has, the run stops."""
    files = (log.file for log in logs if log.file.role != "past")
    days = [day for file in files for day in file.matches[join.name].values()]
    rows, matched = (sum(counts) for counts in zip(*days, strict=True))
    if not matched:
        keys, time = " and ".join(join.settings.on), join.settings.time
        remedy = f"Check that both spell the values of {keys} alike"
        remedy += f", and that its {time} is before the events." if time else "."
        evidence = f"No row of the log has a match in {join.settings.paths[0]}."
        raise Stopped(Finding("matches", "stop", evidence, remedy))
    events.info(f"{matched:,} of {rows:,} rows ({matched / rows:.1%}) have a match in {join.name}.")
    return matched / rows


def _ids_by_kind(outputs: list[Output]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for output in outputs:
        found.setdefault(output.stage, set()).add(output.id)
    return {kind: sorted(ids) for kind, ids in found.items()}
