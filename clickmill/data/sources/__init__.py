"""A run's input files: finding them, ordering them by day, and knowing them by content."""
