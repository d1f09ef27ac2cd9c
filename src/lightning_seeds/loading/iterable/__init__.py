"""Reading an iterable dataset: its workers, real or logical, and the checks on its shards."""
