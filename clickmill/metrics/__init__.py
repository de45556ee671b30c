"""Metrics of a model's scores, and paired differences between two models."""
