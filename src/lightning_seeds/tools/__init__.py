"""The audit, the replay and the command line."""
