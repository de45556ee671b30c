"""Each setting is changed in turn: whatever changes the weights changes the resume's fingerprint.

The logs hide changes from the encoder as far as they can. Ids are hashed, whole days are held
out, and the two dense columns hold the same values in another order.
"""

import itertools
import zipfile
from contextlib import chdir
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from clickmill.config.recipe import Recipe
from clickmill.core.events import Events
from clickmill.core.stage_names import STAGES
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.training.checkpointing.resuming import (
    checkpoint_name,
    checkpoint_template,
    resume_differences,
)
from clickmill.operations.recipes import load_recipe
from clickmill.operations.stages import stage_function, stage_key
from clickmill.storage.store import Output, Spec
from tests.modeling.training import ranks
from tests.pipeline import run_stages, weights

ROWS = 200
DAYS = [f"2030-02-0{day}" for day in range(1, 6)]
BASE = (
    *("data.paths=logs", "data.label=click", "data.val_days=1", "data.test_days=1"),
    *('data.numbers=["price"]', 'data.categories=["user", "item"]', "data.lists={seen=2, tags=2}"),
    *("features.ids=hash", "features.hash_rows=64", "features.number_buckets=4"),
    *("model.embedding_dim=8", "model.bottom_layers=[8]", "model.top_layers=[8, 8]"),
    *("train.batch_size=50", "train.precision=fp32", "launch.device=cpu"),
)

# What a change is made on top of, where the base recipe would not feel it.
FRACTIONS = ("data.val_days=", "data.test_days=")
TIMED = ("data.time=at",)
HOURS = (*TIMED, 'features.calendar=["hour"]')
RATED = ("data.label=stars", "data.positive=>= 4")
WEIGHTED = ("data.weight=dwell",)
VOCABULARY = ("features.ids=vocabulary",)
SINGLE_IDS = ("data.lists={}", "features.multi_hot_sizes=[2, 3]")
WARM = (*VOCABULARY, "train.warm_start=parent")
CRITEO = (*FRACTIONS, "data.paths=criteo", "data.label=label", "data.numbers=[]")
CRITEO += ("data.categories=[]", "data.lists={}")
CUSTOM = ("model.import_path=own.py:First",)
JOINED = ("data.joins=[{paths='sides/a.csv', on=['item']}]", 'data.numbers=["price", "size"]')
PAST = (*TIMED, "features.histories.before={of='item', by='user', last=3}")
RATES = (*TIMED, 'features.click_rates=["user"]')
DECAY = ("train.decay_start=2", "train.decay_steps=8")
TWO_RANKS = ("launch.procs_per_node=2",)
FSDP = (*TWO_RANKS, "train.dense_sharding=fsdp")
TRANSFORMER = ("model.kind=transformer",)
PROJECTION = ("model.kind=dlrm_projection",)

OWN_MODELS = """
from torch import nn

class First(nn.Module):
    def __init__(self, config, dense_width, tables):
        super().__init__()
        self.out = nn.Linear(dense_width, 1)

    def forward(self, dense, embeddings):
        return self.out(dense).squeeze(1) + embeddings.sum((1, 2))

class Second(First):
    pass
"""


def one_file(name, *settings):
    return (*FRACTIONS, f"data.paths={name}", *settings)


def column_names(*ids):
    return f"data.column_names={['click', 'price', *ids, 'seen', 'tags']}"


def code(text):
    return f"model.source_code='''{text}'''"


NO_HEADER = one_file("bare.tsv", "data.separator=tab", column_names("user", "item"))


@dataclass(frozen=True)
class Change:
    """Another value for a setting. ``KEY=`` gives a setting its default."""

    setting: str
    on_top_of: tuple[str, ...] = ()
    #: Settings that are only valid if they change along with it.
    along_with: tuple[str, ...] = ()
    #: How far a weight may move, for a change that a resume must accept.
    within: float = 0
    marks: tuple = ()

    @property
    def key(self):
        return self.setting.partition("=")[0]


#: A resume must refuse these.
REFUSED = [
    Change("seed=1"),
    Change("data.paths=logs/*0[2-5].csv"),
    Change("data.paths=parts/site=b", one_file("parts/site=a", 'data.categories=["site"]')),
    Change("data.val_paths=logs/*01.csv", FRACTIONS),
    Change("data.test_paths=logs/*01.csv", FRACTIONS),
    Change('data.exclude=["*02.csv"]'),
    Change("data.last_days=4"),
    Change("data.format=torchrec", CRITEO, along_with=("data.paths=arrays",)),
    Change("data.label=bought"),
    Change("data.label=bought", (*CRITEO, "data.paths=criteo.csv")),
    Change("data.positive=>= 3", RATED),
    Change("data.positive=[0]"),
    Change('data.other_labels=["liked"]', ('data.other_labels=["bought"]',)),
    Change("data.weight=stars", WEIGHTED),
    Change('data.numbers=["age"]'),
    Change('data.categories=["user", "city"]'),
    Change('data.categories=["item", "user"]'),
    Change("data.lists={seen=3, tags=2}"),
    Change("data.lists={tags=2, seen=2}"),
    Change('data.keep_last=["seen"]'),
    Change("data.vectors={look=2}"),
    Change("data.position=stars", ("data.position=dwell",)),
    Change("data.where={stars='!= 3'}"),
    Change("data.joins=[{paths='sides/b.csv', on=['item']}]", JOINED),
    Change("data.joins.0.fill={size=2}", JOINED),
    Change("features.histories={before={of='item', by='city', last=3}}", PAST),
    Change("features.histories.before.fresh=true", PAST),
    Change('features.click_rates=["city"]', RATES),
    Change("data.id_rule=criteo"),
    Change("data.time=shown", HOURS),
    Change(
        "data.time_format=%Y-%m-%d %M:%H",
        (*HOURS, "data.time=text", "data.time_format=%Y-%m-%d %H:%M"),
    ),
    Change("data.timezone=Europe/Berlin", HOURS),
    Change("data.label_delay_hours=24"),
    Change("data.label_delay_hours=2", TIMED),
    Change("data.as_of=2030-02-05"),
    Change("data.as_of=2030-02-05T12:00", TIMED),
    Change("data.split=random", FRACTIONS),
    Change("data.val_fraction=0.2", FRACTIONS),
    Change("data.test_fraction=0.2", FRACTIONS),
    Change("data.val_days=2"),
    Change("data.test_days=2"),
    Change("data.max_val_rows=100"),
    Change("data.max_test_rows=100"),
    Change("data.logged_negatives=0.5"),
    Change("data.separator=;", one_file("two_tables.csv", "data.separator=,")),
    Change("data.list_separator=^", one_file("two_marks.csv")),
    Change("data.quoted=false", one_file("quoted.csv")),
    Change("data.decimal=,", one_file("two_decimals.tsv", *WEIGHTED, f"data.max_bad_rows={ROWS}")),
    Change(
        "data.thousands=.",
        one_file("points.csv", "data.decimal=.", "data.thousands=none"),
        ("data.decimal=,",),
    ),
    Change("data.escapes=true", one_file("escaped.csv", "data.escapes=false")),
    Change("data.encoding=cp1251", one_file("accents.csv", "data.encoding=cp1252")),
    Change("data.skip_lines=1", NO_HEADER),
    Change(column_names("item", "user"), NO_HEADER),
    Change("data.member=b.csv", one_file("both.zip", "data.member=a.csv")),
    Change("features.ids=vocabulary"),
    Change("features.min_count=30", VOCABULARY),
    Change("features.max_ids=5", VOCABULARY),
    Change("features.max_ids_by_column={user=5}", VOCABULARY),
    Change("features.drop_stale_ids=true", (*WARM, "data.last_days=3")),
    Change("features.hash_rows=32"),
    Change("features.hash_rows_by_column={user=32}"),
    Change("features.number_buckets=8"),
    Change("features.bucket_edges=log_squared", ("features.number_buckets=256",)),
    Change('features.calendar=["weekday"]', HOURS),
    Change('features.shared_tables={seen="item"}'),
    Change('features.shared_tables={user="item"}', ('features.shared_tables={item="user"}',)),
    Change('features.pooling={seen="mean"}'),
    Change("features.multi_hot_sizes=[3, 2]", SINGLE_IDS),
    Change("features.multi_hot_distribution=pareto", SINGLE_IDS),
    Change("model.kind=dlrm"),
    Change("model.embedding_dim=4"),
    Change("model.bottom_layers=[4]"),
    Change("model.top_layers=[4]"),
    Change("model.cross_layers=1"),
    Change("model.cross_rank=4"),
    Change("model.projection_layers_1=[16]", PROJECTION),
    Change("model.projection_layers_2=[16]", PROJECTION),
    Change("model.transformer_layers=1", TRANSFORMER),
    Change("model.transformer_width=16", TRANSFORMER),
    Change("model.experts=2", ("model.kind=mmoe",)),
    Change("model.dropout=0.5"),
    Change("model.import_path=own.py:Second", CUSTOM),
    Change("model.params={depth=2}", CUSTOM),
    Change(
        code(OWN_MODELS.replace("+", "-")), ("model.import_path=gone.py:First", code(OWN_MODELS))
    ),
    Change("train.epochs=2"),
    Change("train.rehearsals=1"),
    Change("train.batch_size=60"),
    Change("train.max_steps_per_epoch=3"),
    Change("train.drop_last=true", ("train.batch_size=70",)),
    Change("train.shuffle=false"),
    Change("train.micro_batches=2"),
    Change("train.precision=bf16"),
    Change("train.table_optimizer=sgd"),
    Change("train.table_lr=0.1"),
    Change("train.table_damping=0"),
    Change("train.dense_optimizer=sgd"),
    Change("train.dense_lr=0.01"),
    Change("train.epsilon=0.01"),
    Change("train.embedding_l2=0.1"),
    Change("train.warmup_fraction=0.5"),
    Change("train.decay_fraction=0.5"),
    Change("train.warmup_steps=5"),
    Change("train.decay_start=4", DECAY),
    Change("train.decay_steps=4", DECAY),
    Change("train.keep_negatives=0.5"),
    Change("train.label_weights={bought=2}", ('data.other_labels=["bought"]',)),
    Change("train.validate_every=2", ("train.patience=1",)),
    Change("train.patience=1", ("train.validate_every=2",)),
    Change("train.target_auc=0.1", ("train.validate_every=2",)),
    Change("train.keep_best=false", ("train.epochs=5",)),
    Change("train.warm_start=parent", VOCABULARY),
    Change("train.only_new_rows=false", WARM),
    Change("train.catch_up=true", WARM),
    Change('train.sharding={user="column_wise"}', TWO_RANKS),
    # These three act only on CUDA. A fingerprint that differs needs no training to prove it safe.
    Change("train.tf32=true"),
    Change("train.deterministic=true"),
    Change("train.collectives=bf16"),
]

ROUNDING = 1e-4
#: A resume must accept these, so they must leave the weights alone.
ACCEPTED = [
    Change("name=other"),
    Change("data.paths=copies"),
    Change("data.paths=parts/site=b", one_file("parts/site=a")),
    Change("data.joins.0.paths=sides/copy.csv", JOINED),
    Change('data.exclude=["*.tmp"]'),
    Change("data.last_days=9"),
    Change("data.positive=>=4.0", RATED),
    Change(
        'data.positive=["Buy", "cart", "buy"]',
        ("data.label=action", 'data.positive=["cart", "buy"]'),
    ),
    Change("data.decimal=."),
    Change("data.escapes=false"),
    Change("data.group=user"),
    Change('data.segments=["city"]'),
    Change('data.optional_columns=["price", "dwell"]', WEIGHTED),
    Change("data.id_rule=fnv1a-63-v2"),
    Change("data.id_column=city"),
    Change("data.timezone=Europe/Berlin"),
    Change("data.max_bad_rows=9", one_file("bad_row.csv", "data.max_bad_rows=1")),
    Change("features.max_ids=1000", VOCABULARY),
    Change("train.checkpoint_every=2"),
    Change("train.checkpoint_minutes=1e-9"),
    Change("train.keep_checkpoints=1", ("train.checkpoint_every=2",)),
    Change("train.background_checkpoints=false", ("train.checkpoint_every=2",)),
    # It rounds a copy of the last checkpoint, and so does not change what is learnt.
    Change("train.compact_checkpoint=true"),
    Change("train.resume_from=halfway"),
    Change("train.catch_up=true"),
    Change("train.profile_steps=2"),
    Change("train.mllog=true"),
    Change("train.tables=torchrec", within=ROUNDING),
    Change("launch.procs_per_node=2", within=ROUNDING),
    Change('train.sharding={"*"="row_wise"}', TWO_RANKS, within=ROUNDING),
    Change("train.dense_sharding=fsdp", TWO_RANKS, within=ROUNDING),
    Change("train.tensor_parallel=2", FSDP, within=ROUNDING),
    Change(
        "train.sequence_parallel=true",
        (*FSDP, *TRANSFORMER, "train.tensor_parallel=2", "train.dense_optimizer=sgd"),
        within=ROUNDING,
    ),
    Change("train.compile=always", within=ROUNDING, marks=(pytest.mark.long,)),
]

#: A resume must accept these too, but their effect takes more than this test has.
PROVED_ELSEWHERE = [
    # It needs a GPU: tests/gpu/test_jobs.py compares its losses with a CPU's.
    Change('train.host_tables=["user"]'),
    # It needs a cluster: test_dask.py compares the shards and the encoder with local
    # ones. Nothing here connects to the address.
    Change("data.dask_address=tcp://127.0.0.1:8786"),
]

LEARNING = ("data", "features", "model", "train")
#: Neither training nor the stages before it read these. ``[launch]`` only places the ranks.
UNREAD = ("version", "checks", "quantize", "export", "schedule", "promotion", "retention", "sweep")


def day_of_rows(number):
    random = np.random.default_rng(number)

    def ids(prefix):
        return [f"{prefix}{n}" for n in random.integers(3 * number, 3 * number + 12, ROWS)]

    start = datetime.fromisoformat(DAYS[number]).replace(tzinfo=UTC).timestamp()
    table = {name: random.integers(2, size=ROWS) for name in ("click", "bought", "liked")}
    table |= {name: random.integers(1, 6, ROWS) for name in ("stars", "dwell")}
    table |= {name: ids(name[0]) for name in ("user", "item", "city")}
    for name in ("seen", "tags"):
        table[name] = [*map("|".join, zip(ids("i"), ids("i"), ids("i"), strict=True))]
    table["action"] = random.choice(["view", "cart", "buy"], ROWS)
    table["price"] = random.integers(1, 500, ROWS)
    table["at"] = int(start) + np.linspace(4 * 3600, 20 * 3600, ROWS).astype(int)
    table |= {"age": random.permutation(table["price"]), "shown": random.permutation(table["at"])}
    # A day's first and last time read the same with the hour and the minute swapped.
    clocks = [(0, 0), *random.integers(1, 23, (ROWS - 2, 2)), (23, 23)]
    table["text"] = [f"{DAYS[number]} {hour:02}:{minute:02}" for hour, minute in clocks]
    table["look"] = [f"[{price}, 1]" for price in table["age"]]
    return pd.DataFrame(table)


def write_logs():
    """Into the current folder."""
    for name in ("logs", "copies", "parts/site=a", "parts/site=b", "arrays", "sides"):
        Path(name).mkdir(parents=True)
    for (number, day), name in itertools.product(enumerate(DAYS), ("logs", "copies")):
        day_of_rows(number).to_csv(f"{name}/{day}.csv", index=False)
    for site in "ab":
        day_of_rows(0).to_csv(f"parts/site={site}/rows.csv", index=False)
    # The second differs only in an item that the last training day alone has.
    for name, last in (("a", 1), ("copy", 1), ("b", 2)):
        sizes = {"item": [f"i{n}" for n in range(1, 18)], "size": [1, 2] * 8 + [last]}
        pd.DataFrame(sizes).to_csv(f"sides/{name}.csv", index=False)
    Path("own.py").write_text(OWN_MODELS)

    write_criteo(Path("criteo"), ROWS)
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    criteo = pd.read_csv("criteo", sep="\t", names=names, dtype=str)
    criteo.assign(bought=day_of_rows(0).bought).to_csv("criteo.csv", index=False)
    random = np.random.default_rng(0)
    np.save("arrays/day_0_dense.npy", 2 + random.random((ROWS, 13), np.float32))
    np.save("arrays/day_0_sparse.npy", random.integers(9, size=(ROWS, 26), dtype=np.int32))
    np.save("arrays/day_0_labels.npy", random.integers(2, size=(ROWS, 1), dtype=np.int32))


def write_files_with_two_readings():
    """Into the current folder. Each is valid under two values of a setting."""
    rows = day_of_rows(0)[["click", "price", "user", "item", "seen", "tags"]]
    other = rows.assign(click=1 - rows.click)
    first, second = rows.to_csv(index=False), other.to_csv(index=False)
    beside = zip(first.splitlines(), second.replace(",", ";").splitlines(), strict=True)
    Path("two_tables.csv").write_text("".join(f"{left},x;{right}\n" for left, right in beside))
    Path("two_marks.csv").write_text(first.replace("|i1", "^i1"))
    Path("quoted.csv").write_text(first.replace(",u1,", ',"u1",'))
    Path("escaped.csv").write_text(first.replace(",u1,", r",u\'1,"))
    rows.assign(price=["1.234", "50"] * (ROWS // 2)).to_csv("points.csv", sep=";", index=False)
    Path("accents.csv").write_text(first.replace(",u1,", ",é1,"), encoding="cp1252")
    rows.to_csv("bare.tsv", sep="\t", header=False, index=False)
    Path("bad_row.csv").write_text(first + "1,dear,u1,i1,i1,i1\n")
    twice = pd.concat([rows.assign(dwell="1.5"), other.assign(dwell="1,5")])
    twice.to_csv("two_decimals.tsv", sep="\t", index=False)
    with zipfile.ZipFile("both.zip", "w") as archive:
        archive.writestr("a.csv", first)
        archive.writestr("b.csv", second)


class Runs:
    """Prepares and trains each recipe once, in a store of its own, so that nothing is reused."""

    def __init__(self, trainer, folder):
        self._trainer, self.folder, self._numbers = trainer, folder, itertools.count()
        self._specs, self._weights = {}, {}

    def spec(self, *settings):
        if settings not in self._specs:
            values = dict(each.split("=", 1) for each in (*BASE, *settings))
            given = [f"{key}={value}" for key, value in values.items() if value]
            store = self.folder / f"store-{next(self._numbers)}"
            with chdir(self.folder):
                outputs = run_stages(store, [], *given, until="features")
                recipe = load_recipe(settings=given)
            inputs = {name: output.path for name, output in outputs.items()}
            sources = Spec.read(f"{inputs['features']}/spec.json").sources
            folder = str(store / "attempt")
            self._specs[settings] = Spec("train", recipe, str(store), folder, inputs, sources)
        return self._specs[settings]

    def train(self, spec, smooth_relu=False):
        """The checkpoint of the result, as it is before any compaction."""
        shape = f"1x{spec.recipe.launch.procs_per_node}"
        result = self._trainer.ranks(shape).call(ranks.train, spec, None, smooth_relu)
        return Checkpoint.open(spec.path(checkpoint_name(result["result_step"])))

    def weights(self, spec, smooth_relu=False):
        if smooth_relu:
            spec = replace(spec, folder=f"{spec.folder}-smooth")
        if spec.folder not in self._weights:
            self._weights[spec.folder] = weights(self.train(spec, smooth_relu))
        return self._weights[spec.folder]

    def before_and_after(self, change):
        after = (*change.on_top_of, *change.along_with, change.setting)
        specs = self.spec(*change.on_top_of), self.spec(*after)
        assert len({spec.recipe.to_toml() for spec in specs}) == 2, "the change changes nothing"
        return specs


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    runs = Runs(train, tmp_path_factory.mktemp("fingerprint"))
    with chdir(runs.folder):
        write_logs()
        write_files_with_two_readings()
    parent = runs.train(runs.spec(*VOCABULARY, "data.paths=logs/*0[1-4].csv"))
    (runs.folder / "parent").symlink_to(parent.folder)
    runs.train(
        saving := runs.spec("train.checkpoint_every=6", "train.background_checkpoints=false")
    )
    (runs.folder / "halfway").symlink_to(saving.path(checkpoint_name(6)))
    return runs


def each_of(changes):
    cases = [pytest.param(change, id=change.key, marks=change.marks) for change in changes]
    return pytest.mark.parametrize("change", cases)


def differences(before, after):
    """Why the second training cannot resume from a checkpoint of the first."""
    return resume_differences(after, checkpoint_template(before), checkpoint_template(after))


def stage_keys(spec):
    outputs = {name: Output(name, "key", "id", "path") for name in STAGES}
    return [stage_key(name, spec.recipe, outputs, spec.sources) for name in (*spec.inputs, "train")]


def test_every_setting_is_listed():
    settings = {*Recipe.model_fields} - {*LEARNING, *UNREAD, "launch"}
    for section in LEARNING:
        settings |= {f"{section}.{key}" for key in type(getattr(Recipe(), section)).model_fields}
    assert settings - {change.key for change in (*REFUSED, *ACCEPTED, *PROVED_ELSEWHERE)} == set()


@each_of(REFUSED)
def test_what_changes_the_weights_changes_the_fingerprint(runs, change):
    specs = runs.before_and_after(change)
    before, after = map(checkpoint_template, specs)
    if before.training == after.training:
        # The hash of the rows and the encoder misses this change, so show that it matters.
        assert not torch.allclose(*map(runs.weights, specs), atol=10 * ROUNDING)
    assert differences(*specs)
    # Under the same keys, a run would meet an unfinished attempt that it can never resume.
    assert stage_keys(specs[0]) != stage_keys(specs[1])


@each_of(ACCEPTED)
def test_what_keeps_the_fingerprint_keeps_the_weights(runs, change):
    specs = runs.before_and_after(change)
    assert not differences(*specs)
    both = (runs.weights(spec, smooth_relu=change.within > 0) for spec in specs)
    torch.testing.assert_close(*both, atol=change.within, rtol=0)


@each_of(PROVED_ELSEWHERE)
def test_where_the_work_is_done_does_not_change_the_fingerprint(runs, change):
    assert not differences(*runs.before_and_after(change))


def test_the_other_sections_are_not_read(runs, tmp_path):
    spec = runs.spec()
    recipe = spec.recipe.model_copy(update=dict.fromkeys(UNREAD))
    for stage in spec.inputs:
        places = {"store": str(tmp_path), "folder": str(tmp_path / stage)}
        stage_function(stage)(replace(spec, stage=stage, recipe=recipe, **places), Events())
    without = replace(spec, recipe=recipe, folder=str(tmp_path / "train"))
    assert torch.equal(runs.weights(without), runs.weights(spec))
