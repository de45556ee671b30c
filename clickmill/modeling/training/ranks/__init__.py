"""A job's ranks: their devices, their connections, and the faults of both."""
