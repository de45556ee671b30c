"""From raw values to scores."""
