"""What a loader saves in a checkpoint, and whether a saved state fits a loader."""
