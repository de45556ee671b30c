"""Placing the embedding tables in the ranks' memory."""
