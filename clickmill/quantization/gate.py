"""What quantizing cost, against what the recipe allows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from clickmill.quantization.config import QuantizeConfig


@dataclass(frozen=True)
class Cost:
    """Metrics on the same rows."""

    before: Mapping[str, Any]
    after: Mapping[str, Any]

    @property
    def auc_loss(self) -> float:
        return self.before["auc"] - self.after["auc"]

    @property
    def calibration_shift(self) -> float:
        return self.after["calibration"] / self.before["calibration"] - 1

    def objection(self, config: QuantizeConfig) -> str | None:
        if self.auc_loss > config.max_auc_loss:
            return (
                f"costs {self.auc_loss:.2g} of validation AUC ({self.before['auc']:.6f} to "
                f"{self.after['auc']:.6f}), more than quantize.max_auc_loss = "
                f"{config.max_auc_loss:g}"
            )
        if abs(self.calibration_shift) > config.max_calibration_shift:
            return (
                f"changes the predicted clicks by a share of {self.calibration_shift:+.2g}, more "
                f"than quantize.max_calibration_shift = {config.max_calibration_shift:g}"
            )
        return None
