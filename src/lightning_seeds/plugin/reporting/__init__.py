"""What a run tells its user at the start: the summary, and the seed in the loggers."""
