"""Fetching Criteo's public data sets."""
