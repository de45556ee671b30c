"""Joining side tables to a log's rows."""
