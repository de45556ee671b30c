from statistics import fmean

import pytest

from clickmill.core.errors import UserError
from clickmill.modeling.features.fitting import hashed_tables, largest_tables
from clickmill.modeling.training.placement.sharding import describe_sharding
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import CRITEO

LARGE = (
    "features.ids=hash",
    "features.number_buckets=0",
    "features.hash_rows=1000",
    "features.hash_rows_by_column={C1=200_000_000, C2=40_000_000}",
    "model.embedding_dim=128",
    "train.batch_size=65536",
)
CLUSTER = ("launch.gpu_memory_gb=80", "launch.memory_gb=1000", "launch.procs_per_node=8")


def plan(*settings):
    recipe = load_recipe(settings=[*LARGE, *settings])
    return describe_sharding(recipe, CRITEO, hashed_tables(recipe.features, CRITEO))


def test_a_gpu_cluster_is_planned_without_a_gpu():
    report = plan(*CLUSTER, "launch.nodes=2")
    assert (report.device, len(report.ranks)) == ("cuda", 16)
    assert report.tables[0]["sharding"] in ("row_wise", "table_row_wise")
    rows = 240_000_000 + 24_000
    assert sum(rank.save_buffer for rank in report.ranks) == rows * (128 + 1) * 4
    assert sum(rank.weights for rank in report.ranks) == pytest.approx(rows * 512, rel=0.01)
    assert "The model fits on 16 cuda rank(s)" in report.text()


@pytest.mark.parametrize(
    "settings",
    [
        ["launch.nodes=1"],
        ["launch.nodes=4"],
        ["launch.nodes=4", "launch.scheduler=kubernetes", "launch.gpu_memory_gb=40"],
    ],
    ids=["8", "32", "32 A100s over TCP"],
)
def test_mlperfs_bytes_and_lookups_are_balanced(settings):
    recipe = load_recipe("mlperf", [], settings)
    report = describe_sharding(recipe, CRITEO, largest_tables(recipe.features, CRITEO))
    sizes, lookups = [0] * len(report.ranks), [0] * len(report.ranks)
    for table, reads in zip(report.tables, recipe.features.multi_hot_sizes, strict=True):
        for rank in table["ranks"]:
            sizes[rank] += table["rows"] / len(table["ranks"])
            lookups[rank] += reads / len(table["ranks"])
    assert max(sizes) <= 1.3 * fmean(sizes)
    assert max(lookups) <= 1.5 * fmean(lookups)
    assert [rank.lookups for rank in report.ranks] == pytest.approx(lookups, abs=0.2)
    assert report.gpu == ("a100" if len(settings) > 1 else "h100")


def test_small_tables_are_not_split_to_keep_idle_gpus_busy():
    report = plan(*CLUSTER, "launch.nodes=8", "features.hash_rows_by_column={}")
    assert {table["sharding"] for table in report.tables} == {"table_wise"}


def test_activations_and_the_rehearsals_copy_count():
    host = ("launch.device=cpu", "launch.memory_gb=200", "train.precision=fp32")
    small, large = (plan(*host, f"train.batch_size={size}").ranks[0] for size in (1000, 2000))
    # At the least, an example's embeddings: pooled, as a gradient, and as the network's input.
    assert large.activations == pytest.approx(2 * small.activations, rel=0.001)
    assert small.activations > 1000 * 3 * 26 * 128 * 4
    for setting in ("train.batch_size=4_000_000", "train.rehearsals=2"):
        with pytest.raises(UserError, match="does not fit"):
            plan(*host, setting)
    copies = [rank.rehearsal_copy for rank in plan(*CLUSTER, "train.rehearsals=2").ranks]
    assert sum(copies) == (240_000_000 + 24_000) * 512
    with pytest.raises(UserError, match=r"rehearsals' copy.*train\.rehearsals"):
        plan(*CLUSTER, "train.rehearsals=2", "launch.memory_gb=100")


def test_a_model_that_cannot_fit_is_refused_and_host_tables_make_room():
    one_gpu = (*CLUSTER, "launch.procs_per_node=1")
    with pytest.raises(
        UserError, match=r"does not fit: its tables take 122\.9 GB.*C1 alone 102\.4"
    ):
        plan(*one_gpu)
    assert plan(*one_gpu, 'train.host_tables=["C1"]').ranks[0].host_tables == 200_000_000 * 516
    with pytest.raises(UserError, match=r"does not fit.*host memory"):
        plan("launch.device=cpu", "launch.memory_gb=64")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.sharding.C99=row_wise", "names 'C99', which is not a table"),
        ('train.host_tables=["C1"]', "host_tables needs CUDA"),
        ("train.collectives=bf16", "collectives needs CUDA"),
    ],
)
def test_settings_that_cannot_apply_are_refused(setting, message):
    with pytest.raises(UserError, match=message):
        plan("launch.device=cpu", setting)
