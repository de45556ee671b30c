"""What a flow run sends to MLflow: lineage, curves, checkpoints and the model."""

from clickmill.tracking import registry, runs

__all__ = ["registry", "runs"]
