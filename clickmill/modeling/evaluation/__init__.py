"""Metrics, and the stage that measures a checkpoint."""
