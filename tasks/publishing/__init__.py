"""What a flow run sends to MLflow: lineage, curves, checkpoints and the model."""
