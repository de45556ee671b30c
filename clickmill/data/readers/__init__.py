"""Parsing text, JSON Lines, Parquet, Arrow and NumPy files into columns of raw values."""
