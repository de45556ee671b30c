"""The accuracy gate: what quantizing costs, measured on as many rows as the verdict needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

from clickmill.config.export import QuantizeConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.metrics.counts import Metrics
from clickmill.metrics.paired import sample_sizes
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.measuring import LabelledRows, Score

#: A rare label's AUC moves by chance with any rounding. So a label other than the main one may
#: also lose this many of its AUC's standard errors.
_SLACK = 0.1


@dataclass(frozen=True)
class Cost:
    """Metrics before and after quantizing, on the same rows, which have both classes."""

    before: Metrics
    after: Metrics
    #: What ``after`` was estimated from, unless it was measured on all rows.
    sample: Comparison | None = None

    @property
    def auc_loss(self) -> float:
        return cast(float, self.before["auc"]) - cast(float, self.after["auc"])

    @property
    def calibration_shift(self) -> float:
        return cast(float, self.after["calibration"]) / cast(float, self.before["calibration"]) - 1

    def violation(self, config: QuantizeConfig) -> str | None:
        """The first limit that is exceeded, in words, or None."""
        record = self.sample and self.sample.record
        basis = f", going by {record}" if record else ""
        for _, name, cost, most in self._by_label(config):
            if cost.after["auc"] is None:
                continue
            if cost.auc_loss > most:
                return (
                    f"costs {cost.auc_loss:.2g} of validation AUC{name and f' for {name}'} "
                    f"({cost.before['auc']:.6f} to {cost.after['auc']:.6f}), more than "
                    f"quantize.max_auc_loss = {config.max_auc_loss:g}{basis}"
                )
            if abs(cost.calibration_shift) > config.max_calibration_shift:
                return (
                    f"changes the predicted {name or 'clicks'} by a share of "
                    f"{cost.calibration_shift:+.2g}, more than quantize.max_calibration_shift = "
                    f"{config.max_calibration_shift:g}{basis}"
                )
        return None

    def is_conclusive(self, config: QuantizeConfig) -> bool:
        """Whether more rows would very likely give the same verdict."""
        if self.sample is None:
            return True
        limits = []
        for label, _, cost, most in self._by_label(config):
            if cost.after["auc"] is None:
                return False
            paired = self.sample.paired(label)
            shift = abs(cost.calibration_shift) - config.max_calibration_shift
            limits += [(cost.auc_loss - most, paired.auc_stderr), (shift, paired.shift_stderr)]
        return self.sample.paired().decides(*limits)

    def _by_label(self, config: QuantizeConfig) -> Iterator[tuple[int, str, "Cost", float]]:
        """For each label with both classes: its index, name or "", cost and AUC limit."""
        yield 0, "", self, config.max_auc_loss
        for label, (name, after) in enumerate(self.after.get("labels", {}).items(), 1):
            if (before := self.before["labels"][name])["auc_stderr"] is not None:
                most = config.max_auc_loss + _SLACK * before["auc_stderr"]
                yield label, name, Cost(before, after), most


@dataclass(frozen=True)
class Gate:
    """Measures quantized models against the trained one."""

    config: QuantizeConfig
    val: LabelledRows
    #: The trained model's metrics on all of ``val``.
    before: Metrics
    #: Loads the checkpoint, which takes a pass over it. Only a close verdict needs that.
    trained: Callable[[], Score]
    events: Events

    def cost_of(self, quantized: Score) -> Cost:
        """Measure on all rows, or for a large split on a sample that grows until conclusive."""
        val, events, label = self.val, self.events, "quantize (val)"
        if (known := val.scored) is None:
            return Cost(self.before, val.measure(quantized, events, label).metrics())
        for size in sample_sizes(known.rows.rows):
            rows = val.sample(size)
            if rows.drawn_from is None:
                return Cost(self.before, val.measure(quantized, events, label).metrics())
            is_known = size == known.rows.rows
            before = known.scores if is_known else rows.scores(self.trained(), events, label)[1]
            paired = rows.beside(before, quantized, events, label)
            cost = Cost(self.before, paired.estimate(known.whole), paired)
            if cost.is_conclusive(self.config):
                return cost
        if cost.after["auc"] is None:
            raise UserError(
                f"The gate's sample of {size:,} validation rows has only one class. Leave most "
                "non-clicks out of the logs, and set data.logged_negatives."
            )
        events.note(
            "gate",
            f"What quantizing costs is too close to a limit for any sample to be sure, so the "
            f"estimate decides. It comes from {paired.record}.",
        )
        return cost
