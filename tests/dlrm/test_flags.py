import tomllib
from pathlib import Path

import pytest

from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import UserError
from clickmill.data.sources.discovery import expand
from clickmill.dlrm.flags import NOT_NEEDED, parse_flags
from clickmill.dlrm.translate import translate

ONES = ",".join("1" * 26)


def translated(words):
    return translate(parse_flags(words.split()), Path("/scratch"))


def changes(words, base="--random_data"):
    def flat(words):
        values = translated(words).recipe.model_dump(exclude={"data": {"paths"}})
        sections = {name: each for name, each in values.items() if isinstance(each, dict)}
        return {"seed": values["seed"]} | {
            k: v for each in sections.values() for k, v in each.items()
        }

    before = flat(base)
    return {key: value for key, value in flat(f"{base} {words}").items() if value != before[key]}


def test_the_defaults_are_those_of_dlrm_main_but_for_the_rate():
    translation = translated("--random_data")
    assert "not dlrm_main.py's 15" in translation.remarks[0]
    recipe = translation.recipe
    model, train = recipe.model, recipe.train
    assert (model.kind, model.embedding_dim) == ("dlrm", 64)
    assert (model.bottom_layers, model.top_layers) == ([512, 256], [512, 512, 256])
    assert (train.batch_size, train.table_optimizer, train.dense_lr) == (32, "sgd", 0.1)
    assert (train.shuffle, train.precision, recipe.features.hash_rows) == (False, "fp32", 100_001)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--epochs 3 --seed=7", {"epochs": 3, "seed": 7}),
        ("--batch_size 8 --set launch.nodes=3", {"batch_size": 24, "nodes": 3}),
        (
            "--limit_train_batches 5 --drop_last_training_batch",
            {"max_steps_per_epoch": 5, "drop_last": True},
        ),
        ("--limit_val_batches 2", {"max_val_rows": 64}),
        ("--limit_test_batches 2 --test_batch_size 9", {"max_test_rows": 18}),
        ("--num_embeddings 10", {"hash_rows": 11}),
        (
            f"--num_embeddings_per_feature {ONES}",
            {"hash_rows": 100_000, "hash_rows_by_column": {f"C{n}": 2 for n in range(1, 27)}},
        ),
        ("--embedding_dim 8 --dense_arch_layer_sizes 8", {"embedding_dim": 8, "bottom_layers": []}),
        ("--over_arch_layer_sizes 4,1", {"top_layers": [4]}),
        (
            "--interaction_type dcn --dcn_num_layers 5 --dcn_low_rank_dim 7",
            {"kind": "dcn", "cross_layers": 5, "cross_rank": 7},
        ),
        (
            "--interaction_type projection --interaction_branch1_layer_sizes 64 "
            "--interaction_branch2_layer_sizes 8,128",
            {
                "kind": "dlrm_projection",
                "projection_layers_1": [64],
                "projection_layers_2": [8, 128],
            },
        ),
        (
            "--undersampling_rate 0.25 --shuffle_training_set",
            {"keep_negatives": 0.25, "shuffle": True},
        ),
        ("--learning_rate 1e-5", {"table_lr": 1e-5, "dense_lr": 1e-5}),
        (
            "--adagrad --eps 1e-6 --learning_rate 0.1",
            {"table_optimizer": "adagrad", "dense_optimizer": "adagrad", "epsilon": 1e-6},
        ),
        (
            "--lr_warmup_steps 2 --lr_decay_start 4 --lr_decay_steps 6",
            {"warmup_steps": 2, "decay_start": 4, "decay_steps": 6},
        ),
        (
            "--validation_freq_within_epoch 9 --validation_auroc 0.8",
            {"validate_every": 9, "target_auc": 0.8},
        ),
        (
            f"--multi_hot_sizes {ONES} --multi_hot_distribution_type pareto",
            {"multi_hot_sizes": [1] * 26, "multi_hot_distribution": "pareto"},
        ),
        ("--allow_tf32", {"tf32": True}),
    ],
)
def test_a_flag_changes_its_keys_and_no_others(words, expected):
    assert changes(words) == expected
    translation = translated(f"--random_data {words}")
    assert parse_recipe(tomllib.loads(translation.to_toml())) == translation.recipe


@pytest.mark.parametrize(
    "words", [*(f"--{name}" for name in NOT_NEEDED), "--test_batch_size 9", "--eps 0.1"]
)
def test_a_flag_without_effect_says_why(words):
    assert not changes(words)
    assert translated(f"--random_data {words}").remarks[0].startswith(f"{words.split()[0]} is not")


def test_a_folder_is_read_and_split_as_its_dataset_is(tmp_path):
    folder = tmp_path / "[npy]"
    folder.mkdir()
    for stem in ("day_0", "day_1", "train", "test"):
        for part in ("dense", "sparse", "labels"):
            (folder / f"{stem}_{part}.npy").touch()
    for name, split, stems in (
        ("1tb", "last_day", ["day_0", "day_1"]),
        ("kaggle", "time", ["train"]),
    ):
        words = f"--in_memory_binary_criteo_path {folder} --dataset_name criteo_{name}"
        data = translated(words).recipe.data
        assert expand(data.paths) == [str(folder / f"{stem}_sparse.npy") for stem in stems]
        assert (data.format, data.split) == ("torchrec", split)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--epochs 1", "no data to read.*--random_data"),
        ("--random_data --data x", "either --data or --random_data"),
        ("--in_memory_binary_criteo_path /absent", "No file matches /absent"),
        ("--random_data --batch_size 0", "--batch_size: '0' is not a whole number of 1 or more"),
        ("--random_data --num_embeddings_per_feature 1,2", "has 2 values"),
        ("--random_data --embedding_dim 16", "ends with 64, and --embedding_dim is 16"),
        ("--random_data --over_arch_layer_sizes 4,2", "End it with 1"),
        ("--random_data --learning_rate nan", "--learning_rate: 'nan' is not a number above 0"),
        ("--random_data --fast", "unrecognized arguments: --fast"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message):
        translated(words)
