"""A sweep's search: which settings to try next, when to prune a trial, and the record of trials.

Optuna's study lives in memory. After a restart it is rebuilt from the stored record.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import reduce
from typing import Any, Literal

import optuna
from optuna import distributions
from optuna.trial import TrialState

from clickmill import storage
from clickmill.config.recipe import Recipe, parse_recipe
from clickmill.config.sweep import DEFAULT_SPACE, Range, key_parts, takes_whole_numbers
from clickmill.core.errors import UserError
from clickmill.core.hashing import fingerprint
from clickmill.formats import upgrade
from clickmill.formats.manifests import Source
from clickmill.metrics.evidence import shortage
from clickmill.operations.run import known_fingerprints
from clickmill.storage.workspace import Workspace

FORMAT_VERSION = 1
#: The number of first trials that are drawn at random, and never pruned.
_FIRST_TRIALS = 3
#: A failed trial counts as chance, so that the search keeps away from it.
_FAILED_AUC = 0.5


@dataclass
class Trial:
    """One choice of settings and its outcome, as the record stores it."""

    number: int
    settings: dict[str, Any]
    state: Literal["running", "finished", "pruned", "failed"] = "running"
    val: dict[str, Any] | None = None
    #: The AUC on a sample of validation rows, by the tenths of its training that were done.
    probes: dict[str, float] = field(default_factory=dict)
    mlflow_run_id: str | None = None
    error: str | None = None
    #: Its key in the train stage, and whether it created that output, and so may delete it.
    key: str | None = None
    is_maker: bool = False

    def shown(self) -> dict[str, Any]:
        """The trial as ``sweep --json`` prints it."""
        return {key: each for key, each in asdict(self).items() if key not in ("key", "is_maker")}


def record_of(workspace: Workspace, recipe: Recipe, sources: Sequence[Source]) -> str:
    """The path of the record of the search over this recipe and these files."""
    space = {
        key: each if isinstance(each, list) else {"range": [each.low, each.high, each.log]}
        for key, each in _space_of(recipe).items()
    }
    files = [[source.content, source.day, source.role] for source in sources]
    keys = [fingerprint([recipe.name, each, space, files]) for each in known_fingerprints(recipe)]
    places = [str(workspace.root / "sweeps" / f"{key}.json") for key in keys]
    return next(filter(storage.exists, places), places[0])


def _space_of(recipe: Recipe) -> dict[str, Range | list[Any]]:
    # A warm start cannot change the model's shape.
    fixed = ("model.",) if recipe.train.warm_start else ()
    default = {key: each for key, each in DEFAULT_SPACE.items() if not key.startswith(fixed)}
    return recipe.sweep.space or default


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """The recipe with a trial's settings. Raises ``UserError`` if they do not go together."""
    values = recipe.model_dump(mode="json", exclude={"sweep"})
    for key, value in settings.items():
        *sections, last = key_parts(key)
        if value is not None or len(sections) == 1:  # Else: a table's entry that the recipe lacks.
            reduce(dict.__getitem__, sections, values)[last] = value
    return parse_recipe(values, "this trial's settings")


class Search:
    """Suggests trials with Optuna's TPE, prunes them, and records them. It is thread-safe."""

    def __init__(self, recipe: Recipe, location: str, trials: int) -> None:
        self._location, self._wanted, self._mutex = location, trials, threading.Lock()
        self._space = _space_of(recipe)
        values: Any = recipe.model_dump(mode="json")
        self._recipe_settings = {key: _value_of(values, key) for key in self._space}
        self._distributions = {key: _distribution(key, each) for key, each in self._space.items()}
        stored = storage.read_optional(location, FORMAT_VERSION).get("trials", [])
        self.trials = [Trial(**upgrade.with_metrics(each)) for each in stored]
        self._interrupted = [trial for trial in self.trials if trial.state == "running"]
        self._asked: dict[int, optuna.Trial] = {}
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = (recipe.seed + len(stored)) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=_FIRST_TRIALS + 1, seed=seed)
        pruner = optuna.pruners.MedianPruner(_FIRST_TRIALS, n_warmup_steps=2)
        self._study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        for trial in self.trials:
            if trial.state != "running":
                self._add(trial)

    @property
    def shortage(self) -> str | None:
        """Why the validation rows cannot rank the trials, once a trial has shown that."""
        return next((shortage(trial.val) for trial in self.trials if trial.val), None)

    @property
    def best(self) -> Trial | None:
        """The trial with the highest validation AUC, or the first if the rows cannot rank them."""
        finished = [trial for trial in self.trials if trial.val]
        if self.shortage:
            return finished[0]
        return max(finished, key=lambda trial: (trial.val or {})["auc"], default=None)

    @property
    def total(self) -> int:
        """The number of trials that there will be at the end."""
        return max(self._wanted, len(self.trials))

    def beaten(self) -> list[str]:
        """The train keys that losing trials created, which can be deleted. Each is given once."""
        with self._mutex:
            needed = {t.key for t in self.trials if t.state == "running" or t is self.best}
            losers = [trial for trial in self.trials if trial.is_maker and trial.key not in needed]
            for trial in losers:
                trial.is_maker = False
            return [trial.key for trial in losers if trial.key]

    def forget(self) -> None:
        """Delete the record, so that the next search starts afresh."""
        storage.remove(self._location)

    def ask(self) -> Trial | None:
        """The next trial, if one is wanted. The first has the recipe's own settings."""
        with self._mutex:
            if self._interrupted:
                return self._interrupted.pop(0)
            if len(self.trials) >= self._wanted:
                return None
            trial = Trial(len(self.trials) + 1, self._recipe_settings)
            if self.trials:
                asked = self._asked[trial.number] = self._study.ask(self._distributions)
                trial.settings = {key: self._decoded(key, v) for key, v in asked.params.items()}
            self.trials.append(trial)
            self._save()
            return trial

    def should_prune(self, trial: Trial, share: float, auc: float) -> bool:
        """Record a trial's AUC after a share of its steps, and say whether to stop it."""
        with self._mutex:
            tenth, asked = round(10 * share), self._asked.get(trial.number)
            if str(tenth) in trial.probes:
                return False
            trial.probes[str(tenth)] = auc
            if asked is None:
                return False
            asked.report(auc, tenth)
            return share < 0.8 and not self.shortage and asked.should_prune()

    def tell(self, trial: Trial) -> None:
        """Record a trial that has ended."""
        with self._mutex:
            if (asked := self._asked.pop(trial.number, None)) is None:
                self._add(trial)
            else:
                self._study.tell(asked, *_outcome(trial))
            self._save()

    def _decoded(self, key: str, drawn: Any) -> Any:
        values = self._space[key]
        if isinstance(values, list):
            return values[drawn]
        if isinstance(drawn, int):
            return drawn
        return min(max(float(f"{drawn:.3g}"), values.low), values.high)

    def _add(self, trial: Trial) -> None:
        """Give the study a trial that it did not suggest, without settings outside the space."""
        params = {}
        for key, values in self._space.items():
            value = trial.settings[key]
            if isinstance(values, list):
                if value in values:
                    params[key] = values.index(value)
            elif value is not None and values.low <= value <= values.high:
                params[key] = value
        value, state = _outcome(trial)
        known = optuna.trial.create_trial(
            state=state,
            value=value,
            params=params,
            distributions={key: self._distributions[key] for key in params},
            intermediate_values={int(tenth): auc for tenth, auc in trial.probes.items()},
        )
        self._study.add_trial(known)

    def _save(self) -> None:
        record = {"format_version": FORMAT_VERSION, "trials": [*map(asdict, self.trials)]}
        storage.write_json(self._location, record)


def _value_of(values: dict[str, Any], key: str) -> Any:
    *sections, last = key_parts(key)
    try:
        return reduce(dict.__getitem__, sections, values).get(last)
    except KeyError as error:
        raise UserError(
            f"sweep.space has {key}, and the recipe has no history {error}. Add it under "
            "[features.histories]."
        ) from None


def _outcome(trial: Trial) -> tuple[float | None, TrialState]:
    if trial.state == "pruned":
        return None, TrialState.PRUNED
    return trial.val["auc"] if trial.val else _FAILED_AUC, TrialState.COMPLETE


def _distribution(key: str, values: Range | list[Any]) -> distributions.BaseDistribution:
    """Optuna's distribution. For a list it is over indices, as Optuna takes no nested lists."""
    if isinstance(values, list):
        return distributions.CategoricalDistribution(range(len(values)))
    if takes_whole_numbers(key, values):
        low, high = math.ceil(values.low), math.floor(values.high)
        return distributions.IntDistribution(low, high, values.log)
    return distributions.FloatDistribution(values.low, values.high, values.log)
