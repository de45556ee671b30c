"""The rules of unattended running: which files are ready, and which model should serve."""
