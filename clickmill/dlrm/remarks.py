"""What the user should hear: flags that change nothing, and departures from ``dlrm_main.py``."""

from argparse import Namespace

from clickmill.dlrm.flags import NOT_NEEDED
from clickmill.recipe import Recipe


def remarks_on(flags: Namespace, recipe: Recipe, last_day: bool) -> list[str]:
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
            "The export will take the values of these files, not raw logs: numbers that are "
            "logarithms, and the converter's ids."
        )
    return remarks
