"""Which rows a dataset holds, read from its attributes without fetching a sample."""
