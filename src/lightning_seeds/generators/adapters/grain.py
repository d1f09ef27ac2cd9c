"""The adapter for Grain, which seeds its generators from each element's index. They are left alone."""

from lightning_seeds.generators.registry import register_adapter

register_adapter("grain.RngPool", scope="off", versions=("0.2", "0.3"))
register_adapter("grain._RandomMapDatasetIterator", scope={"_rng": "off"})
