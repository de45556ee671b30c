"""Turns the flags of ``dlrm_main.py`` into a recipe, with remarks on where the two differ."""

import glob
import json
import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.data.files.listing import MULTI_HOT
from clickmill.data.files.partitions import day_of
from clickmill.data.sources.discovery import expand
from clickmill.data.sources.synthetic import write_criteo
from clickmill.dlrm.flags import NOT_NEEDED
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import CRITEO

#: Default learning rates. dlrm_main.py's 15 diverges within a few steps at its default batch size.
_DEFAULT_RATES = {"sgd": 0.1, "adagrad": 0.01}

_INPUTS = ("in_memory_binary_criteo_path", "synthetic_multi_hot_criteo_path", "data", "random_data")
#: Batches of random data in a split that no flag limits, as in ``dlrm_main.py``.
_RANDOM_BATCHES = 10
#: With fewer rows, a split could lack clicks.
_MIN_RANDOM_ROWS = 2000


@dataclass(frozen=True)
class Translation:
    """The recipe for a command line, and remarks to show the user about the flags."""

    recipe: Recipe
    remarks: list[str]
    #: The files of ``--random_data``, one for each day, and their numbers of rows.
    random_days: dict[Path, int]

    def to_toml(self) -> str:
        """The recipe as TOML, with only the settings that the flags imply."""
        return tomli_w.dumps(self.recipe.model_dump(mode="json", exclude_unset=True))

    def generate(self) -> None:
        """Write the files of ``--random_data`` that do not exist yet."""
        for day, (path, rows) in enumerate(self.random_days.items()):
            if not path.exists():
                write_criteo(path, rows, day=day)


def translate(flags: Namespace, scratch: Path) -> Translation:
    """Translate parsed flags into a recipe. ``scratch`` is the folder for generated rows."""
    launch = [each for each in flags.set if each.strip().startswith("launch")]
    ranks = load_recipe(settings=launch).launch.world_size
    _require_one_input(flags)
    random_days = _random_days(flags, scratch, ranks) if flags.random_data else {}
    paths = [*map(str, random_days)] or flags.data or _files_in_folder(flags)
    last_day = flags.random_data or _holds_out_last_day(flags, paths)
    sections = {
        "data": _data(flags, ranks, last_day),
        "features": _features(flags),
        "model": _model(flags),
        "train": _train(flags, ranks),
    }
    # A model of generated rows must never become the champion of a real one.
    settings = [f"name={'dlrm-random' if flags.random_data else 'dlrm'}", f"seed={flags.seed}"]
    for section, values in sections.items():
        settings += [f"{section}.{k}={json.dumps(v)}" for k, v in values.items() if v is not None]
    recipe = load_recipe(None, paths, [*settings, *flags.set])
    return Translation(recipe, _remarks_on(flags, recipe, last_day), random_days)


def _data(flags: Namespace, ranks: int, last_day: bool) -> dict[str, Any]:
    batch = (flags.test_batch_size or flags.batch_size) * ranks
    return {
        "split": "last_day" if last_day else "time",
        "max_val_rows": flags.limit_val_batches and flags.limit_val_batches * batch,
        "max_test_rows": flags.limit_test_batches and flags.limit_test_batches * batch,
    }


def _features(flags: Namespace) -> dict[str, Any]:
    for name in ("num_embeddings_per_feature", "multi_hot_sizes"):
        if (sizes := getattr(flags, name)) and len(sizes) != len(CRITEO.sparse):
            raise UserError(f"--{name} has {len(sizes)} values. Give one for each of 26 columns.")
    if flags.multi_hot_sizes and flags.synthetic_multi_hot_criteo_path:
        raise UserError("The .npz files are multi-hot already. Drop --multi_hot_sizes.")
    values = {
        "ids": "hash",
        "number_buckets": 0,
        "multi_hot_sizes": flags.multi_hot_sizes,
        "multi_hot_distribution": flags.multi_hot_sizes and flags.multi_hot_distribution_type,
    }
    # Row 0 is for missing ids. With one extra row, ids collide exactly as in dlrm_main.py.
    if not flags.num_embeddings_per_feature:
        return values | {"hash_rows": flags.num_embeddings + 1}
    rows = zip(CRITEO.sparse, flags.num_embeddings_per_feature, strict=True)
    return values | {f"hash_rows_by_column.{name}": size + 1 for name, size in rows}


def _model(flags: Namespace) -> dict[str, Any]:
    *bottom, width = flags.dense_arch_layer_sizes
    *top, outputs = flags.over_arch_layer_sizes
    if width != flags.embedding_dim:
        raise UserError(
            f"--dense_arch_layer_sizes ends with {width}, and --embedding_dim is "
            f"{flags.embedding_dim}. Make them equal."
        )
    if outputs != 1:
        raise UserError(f"--over_arch_layer_sizes ends with {outputs}. End it with 1, the logit.")
    interactions: dict[str, dict[str, Any]] = {
        "original": {"kind": "dlrm"},
        "dcn": {
            "kind": "dcn",
            "cross_layers": flags.dcn_num_layers,
            "cross_rank": flags.dcn_low_rank_dim,
        },
        "projection": {
            "kind": "dlrm_projection",
            "projection_layers_1": flags.interaction_branch1_layer_sizes,
            "projection_layers_2": flags.interaction_branch2_layer_sizes,
        },
    }
    shape = {"embedding_dim": width, "bottom_layers": bottom, "top_layers": top, "dropout": 0}
    return interactions[flags.interaction_type] | shape


def _train(flags: Namespace, ranks: int) -> dict[str, Any]:
    optimizer = "adagrad" if flags.adagrad else "sgd"
    rate = flags.learning_rate or _DEFAULT_RATES[optimizer]
    return {
        "epochs": flags.epochs,
        "batch_size": flags.batch_size * ranks,
        "max_steps_per_epoch": flags.limit_train_batches,
        "drop_last": flags.drop_last_training_batch or None,
        "shuffle": flags.shuffle_training_set,
        "keep_negatives": flags.undersampling_rate,
        "precision": "fp32",
        "tf32": flags.allow_tf32 or None,
        **dict.fromkeys(("table_optimizer", "dense_optimizer"), optimizer),
        **dict.fromkeys(("table_lr", "dense_lr"), rate),
        "epsilon": (flags.eps or 1e-8) if flags.adagrad else None,
        "table_damping": 0,
        "embedding_l2": 0,
        "warmup_steps": flags.lr_warmup_steps,
        "decay_fraction": 0,
        "decay_start": flags.lr_decay_start if flags.lr_decay_steps else None,
        "decay_steps": flags.lr_decay_steps or None,
        "validate_every": flags.validation_freq_within_epoch or None,
        "target_auc": flags.validation_auroc,
        "keep_best": False,
    }


def _require_one_input(flags: Namespace) -> None:
    given = [f"--{name}" for name in _INPUTS if getattr(flags, name)]
    if not given:
        raise UserError(
            "There is no data to read. Give --in_memory_binary_criteo_path FOLDER or --data PATH, "
            "or --random_data to try the command on generated rows."
        )
    if len(given) > 1:
        raise UserError(f"Give either {given[0]} or {given[1]}.")


def _files_in_folder(flags: Namespace) -> list[str]:
    # Kaggle's folder also holds its test rows, which have no labels.
    stem = "train" if flags.dataset_name == "criteo_kaggle" else "day_*"
    if folder := flags.synthetic_multi_hot_criteo_path:
        return [os.path.join(glob.escape(folder), stem + MULTI_HOT)]
    folder = flags.in_memory_binary_criteo_path
    for name in (f"{stem}_sparse*.npy", f"{stem}.txt"):
        if glob.glob(pattern := os.path.join(glob.escape(folder), name)):
            return [pattern]
    return [folder]


def _holds_out_last_day(flags: Namespace, paths: list[str]) -> bool:
    days = {*map(day_of, expand([os.path.expanduser(path) for path in paths]))}
    return flags.dataset_name == "criteo_1tb" and len(days) > 1


def _random_days(flags: Namespace, scratch: Path, ranks: int) -> dict[Path, int]:
    def rows(limit: int | None, size: int) -> int:
        return max((limit or _RANDOM_BATCHES) * size * ranks, _MIN_RANDOM_ROWS)

    limits = (flags.limit_val_batches, flags.limit_test_batches)
    held_out = max(rows(limit, flags.test_batch_size or flags.batch_size) for limit in limits)
    counts = rows(flags.limit_train_batches, flags.batch_size), 2 * held_out
    return {scratch / f"day_{day}_{count}_rows.tsv": count for day, count in enumerate(counts)}


def _remarks_on(flags: Namespace, recipe: Recipe, last_day: bool) -> list[str]:
    unused = {name: why for name, why in NOT_NEEDED.items() if getattr(flags, name)}
    if flags.test_batch_size and not (flags.limit_val_batches or flags.limit_test_batches):
        unused["test_batch_size"] = "no metric depends on the size of a batch"
    if flags.multi_hot_distribution_type and not flags.multi_hot_sizes:
        unused["multi_hot_distribution_type"] = "there is no --multi_hot_sizes"
    if flags.eps and not flags.adagrad:
        unused["eps"] = "there is no --adagrad"
    if flags.lr_decay_start and not flags.lr_decay_steps:
        unused["lr_decay_start"] = "there is no --lr_decay_steps"
    remarks = [f"--{name} is not needed: {why}." for name, why in unused.items()]
    if not flags.learning_rate:
        rate = recipe.train.dense_lr
        remarks.append(f"Without --learning_rate the rate is {rate:g}, not dlrm_main.py's 15.")
    if flags.random_data:
        remarks.append("The rows are generated: the scores say nothing about real data.")
    if not last_day:
        remarks.append("The last rows are held out for validation and test, and not trained on.")
    if recipe.data.format == "torchrec":
        remarks.append(
            "The export will take the values of these files, not raw logs: dense values that "
            "are logarithms, and the converter's ids."
        )
    return remarks
