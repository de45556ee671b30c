"""Prefect tasks: reuse or run a stage, and record it in MLflow."""
