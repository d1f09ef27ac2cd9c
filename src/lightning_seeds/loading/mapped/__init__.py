"""Reading a map-style dataset, with new seeds for each sample."""
