"""Profiles of each day's rows, and the checks that stop a broken day before training."""
