"""The adapter for annbatch.

Its workers split one order of chunks, so they must share the sampler's generator. Each derives its own
shuffle from that. Its distributed sampler gives each rank a fixed range of rows, so ranks need not agree.
"""

from lightning_seeds.generators.registry import register_adapter

register_adapter("annbatch.Sampler", scope={"_rng": "shared"}, versions=("0.3", "0.4"))
register_adapter("annbatch.DistributedSampler", scope={"_sampler._rng": "rank"})
