"""Our records in MLflow: runs, versions, aliases and artifacts."""
