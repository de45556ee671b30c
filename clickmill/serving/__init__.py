"""Scoring and measuring files of rows with a trained model."""
