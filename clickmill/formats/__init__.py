"""Stored formats: the stages' manifests, and the upgrade of older records as they are read."""
