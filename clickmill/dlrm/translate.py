"""The recipe that does what the flags ask of ``dlrm_main.py``."""

import json
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from clickmill.data.schema import CRITEO
from clickmill.dlrm.remarks import remarks_on
from clickmill.dlrm.rows import data_paths, holds_out_last_day
from clickmill.errors import UserError
from clickmill.recipe import Recipe, load_recipe

#: Without the flag. dlrm_main.py's 15 diverges within a few steps of its default batch size.
_RATES = {"sgd": 0.1, "adagrad": 0.01}


@dataclass(frozen=True)
class Translation:
    recipe: Recipe
    #: What the user should hear about the flags.
    remarks: list[str]

    def to_toml(self) -> str:
        return tomli_w.dumps(self.recipe.model_dump(mode="json", exclude_unset=True))


def translate(flags: Namespace, scratch: Path) -> Translation:
    """``scratch`` is the folder for generated rows."""
    launch = [each for each in flags.set if each.strip().startswith("launch")]
    ranks = load_recipe(settings=launch).launch.world_size
    paths = data_paths(flags, scratch, ranks)
    last_day = holds_out_last_day(flags, paths)
    sections = {
        "data": _data(flags, ranks, last_day),
        "features": _features(flags),
        "model": _model(flags),
        "train": _train(flags, ranks),
    }
    # A model of generated rows must never become the champion of a real one.
    settings = [f"name={'dlrm-random' if flags.random_data else 'dlrm'}", f"seed={flags.seed}"]
    for section, values in sections.items():
        given = {key: value for key, value in values.items() if value is not None}
        settings += [f"{section}.{key}={json.dumps(value)}" for key, value in given.items()]
    recipe = load_recipe(None, paths, [*settings, *flags.set])
    return Translation(recipe, remarks_on(flags, recipe, last_day))


def _data(flags: Namespace, ranks: int, last_day: bool) -> dict[str, Any]:
    batch = (flags.test_batch_size or flags.batch_size) * ranks
    return {
        "split": "last_day" if last_day else "time",
        "max_val_rows": flags.limit_val_batches and flags.limit_val_batches * batch,
        "max_test_rows": flags.limit_test_batches and flags.limit_test_batches * batch,
    }


def _features(flags: Namespace) -> dict[str, Any]:
    for name in ("num_embeddings_per_feature", "multi_hot_sizes"):
        if (sizes := getattr(flags, name)) and len(sizes) != len(CRITEO.categories):
            raise UserError(f"--{name} has {len(sizes)} values. Give one for each of 26 columns.")
    if flags.multi_hot_sizes and flags.synthetic_multi_hot_criteo_path:
        raise UserError("The .npz files are multi-hot already. Drop --multi_hot_sizes.")
    values = {
        "ids": "hash",
        "number_buckets": 0,
        "multi_hot_sizes": flags.multi_hot_sizes,
        "multi_hot_distribution": flags.multi_hot_sizes and flags.multi_hot_distribution_type,
    }
    # Row 0 is for missing ids. With one row more, the same ids share a row as in dlrm_main.py.
    if not flags.num_embeddings_per_feature:
        return values | {"hash_rows": flags.num_embeddings + 1}
    rows = zip(CRITEO.categories, flags.num_embeddings_per_feature, strict=True)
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
    rate = flags.learning_rate or _RATES[optimizer]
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
