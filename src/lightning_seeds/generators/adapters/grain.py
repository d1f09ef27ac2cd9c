"""Grain pools its generators, and sets each one from the element's index before it is used."""

from lightning_seeds.generators.registry import register_adapter

register_adapter("grain.RngPool", scope="off", versions=("0.2", "0.3"))
register_adapter("grain._RandomMapDatasetIterator", scope={"_rng": "off"})
