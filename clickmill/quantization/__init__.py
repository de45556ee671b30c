"""Smaller embedding tables, behind an accuracy gate."""
