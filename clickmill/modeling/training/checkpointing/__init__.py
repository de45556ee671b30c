"""Saving a training's state from all ranks, and restoring it."""
