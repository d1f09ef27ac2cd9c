"""Seeded loaders: order and sharding, map-style and iterable fetching, workers and resume. No Lightning."""
