"""Running stages: their table, a job's processes, and a flow run's state."""
