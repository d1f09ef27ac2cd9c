"""The adapter for MosaicML Streaming, which shards itself over any ranks and workers, by its own seed."""

from lightning_seeds.generators.registry import Adapter

Adapter("streaming.StreamingDataset", is_elastic=True).install()
