"""Both back ends learn lists, attention, positions, labels and weights as plain PyTorch does."""

import pytest

from tests import feed
from tests.modeling.training.kinks import compares_roundings, relu
from tests.modeling.training.plain_torch import plain_losses
from tests.modeling.training.test_sharding import SGD, everywhere

LISTS = (
    *("data.label=click", 'data.numbers=["age"]', 'data.categories=["item", "tab"]'),
    "data.lists={seen=4, skipped=3, tags=5}",
    'features.shared_tables={seen="item", skipped="item"}',
    'features.pooling={seen="mean", skipped="sqrt"}',
)
LABELS = (feed.LABELS, "data.weight=w", "train.label_weights.bought=2.5")
ATTENTION = ('features.pooling={seen="attention", skipped="attention"}', "data.position=slot")
BACKENDS = {
    "local": ("1x1", "one thread", "train.tables=local"),
    "local as on a gpu": ("1x1", "gpu", "train.tables=local"),
    "torchrec": ("1x2", "one thread", everywhere("row_wise")),
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Lists may be empty, too long, or repeat an id. ``bought`` is missing without a click."""
    frame = feed.feed(5000)
    frame["skipped"], frame["tags"] = (feed.feed(5000, seed).seen for seed in (1, 2))
    frame["slot"] = (frame.user % 7 + 3 * (1 - frame.click)).where(frame.age > 0.1)
    frame.to_parquet(path := tmp_path_factory.mktemp("lists") / "log.parquet")
    return path


@compares_roundings
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("optimizer", [(), SGD], ids=["adagrad", "sgd"])
def test_lists_labels_and_weights_match_plain_torch(train, log, backend, optimizer):
    shape, step, tables = BACKENDS[backend]
    run = train(shape, *LISTS, *LABELS, *optimizer, tables, data=log, step=step)
    assert run.result["tables"] == backend.split()[0]
    inputs = run.spec.inputs
    plain = plain_losses(inputs["preprocess"], inputs["features"], run.spec.recipe, relu)
    assert len(plain) == 8
    # With SGD, the wrong pooling for one list moves a loss by only 6e-6.
    assert run.losses == pytest.approx(plain, abs=2e-6)


FSDP = ("train.dense_sharding=fsdp", "train.tensor_parallel=2")
LAYOUTS = [
    *(pytest.param(*each, (), id=name) for name, each in BACKENDS.items()),
    pytest.param("1x2", "one thread", everywhere("table_wise"), (*FSDP, *SGD), id="tensor"),
    *(
        pytest.param(shape, "one thread", everywhere(kind), more, id=kind, marks=pytest.mark.long)
        for shape, kind, more in [
            ("1x2", "column_wise", SGD),
            ("1x2", "data_parallel", ()),
            ("1x3", "table_wise", ()),
            ("2x2", "table_row_wise", FSDP),
        ]
    ),
]


@compares_roundings
@pytest.mark.parametrize(("shape", "step", "tables", "more"), LAYOUTS)
def test_attention_and_positions_match_plain_torch(train, log, shape, step, tables, more):
    run = train(shape, *LISTS, *LABELS, *ATTENTION, tables, *more, data=log, step=step)
    inputs = run.spec.inputs
    plain = plain_losses(inputs["preprocess"], inputs["features"], run.spec.recipe, relu)
    assert len(plain) == 8
    assert run.losses == pytest.approx(plain, abs=2e-6)
