"""The recipe: every section of it, and what enters a stage's key."""
