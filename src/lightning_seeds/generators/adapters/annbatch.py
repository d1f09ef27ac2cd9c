"""annbatch's workers split one chunk order, and each derives its own batch shuffle from that generator.

Its distributed sampler gives each rank a fixed range of rows, so ranks need not agree.
"""

from lightning_seeds.generators.registry import register_adapter

register_adapter("annbatch.Sampler", scope={"_rng": "shared"}, versions=("0.3", "0.4"))
register_adapter("annbatch.DistributedSampler", scope={"_sampler._rng": "rank"})
