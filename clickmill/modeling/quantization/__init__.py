"""Smaller tables and faster dense layers, behind an accuracy gate."""
