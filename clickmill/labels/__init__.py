"""The kinds of label."""
