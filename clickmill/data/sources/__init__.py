"""A run's input files: finding them, ordering them by day, and identifying them by content."""
