"""Statistics that the loss and the metrics need: base rates, mean weight and segment values."""

import numpy as np
import pyarrow as pa

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.schema.columns import Column
from clickmill.schema.rows import Rows
from clickmill.scorer.spelling import usual_spelling

_SAMPLE_ROWS = 2**20
#: A segment is one of a column's commonest values, with at least this share and these rows.
_MOST_SEGMENTS, _LEAST_SHARE, _FEWEST_ROWS = 20, 0.005, 100
_NO_VALUE = "(missing)"


def base_rates(train: RowSet, negative_weight: float, events: Events) -> tuple[list[float], float]:
    """Estimate each label's rate before any downsampling, and the rows' mean weight."""
    schema = train.shards.schema
    if not schema.weight and len(schema.labels) == 1:
        return [], 1.0
    rows = _sample(train)
    weights, rates = rows.weights(schema, negative_weight), []
    for name, labels in rows.by_label(schema).items():
        ones, zeros = (float(weights[labels == value].sum()) for value in (1, 0))
        if ones and zeros:
            rates.append(ones / (ones + zeros))
            continue
        problem = f"The label {name} is never {int(not ones)} in {len(rows):,} training rows"
        if schema.weight:
            problem += f" that have a weight in {schema.weight.name}"
        if name == schema.label or len(rows) == train.rows:
            raise UserError(
                f"{problem}, so there is nothing to learn. Check the data, or the recipe."
            )
        events.note("metrics", f"{problem}, which are a sample of {train.rows:,}.")
        rates.append(0.5 / len(rows) if zeros else 1 - 0.5 / len(rows))
    mean = rows.extras[schema.weight.stored].mean(dtype=np.float64) if schema.weight else 1
    return rates, float(mean)


def check_weights(val: RowSet) -> None:
    """Raise unless both classes have weight in validation, as the AUC needs them."""
    if weight := val.shards.schema.weight:
        rows = _sample(val)
        if len({*rows.labels[rows.extras[weight.stored] > 0].tolist()}) < 2:
            raise UserError(
                f"The validation rows need both clicks and other rows with a {weight.name} above "
                "0. Check that column, or give more data."
            )


def segment_values(splits: list[RowSet], events: Events) -> dict[str, dict[str, int]]:
    """By segment column, the name and id of each value that is frequent in these rows."""
    found: dict[str, dict[str, int]] = {}
    if not (columns := splits[0].shards.schema.segments):
        return found
    rows = Rows.concatenate([*map(_sample, splits)])
    for column in columns:
        ids, counts = np.unique(rows.extras[column.stored], return_counts=True)
        order = np.argsort(-counts, kind="stable")[:_MOST_SEGMENTS]
        frequent = ids[order[counts[order] >= max(_FEWEST_ROWS, _LEAST_SHARE * len(rows))]]
        if not len(frequent):
            events.note(
                "metrics",
                f"No value of the segment column {column.name} has {_FEWEST_ROWS} held-out rows "
                f"and {_LEAST_SHARE:.1%} of them, so it gets no metrics. Is it a data.group?",
            )
        found[column.name] = _named(splits, column, frequent.tolist())
    return found


def _sample(rows: RowSet) -> Rows:
    return Rows.concatenate([*rows.without_features().sample(_SAMPLE_ROWS).batches(2**15)])


def _named(splits: list[RowSet], column: Column, wanted: list[int]) -> dict[str, int]:
    """The wanted ids, each under the text that it was made from."""
    shards, names = splits[0].shards, {-1: _NO_VALUE}
    blocks = np.flatnonzero(sum(split.sample(_SAMPLE_ROWS).counts for split in splits))
    for block in blocks.tolist():
        if names.keys() >= {*wanted}:
            break
        batch = shards.read(block)
        ids = batch[column.stored].fill_null(-1).to_numpy()
        for each in {*wanted} & {*ids.tolist()} - names.keys():
            text = batch[column.stored_text][int(np.argmax(ids == each))].as_py().strip()
            names[each] = usual_spelling(pa.array([text], pa.large_string()))[0][0].as_py()
    return {names[each]: each for each in wanted}
