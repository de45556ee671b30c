"""Lists that are pooled by attention: from training to every export, and in warm starts."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

from clickmill.core.errors import Preempted, UserError
from clickmill.core.events import Events
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.stored_scores import SCORES_FILE
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.export.parity import TOLERANCES
from clickmill.modeling.export.stage import get_format
from clickmill.modeling.networks import MODELS
from clickmill.modeling.quantization.quantized_model import Precisions
from clickmill.modeling.training.learner import Learner
from clickmill.modeling.training.plan import resolve_plan
from clickmill.modeling.training.ranks.world import World
from clickmill.operations.recipes import load_recipe
from tests.modeling.export.test_formats import CUSTOM, export
from tests.modeling.training.kinks import compares_roundings
from tests.modeling.training.test_backends import forget_compiled_code
from tests.modeling.training.test_changing_columns import STILL, scores, starting_from
from tests.modeling.training.test_warm_start import rows_of
from tests.pipeline import weights

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
PLAIN = ('data.numbers=["age"]', 'data.categories=["tab", "item"]', "data.lists.tags=2")
SEEN = (*PLAIN, "data.lists={seen=8, tags=2}", 'features.shared_tables={seen="item"}')
ATTENTION = (*SEEN, "features.pooling.seen=attention")
#: The slots of the candidate, and of its list.
ITEM, LIST = 1, slice(2, 10)


def write_day(folder, day, rows=2500):
    """A click is likely if the item is of the same kind as the last of a list of any length."""
    random = np.random.default_rng(day)
    seen = [random.integers(24, size=count) for count in random.integers(11, size=rows)]
    item, age = random.integers(24, size=rows), random.random(rows)
    alike = np.array([len(s) and s[-1] % 3 == i % 3 for s, i in zip(seen, item, strict=True)])
    label, long = random.random((2, rows)) < [0.1 + 0.8 * alike, age]
    table = {"label": label, "long": long, "item": item, "seen": seen, "age": age}
    table |= {"tab": item % 2, "tags": random.integers(5, size=(rows, 2)).tolist()}
    folder.mkdir(exist_ok=True)
    pd.DataFrame(table | {"slot": random.integers(4, size=rows)}).to_parquet(
        folder / f"{day}.parquet"
    )
    return folder


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_day(tmp_path_factory.mktemp("attention"), 0)


def test_attention_finds_the_newest_item_where_a_sum_cannot(train, tmp_path):
    settings = ('data.keep_last=["seen"]', "train.batch_size=64")
    write_day(tmp_path, 0, 12_000)
    attending, summing = (train("1x1", *s, *settings, data=tmp_path) for s in (ATTENTION, SEEN))
    assert attending.result["test"]["auc"] > max(summing.result["test"]["auc"] + 0.1, 0.85)
    runs = attending, summing
    indexes = (Path(run.checkpoint.folder, "checkpoint.json").read_text() for run in runs)
    assert [json.loads(each)["format_version"] for each in indexes] == [3, 2]


@pytest.mark.parametrize(("sign", "averaged"), [(1, True), (-1, False)])
def test_rehearsals_are_averaged_only_if_the_attended_table_is_turned_alike(
    train, log, sign, averaged
):
    spec = train.spec("1x1", *ATTENTION, "train.rehearsals=2", data=log)
    world = World(0, 1, 1, 1, torch.device("cpu"))
    learner = Learner(spec, resolve_plan(spec, None, world, Events()), world)
    for part in learner.table_parts():
        part.weight.fill_(1)
        part.rehearsal_sum.fill_(3 * sign if part.table == "item" else 3)
    learner.average_tables()
    values = torch.cat([part.weight.flatten() for part in learner.table_parts()])
    assert values.unique().tolist() == [2 if averaged else 1]


def cases():
    every = ("pt2", "torchrec", "onnx")
    yield pytest.param("dcn", "int8", ("onnx",), id="dcn-int8-onnx")
    yield pytest.param("dcn", "int8", every, id="dcn-int8-every format", marks=pytest.mark.long)
    for kind in MODELS:
        if kind in ("fcn", "custom"):
            yield pytest.param(kind, "fp32", (), id=kind)
        yield pytest.param(kind, "fp32", every, id=f"{kind}-every format", marks=pytest.mark.long)
    yield pytest.param("dcn", "bf16", every[:2], id="dcn-bf16", marks=pytest.mark.long)


@pytest.mark.parametrize(("kind", "dense", "formats"), [*cases()])
def test_every_export_scores_as_training_did(train, log, tmp_path, kind, dense, formats):
    (tmp_path / "mine.py").write_text(CUSTOM)
    model = (
        f"model.import_path={tmp_path}/mine.py:Mine" if kind == "custom" else f"model.kind={kind}"
    )
    labels = () if kind == "fcn" else ('data.other_labels=["long"]',)
    run = train("1x1", *ATTENTION, *labels, "data.position=slot", model, data=log)
    rows, checkpoint = rows_of(run, "test"), run.checkpoint
    assert {0, 8} < {*(rows.ids[:, LIST] >= 0).sum(axis=1)}
    trained = load_file(run.spec.path(SCORES_FILE))["test"]
    assert scores_of(load_model(checkpoint))(rows.dense, rows.ids) == pytest.approx(
        trained, abs=1e-6
    )

    tables = ("fp32",) * 4 if dense == "fp32" else ("int4", "int8", "fp16", "int8")
    export(tmp_path, checkpoint, Precisions(tables, dense), "torchscript", *formats)
    for form in map(get_format, ("torchscript", *formats)):
        found = form.load(f"{tmp_path}/export/{form.file}")(rows.dense, rows.ids)
        assert found == pytest.approx(trained, abs=1e-5 if dense == "fp32" else 0.02)

    script = torch.jit.load(tmp_path / "export" / "model.pt")
    assert not [name for name in script.state_dict() if "position." in name]
    numbers, ids = torch.tensor(rows.dense), torch.tensor(rows.ids)
    for own in ([ITEM], [ITEM, 4, 11], [0], []):  # Slot 4 is one of the list's.
        for shared in (ids[ids[:, 9] >= 0][0], ids[ids[:, 2] < 0][0]):  # A full list, and none
            alike = shared.repeat(len(ids), 1)
            alike[:, own] = ids[:, own]
            ranked = script.rank(numbers, alike, torch.tensor(own, dtype=torch.int64))
            torch.testing.assert_close(
                ranked, script(numbers, alike), rtol=0, atol=TOLERANCES[dense][0]
            )


@pytest.mark.long
@compares_roundings
def test_compiled_attention_learns_the_same(train, log):
    settings = (*ATTENTION, "train.batch_size=256")
    expected = train("1x1", *settings, data=log)
    train.ranks("1x1").call(forget_compiled_code)
    found = train("1x1", *settings, "train.compile=always", data=log)
    assert found.result["compiled"]
    assert found.losses == pytest.approx(expected.losses, abs=1e-5)


def test_a_resumed_run_gives_the_same_bits(train, log, tmp_path):
    settings = (*ATTENTION, "data.position=slot", "train.batch_size=64", "train.precision=auto")
    with pytest.raises(Preempted):
        train("1x1", *settings, data=log, folder=tmp_path, stop_at=14)
    resumed = train("1x1", *settings, data=log, folder=tmp_path)
    assert resumed.result["resumed_from_step"] == 20
    whole = train("1x1", *settings, data=log)
    assert torch.equal(weights(resumed.checkpoint), weights(whole.checkpoint))


def test_a_warm_start_may_add_lengthen_and_drop_the_list(train, tmp_path):
    logs = write_day(tmp_path / "logs", 0)
    plain, attending = (train("1x1", *each, data=logs) for each in (PLAIN, ATTENTION))
    write_day(logs, 1)

    added = train("1x1", *ATTENTION, *STILL, starting_from(plain), data=logs)
    expected = scores(plain, train.spec("1x1", *PLAIN, data=logs))
    assert scores(added, added.spec) == pytest.approx(expected, abs=1e-6)

    longer = ("data.lists={tags=2, seen=10}", *STILL, starting_from(attending))
    lengthened = train("1x1", *ATTENTION, *longer, data=logs)
    expected = scores(attending, train.spec("1x1", *ATTENTION, data=logs))
    fitted = rows_of(lengthened, "test").ids[:, 12] < 0  # The ninth slot of the list
    found = scores(lengthened, lengthened.spec)
    assert found[fitted] == pytest.approx(expected[fitted], abs=1e-6)
    assert np.abs(found - expected).max() > 1e-3

    wider = ('data.categories=["tab", "item", "slot"]', *STILL, starting_from(attending))
    widened = train("1x1", *ATTENTION, *wider, data=logs)
    assert scores(widened, widened.spec) == pytest.approx(expected, abs=1e-6)

    dropped = train("1x1", *PLAIN, starting_from(attending), data=logs)
    assert dropped.spec.manifests.features.warm_start
    assert not dropped.checkpoint.dense("weights.attention.")

    with pytest.raises(UserError, match=r"another features\.pooling.*run once without"):
        train.spec("1x1", *SEEN, starting_from(attending), data=logs)


@pytest.mark.parametrize("shared", ["{}", '{seen="tags"}'])
def test_attention_without_a_candidate_is_refused(shared):
    with pytest.raises(UserError, match="gives 'seen' attention, which needs a candidate"):
        load_recipe(settings=[*ATTENTION[:4], ATTENTION[-1], f"features.shared_tables={shared}"])
