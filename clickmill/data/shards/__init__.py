"""Shards of raw values: writing them, splitting their rows, and reading those in order."""
