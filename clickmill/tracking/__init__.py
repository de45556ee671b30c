"""Our records in MLflow: runs, versions, aliases and artifacts. Only this package imports it."""
