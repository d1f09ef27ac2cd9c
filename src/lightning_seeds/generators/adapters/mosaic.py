"""MosaicML Streaming partitions its samples among the ranks and workers that it finds, from its own seed."""

from lightning_seeds.generators.registry import Adapter, install

install(Adapter("streaming.StreamingDataset", is_elastic=True))
