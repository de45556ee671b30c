"""Models that stand alone, and scoring with them."""
