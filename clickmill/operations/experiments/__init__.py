"""Comparing finished models, and searching for better settings."""
