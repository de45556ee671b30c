"""Shards of raw values: writing, splitting, sampling and checking them."""
