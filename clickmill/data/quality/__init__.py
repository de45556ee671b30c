"""The data checks, which compare each day's rows with those of the days before."""
