"""A generated log with two lists, one of which shares the items' table, and a second label."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet

COLUMNS = (
    *("data.label=clicked", 'data.numbers=["price"]', 'data.categories=["user", "item"]'),
    *("data.lists={seen=6, tags=3}", "features.shared_tables.seen=item"),
    "features.pooling.seen=mean",
)


def write_histories(path, rows, seed=0):
    """Lists may be empty, too long, or repeat an id. A click is likely with the tag 0."""
    random = np.random.default_rng(seed)

    def lists(longest, ids):
        return [random.zipf(1.3, size) % ids for size in random.integers(0, longest + 1, rows)]

    item, price, tags = random.zipf(1.2, rows) % 3000, random.random(rows), lists(4, 5)
    chance = 0.05 + 0.5 * np.array([0 in each for each in tags]) + 0.2 * price + 0.2 * (item % 2)
    labels = {"clicked": random.random(rows) < chance, "liked": random.random(rows) < price / 3}
    features = {"price": price, "user": random.integers(0, 200, rows), "item": item}
    columns = {name: values.astype(int) for name, values in labels.items()} | features
    pyarrow.parquet.write_table(pa.table(columns | {"seen": lists(8, 3000), "tags": tags}), path)
    return path
