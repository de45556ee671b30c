"""The flags of ``dlrm_main.py`` and a few of ours. Only the learning rate's default differs."""

import argparse
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from clickmill.core.errors import UserError

#: Flags that are accepted and change nothing, each with the reason.
NOT_NEEDED = {
    "pin_memory": "batches for a GPU are always pinned",
    "mmap_mode": "rows are always streamed from the disk",
    "shuffle_batches": "the order within a batch does not change a step",
    "print_lr": "the rate is always recorded, as the curve learning_rate in MLflow",
    "print_progress": "progress is always shown",
    "evaluate_on_epoch_end": "every epoch ends with a validation",
    "evaluate_on_training_end": "every run ends with the test rows",
    "collect_multi_hot_freqs_stats": "it only writes statistics for a plot, which is not drawn",
}


def _at_least(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.strip().isdecimal() and int(text) >= least):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return convert


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _sizes(text: str) -> list[int]:
    return [*map(_at_least(1), text.split(","))]


_COUNT, _STEPS = _at_least(1), _at_least(0)
#: Each flag's type (``bool`` for a switch, a tuple for choices), default and help text.
_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "in_memory_binary_criteo_path": (str, None, "folder of TorchRec's .npy files, or of raw logs"),
    "synthetic_multi_hot_criteo_path": (str, None, "folder of the multi-hot .npz files"),
    "dataset_name": (("criteo_1tb", "criteo_kaggle"), "criteo_1tb", "how the rows are split"),
    "undersampling_rate": (_positive, None, "share of the non-clicks to train on"),
    "epochs": (_COUNT, 1, "passes over the training rows"),
    "batch_size": (_COUNT, 32, "rows per step on each rank"),
    "test_batch_size": (_COUNT, None, "rows in a batch of the two limits below"),
    "limit_val_batches": (_COUNT, None, "validate on the first N batches"),
    "limit_test_batches": (_COUNT, None, "test on the first N batches"),
    "limit_train_batches": (_COUNT, None, "end each epoch after N steps"),
    "drop_last_training_batch": (bool, False, "skip an epoch's last batch if it is short"),
    "shuffle_training_set": (bool, False, "shuffle the rows in each epoch"),
    "seed": (_STEPS, 0, "seed of the weights and the order of rows"),
    "num_embeddings": (_COUNT, 100_000, "rows of each table"),
    "num_embeddings_per_feature": (_sizes, None, "rows of each of the 26 tables"),
    "multi_hot_sizes": (_sizes, None, "for each of the 26 tables, the lookups for each id"),
    "multi_hot_distribution_type": (("uniform", "pareto"), None, "how those indices are drawn"),
    "embedding_dim": (_COUNT, 64, "width of the tables"),
    "dense_arch_layer_sizes": (_sizes, "512,256,64", "layers on the dense features"),
    "over_arch_layer_sizes": (_sizes, "512,512,256,1", "layers after the interaction"),
    "interaction_type": (("original", "dcn", "projection"), "original", "the interaction"),
    "interaction_branch1_layer_sizes": (_sizes, "2048,2048", "layers of the first projection"),
    "interaction_branch2_layer_sizes": (_sizes, "2048,2048", "layers of the second projection"),
    "dcn_num_layers": (_COUNT, 3, "number of cross layers"),
    "dcn_low_rank_dim": (_COUNT, 512, "rank of each cross layer"),
    "learning_rate": (_positive, None, "rate of all weights (default: 0.1, or 0.01 with Adagrad)"),
    "adagrad": (bool, False, "Adagrad in place of SGD"),
    "eps": (_positive, None, "Adagrad's epsilon (default: 1e-8)"),
    "lr_warmup_steps": (_STEPS, 0, "steps in which the rate rises"),
    "lr_decay_start": (_STEPS, 0, "step at which the rate begins to fall"),
    "lr_decay_steps": (_STEPS, 0, "steps in which the rate falls to 0"),
    "validation_freq_within_epoch": (_STEPS, None, "steps between validations"),
    "validation_auroc": (_positive, None, "stop at this validation AUC"),
    "allow_tf32": (bool, False, "on CUDA, multiply matrices in TF32"),
    "print_sharding_plan": (bool, False, "show how the tables are sharded"),
    **{name: (bool, False, f"not needed: {why}") for name, why in NOT_NEEDED.items()},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `clickmill dlrm --help` lists the flags.")


def parse_flags(words: Sequence[str]) -> argparse.Namespace:
    """Parse the command line. A wrong flag raises ``UserError``; ``--help`` prints and exits."""
    parser = _Parser(
        prog="clickmill dlrm",
        usage="%(prog)s [FLAG]...",
        description="Take the flags of torchrec_dlrm's dlrm_main.py, print the equivalent recipe "
        "and run it.",
    )
    original = parser.add_argument_group("flags of dlrm_main.py")
    for name, (kind, default, text) in _FLAGS.items():
        if kind is bool:
            original.add_argument(f"--{name}", action="store_true", help=text)
            continue
        shown = {_positive: "X", str: "PATH", _sizes: "N,N,…"}.get(kind, "N")
        typed: dict[str, Any] = {"type": kind, "metavar": shown}
        form = {"choices": kind} if isinstance(kind, tuple) else typed
        text += "" if default is None else f" (default: {default})"
        original.add_argument(f"--{name}", default=default, help=text, **form)

    ours = parser.add_argument_group("flags of clickmill")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    ours.add_argument("--data", metavar="PATH", help="a file, folder or quoted glob", **repeated)
    ours.add_argument("--random_data", action="store_true", help="train on generated rows")
    ours.add_argument("--set", metavar="KEY=VALUE", help="change the recipe", **repeated)
    ours.add_argument("--dry-run", action="store_true", help="print the recipe and run nothing")
    ours.add_argument("--json", action="store_true", help="print the result as one JSON object")
    ours.add_argument("--workdir", metavar="FOLDER", help="the work folder")
    return parser.parse_args(words)
