"""The records in MLflow: runs, artifacts, versions and aliases. docs/cli.md gives the layout."""
