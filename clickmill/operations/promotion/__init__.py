"""Which version is the champion: the checks, the comparisons and the decision."""
