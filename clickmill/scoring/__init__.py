"""Scoring and evaluating files of rows with a trained model."""
