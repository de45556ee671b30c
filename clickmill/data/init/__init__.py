"""``clickmill init``: writing a commented recipe from a sample of a log's rows."""
