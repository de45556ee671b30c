"""The embedded Prefect and MLflow servers."""
